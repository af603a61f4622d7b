"""Statistics, kernels, graphs, signals and iterative solvers, with what only JAX has."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import signal as signals
from jax.scipy import special, stats

from .cases import Cases, Indices, Normal, Positive, Weight

CASES = Cases()


@CASES.register(Normal(20, 3), Normal(3), Indices((20,), 2))
def logistic_information(x, weights, labels):
    def loss(weights):
        logits = x @ weights
        return jnp.mean(jnp.logaddexp(0, logits) - labels * logits)

    return jax.grad(loss)(weights), jax.hessian(loss)(weights)


@CASES.register(Normal(25), Normal(3), Positive(3))
def mixture_log_density(samples, means, widths):
    return special.logsumexp(stats.norm.logpdf(samples[:, None], means, widths), axis=1) - jnp.log(len(means))


@CASES.register(Normal(9, 2), Normal(7, 2))
def periodic_kernel_by_vmap(x, y):
    def kernel(a, b):
        return jnp.exp(-2 * jnp.sum(jnp.sin(jnp.pi * (a - b)) ** 2))

    return jax.vmap(lambda a: jax.vmap(lambda b: kernel(a, b))(y))(x)


@CASES.register(Normal(10, 3))
def nearest_neighbour_graph(points):
    similarities, neighbours = lax.top_k(points @ points.T, 3)
    return jnp.zeros((10, 10)).at[jnp.arange(10)[:, None], neighbours].set(similarities)


@CASES.register(Normal(8, 3), Indices((20,), 8), Indices((20,), 8))
def mean_over_neighbours(features, senders, receivers):
    totals = jax.ops.segment_sum(features[senders], receivers, num_segments=8)
    return totals / jnp.maximum(jnp.bincount(receivers, length=8), 1)[:, None]


@CASES.register(Weight(3, 3), Normal(12, 3))
def state_space_filter(transition, inputs):
    def step(state, given):
        state = transition @ state + given
        return state, state @ state

    return lax.scan(step, jnp.zeros(3), inputs)


@CASES.register(Normal(9, 8), Normal(3, 3))
def edges_and_drawdown(image, stencil):
    wealth = jnp.cumsum(image, axis=1)
    return signals.convolve2d(image, stencil, mode="same"), jnp.max(lax.cummax(wealth, axis=1) - wealth, axis=1)


@CASES.register(Weight(8, 8), Normal(8))
def jacobi_iteration(root, b):
    a = root + 4 * jnp.eye(8)
    diagonal = jnp.diag(a)
    return lax.fori_loop(0, 10, lambda _, x: x + (b - a @ x) / diagonal, jnp.zeros_like(b))


@CASES.register(Weight(8, 8), Normal(8))
def power_iteration_until_it_settles(root, start):
    def step(state):
        following = root @ (root.T @ state[0])
        return following / jnp.linalg.norm(following), state[0]

    return lax.while_loop(lambda state: jnp.linalg.norm(state[0] - state[1]) > 1e-6, step, (start, 2 * start))[0]


@CASES.register(Normal(6, 6), Normal(6), 0.05)
def schroedinger_steps(coupling, start, dt):
    hamiltonian = (coupling + coupling.T) + 1j * (coupling - coupling.T)

    def step(state, _):
        half = state - 0.5j * dt * hamiltonian @ state
        state = state - 1j * dt * hamiltonian @ half
        return lax.cond(jnp.linalg.norm(state) > 1, lambda s: s / jnp.linalg.norm(s), lambda s: s, state), None

    state, _ = lax.scan(step, start.astype(complex), length=4)
    return jnp.vdot(state, hamiltonian @ state).real
