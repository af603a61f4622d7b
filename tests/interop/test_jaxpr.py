"""Functions that are written for JAX, against themselves undecorated: values, types and gradients."""

from functools import partial

import numpy as np
import pytest
from harness import blank

import tilemm as tm
from tilemm.ir.stored import from_json, to_json
from tilemm.runtime import lowered

jax = pytest.importorskip("jax")
jnp, nn, lax = jax.numpy, jax.nn, jax.lax

M, N, K = 6, 8, 4
SCALE = 0.5


@jax.custom_vjp
def clipped_gradient(z):
    return z


clipped_gradient.defvjp(lambda z: (z, None), lambda _, g: (jnp.clip(g, -0.25, 0.25),))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def straight_through(steps, z):
    return jnp.round(z * steps) / steps


straight_through.defjvp(lambda steps, z, t: (straight_through(steps, *z), t[0] * 3))


@jax.custom_vjp
def two_results(a, b):
    return a * b, a + b


two_results.defvjp(lambda a, b: (two_results(a, b), b), lambda b, g: (g[0] * b + 2 * g[1], g[0] - g[1]))


def attention(z):
    q = z.reshape(M, 2, N // 2)
    scores = jnp.einsum("qhd,khd->hqk", q, q) / jnp.sqrt(N // 2)
    weights = nn.softmax(jnp.where(jnp.tril(jnp.ones((M, M), bool)), scores / 16, -jnp.inf))
    return jnp.einsum("hqk,khd->qhd", weights, q).reshape(M, N)


def rotary(z):
    angles = jnp.arange(M)[:, None] * 100.0 ** (-jnp.arange(0, N, 2) / N)
    even, odd, cos, sin = z[:, ::2], z[:, 1::2], jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(M, N).astype(z.dtype)


def swiglu(z):
    gate, up = jnp.split(z, 2, axis=-1)
    return nn.silu(gate) * up


# Of z = x @ w + b, which has zeros and ties, and of labels i, one for each row.
_NWC = "NWC", "WIO", "NWC"
FUNCTIONS = {
    "relu": lambda z, i: nn.relu(z),
    "gelu": lambda z, i: (nn.gelu(z), nn.gelu(z, approximate=False)),
    "gated": lambda z, i: (swiglu(z), nn.glu(z)),
    "smooth activations": lambda z, i: nn.softplus(z) + nn.mish(z) + nn.log_sigmoid(z) + nn.soft_sign(z),
    "exponential units": lambda z, i: nn.elu(z) + nn.selu(z) + nn.celu(z, 2.0),
    "hard activations": lambda z, i: nn.relu6(z * 3) + nn.hard_tanh(z) + nn.hard_silu(z) + nn.leaky_relu(z, 0.25),
    "ties": lambda z, i: jnp.maximum(z, 0) + 2 * jnp.minimum(z, z[::-1]) + jnp.abs(z) + jnp.clip(z, -1, 1),
    "clamp": lambda z, i: lax.clamp(jnp.asarray(-1, z.dtype), z, jnp.abs(z[::-1])),
    "circular": lambda z, i: jnp.sin(z) * jnp.cos(z) + jnp.arctan2(z, 2.0) + jnp.arcsinh(z) + jnp.tanh(z),
    "logarithms": lambda z, i: jnp.log1p(z * z) + jnp.log2(z * z + 1) + jnp.expm1(z / 4) + jnp.logaddexp(z, z[0]),
    "powers": lambda z, i: jnp.power(z, 3) / 8 + (z * z + 1) ** -1.5 + 2.0 ** (z / 4) + jnp.square(z) + z**0,
    "rounding": lambda z, i: jnp.round(z) + jnp.ceil(z) * jnp.trunc(z) + lax.round(z) + z % 1.5 + z // 2,
    "integers": lambda z, i: (k := (z * 4).astype(jnp.int32), k // 3, k % -3, lax.div(k, i[:, None]), k >> 1, ~k ^ 5),
    "tests": lambda z, i: (jnp.isnan(z / z), jnp.nan_to_num(lax.stop_gradient(z / z)), (z > 1).any(0), jnp.all(z < 2)),
    "softmax": lambda z, i: (nn.softmax(z), nn.log_softmax(z, axis=0), nn.softmax(z, where=z < 1)),
    "logsumexp": lambda z, i: nn.logsumexp(z, -1),
    "reductions": lambda z, i: (jnp.sum(z), z.mean(0), z.max(1), jnp.min(z), z.argmax(1), (z / 2).prod(0)),
    "statistics": lambda z, i: (jnp.var(z, 1), jnp.std(z, ddof=1), nn.standardize(z), jnp.linalg.norm(z, axis=1)),
    "rms norm": lambda z, i: z * lax.rsqrt(jnp.mean(jnp.square(z), -1, keepdims=True) + 1e-6),
    "running": lambda z, i: (jnp.cumsum(z, 1), lax.cumsum(z, 0, reverse=True), jnp.cumprod(z / 2, 0), jnp.diff(z)),
    "loss along an axis": lambda z, i: -jnp.take_along_axis(nn.log_softmax(z), i[:, None], -1).mean(),
    "loss by subscripts": lambda z, i: (nn.logsumexp(z, 1) - z[jnp.arange(M), i]).mean(),
    "loss by one-hot": lambda z, i: -jnp.sum(nn.one_hot(i, N, dtype=z.dtype) * nn.log_softmax(z)),
    "attention": lambda z, i: attention(z) + nn.dot_product_attention(*[z[:, None]] * 3, is_causal=True)[:, 0],
    "rotary": lambda z, i: rotary(z),
    "products": lambda z, i: (jnp.outer(z[0], z[1]), jnp.dot(z[0], z[1]), jnp.tensordot(z, z, 2), z[0] @ z.T),
    "wide product": lambda z, i: jnp.dot(z, z.T, preferred_element_type=jnp.float32) + z @ z.T.astype(jnp.float32),
    "int8 product": lambda z, i: (
        q := lax.stop_gradient(z * 16).astype(jnp.int8),
        q @ q.T,
        jnp.dot(q, q.T, preferred_element_type=jnp.int32),
    ),
    "joins": lambda z, i: (jnp.concatenate([z, z[:2] * 2]), jnp.tile(z, (2, 1)), jnp.roll(z, 3, 1), *jnp.unstack(z)),
    "views": lambda z, i: (jnp.flip(z, 1).T, jnp.repeat(z, 2, 0), z.reshape(2, 3, N).T, jnp.ravel(z, "F"), z[None, -1]),
    "pads": lambda z, i: (jnp.pad(z, 1), lax.pad(z, z[0, 1], ((-1, 2, 0), (1, -2, 2))), jnp.pad(z, 2, "edge")),
    "made arrays": lambda z, i: (jnp.triu(z) + jnp.eye(M, N), z * jnp.array([1, 2] * 4), jnp.ones(3), jnp.trace(z)),
    "gathers": lambda z, i: (jnp.tanh(z)[i % M], z[:, i], z[i % M, i], z[i[:4].reshape(2, 2) % M, 1:3], z[i[1] % M]),
    "gathers out of range": lambda z, i: (
        *(z[i * 3 - 9], jnp.take(z, i * 2, 1, fill_value=7), jnp.take(z, i * 3 - 9, 0, mode="clip")),
    ),
    "windows": lambda z, i: (
        *(lax.dynamic_slice(z, (i[0], i[1]), (2, 3)), lax.dynamic_update_slice(z, z[:2, :3] * 2, (i[2], i[3]))),
        *(lax.dynamic_slice(z, (5, 1), (2, 3)), jax.vmap(lambda row, at: lax.dynamic_slice(row, (at,), (3,)))(z, i)),
    ),
    "updates": lambda z, i: (z.at[0].set(2), z.at[:, 1:3].add(z[:, :2]), z.at[::2].set(z[1]), z.at[9].set(1), z),
    "scatters": lambda z, i: (
        *(z.at[i].add(z), z.at[jnp.arange(M), i].set(-1), z.at[:, i[0]].subtract(1), jax.ops.segment_sum(z, i, 4)),
    ),
    "stop_gradient": lambda z, i: z * lax.stop_gradient(z) + lax.stop_gradient(z),
    "custom_jvp": lambda z, i: straight_through(0.5, z) * z,
    "custom_vjp": lambda z, i: clipped_gradient(z) * z + clipped_gradient(z) * 3,
    "custom_vjp with two results": lambda z, i: (*two_results(z, z * z), two_results(z, z)[1]),
    "transformations inside": lambda z, i: (
        *(jax.jit(swiglu)(z), jax.checkpoint(jnp.sin)(z), jax.vmap(jnp.vdot)(z, z)),
        jax.grad(lambda z: jnp.tanh(z[:, ::2]).sum())(z),
    ),
    "weak types": lambda z, i: (
        z * jnp.asarray(2.0),
        z * np.float32(2),
        jnp.where(z > 0, 1.0, 0.0) * z,
        i / 2,
        i + z.T,
    ),
    "order": lambda z, i: (jnp.sort(z, 0), jnp.argsort(z), *lax.top_k(z, 2), jnp.searchsorted(jnp.arange(3.0), z)),
    "scan and cond": lambda z, i: (
        *lax.scan(lambda total, row: (total / 2 + row, total * row), z[0], z[:3], reverse=True),
        lax.switch(i[0] % 3, [jnp.sin, jnp.square, jnp.negative], z),
        lax.cond(z.max() < -99, lambda z: jnp.sqrt(-99 - z), jnp.cos, z),
    ),
    "convolutions": lambda z, i: (
        jnp.convolve(z[0], z[1, :3]),
        lax.conv_general_dilated(z[None, :, :4], z[:2, :4].reshape(2, 2, 2), (2,), "SAME", None, (2,), _NWC, 2),
    ),
    "a nest": lambda z, i: {"b": jnp.exp(z / 4), "a": [z, (i,)]},
}


def arguments(dtype, rows=M):
    rng = np.random.default_rng(0)
    floats = (jnp.asarray(rng.integers(-2, 3, shape) / 2, dtype) for shape in ((rows, K), (K, N), (N,)))
    return *floats, jnp.asarray(rng.permutation(N)[np.arange(rows) % N], jnp.int32)


def with_gradients(function):
    def loss(floats, i):
        results = function(*floats, i)
        terms = [x.astype(float).ravel() for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum((x @ np.cos(np.arange(x.size) + n) for n, x in enumerate(terms)), 0.0), results

    quickly = {"xla_backend_optimization_level": 0}  # compiling takes the time
    quickly |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return jax.jit(lambda x, w, b, i: jax.grad(loss, has_aux=True)((x, w, b), i), compiler_options=quickly)


def assert_close(got, expected, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for number, (one, right) in enumerate(zip(*map(jax.tree.leaves, (got, expected)), strict=True)):
        assert (one.shape, one.dtype) == (right.shape, right.dtype), number
        one, right = np.asarray(one, float), np.asarray(right, float)
        scale = np.abs(right[np.isfinite(right)]).max(initial=1)
        np.testing.assert_allclose(one, right, rtol=0, atol=tolerance * scale, err_msg=f"array {number}")


@pytest.fixture(autouse=True)
def every_program_can_be_stored(monkeypatch):
    rewritten_for = lowered.rewritten_for
    monkeypatch.setattr(lowered, "rewritten_for", lambda p, *rest: rewritten_for(from_json(to_json(p)), *rest))
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("name", FUNCTIONS)
def test_as_in_plain_jax(name):
    def function(x, w, b, i):
        return FUNCTIONS[name](jnp.dot(x, w) + b, i)

    fused, args = tm.fuse(function), arguments(jnp.float32)
    assert_close(with_gradients(fused)(*args), with_gradients(function)(*args))
    short = arguments(jnp.bfloat16)
    types = [[(x.shape, x.dtype) for x in jax.tree.leaves(jax.eval_shape(f, *short))] for f in (fused, function)]
    assert types[0] == types[1]


def test_short_floats():
    def layer(x, w, b, i):
        return nn.relu(x @ w + b) * 0.5

    args = arguments(jnp.bfloat16, rows=40)
    assert_close(with_gradients(tm.fuse(layer))(*args), with_gradients(layer)(*args), 2**-7)


def test_under_vmap():
    x, w, _, _ = arguments(jnp.float32)

    def per_example(wrap):
        return jax.vmap(jax.grad(wrap(lambda w, x: nn.softplus(x @ w).sum())), (None, 0))(w, x)

    assert_close(per_example(tm.fuse), per_example(jax.jit))


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x, w: nn.gelu(x @ w.T + w[:, 0]), 1),
        (lambda x, w: swiglu(jnp.einsum("mk,nk->mn", x, w)), 1),
        (lambda x, w: jnp.dot(x, w.T, preferred_element_type=jnp.float32).mean(-1), 2),
    ],
)
def test_it_is_fused_as_well(function, launches):
    text = tm.fuse(function).explain(jnp.asarray(blank(4096, 256)), blank(2048, 256), arch="sm_90a")
    assert text.startswith(f"{launches} launch") and "in bfloat16" in text


def test_a_function_that_stand_ins_can_run_keeps_tilemms_types():
    x = jnp.ones((2, 2), jnp.bfloat16)
    assert tm.fuse(lambda x: (x @ x).sum())(x).dtype == jnp.float32
    assert tm.fuse(lambda x: jnp.tanh(x @ x).sum())(x).dtype == jnp.bfloat16


def test_tilemms_functions_and_jaxs_mix():
    x, w, b, i = arguments(jnp.float32)
    helper, inner = jax.jit(lambda x, w: tm.matmul(x, w)), tm.fuse(lambda z, shift: jnp.sin(z + shift))
    helper(x, w)  # its cached jaxpr must not be the one that is used inside, nor the reverse

    def mixed(x, w, b, i):
        z = tm.rms_norm(jnp.tanh(tm.relu(helper(x, w) + b)))
        return inner(z, 2), tm.argmax(z, axis=1), tm.cross_entropy(z, i)

    def plain(x, w, b, i):
        z = tm.rms_norm(jnp.tanh(nn.relu(x @ w + b)))
        return jnp.sin(z + 2), z.argmax(1), tm.cross_entropy(z, i)

    assert_close(with_gradients(tm.fuse(mixed))(x, w, b, i), with_gradients(plain)(x, w, b, i))
    assert_close(helper(x, w), x @ w)
    assert_close(tm.fuse(lambda x: tm.relu(inner(x, x.shape[1])))(x), nn.relu(jnp.sin(x + K)))
    key = jax.random.key(3)
    assert_close(tm.fuse(lambda x, k: tm.dropout(jnp.exp(x), 0.5, k))(x, key), tm.dropout(jnp.exp(x), 0.5, key))


def test_new_sizes_numbers_and_weak_types_are_heeded(monkeypatch):
    def function(x, factor, axis):
        return jnp.mean(x * factor, axis) * SCALE

    fused = tm.fuse(function)
    for rows, factor, axis, scale in [
        *((3, 2.0, 0, 0.5), (5, 2.0, 0, 0.5), (5, 3.0, 0, 0.5), (5, 3.0, 1, 0.5), (5, 3.0, 1, 4.0)),
        *((5, np.float32(3), 1, 4.0), (5, jnp.float32(3), 1, 4.0), (5, jnp.asarray(3.0), 1, 4.0)),
    ]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        x = arguments(jnp.bfloat16, rows)[0]
        assert_close(fused(x, factor=factor, axis=axis), function(x, factor, axis), 2**-7)
    assert fused.source(x, 1.25, 1) == fused.source(x, 1.75, 1)
    positions = tm.fuse(lambda x: jnp.argmax(x, 1))
    with jax.enable_x64():
        assert positions(x).dtype == jnp.int64
    assert positions(x).dtype == jnp.int32


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: lax.lgamma(x), tm.TraceError, r"test_jaxpr.py:\d+.*`lgamma` is not supported.*before or after"),
        (lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), tm.TraceError, "tm.dropout"),
        (lambda x: lax.while_loop(lambda x: x.sum() < 99, jnp.exp, x), tm.TraceError, "fixed length"),
        (lambda x: jax.debug.print("{}", x) or jnp.exp(x), tm.TraceError, "debug"),
        (lambda x: jnp.exp(x) * np.arange(81.0).reshape(9, 9), tm.TraceError, r"\(9, 9\).*as an argument"),
        (lambda x: x.astype(jnp.int4), tm.DTypeError, "int4"),
        (lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"), tm.TraceError, "algorithm"),
        (lambda x: jnp.exp(x).shape[0], tm.TraceError, "Return arrays"),
        (lambda x: jnp.exp(x) * np.random.rand(), tm.TraceError, "random number"),
        (lambda x: tm.sum(jnp.exp(x), 5), tm.ShapeError, "the axis is 5"),
        (lambda x: x @ x[:3], tm.ShapeError, "equal inner sizes"),
        (lambda x: x if x.sum() > 0 else -x, tm.TraceError, "tm.where"),
        (lambda x: jnp.exp(x) @ x[:3], TypeError, "contracting dimensions"),
    ],
)
def test_refusals(function, error, words):
    with pytest.raises(error, match=words):
        tm.fuse(function)(jnp.ones((9, 9)))


def test_a_captured_tracer_is_refused():
    with pytest.raises(tm.TraceError, match="as an argument"):
        jax.grad(lambda w: tm.fuse(lambda x: jnp.sum(x * w))(jnp.ones(2)))(jnp.ones(2))


@pytest.mark.parametrize("rule", [lambda g: (jnp.sort(g[0]),), lambda g: (jnp.tanh(g[0] + g[1]),)])
def test_a_rule_that_cannot_be_followed_refuses_only_the_gradient(rule):
    custom = jax.custom_vjp(lambda x: (x * 2, x * 3))
    custom.defvjp(lambda x: (custom(x), None), lambda _, g: rule(g))
    fused = tm.fuse(lambda x: sum(custom(x)).sum())
    assert fused(jnp.ones(2)) == 10
    with pytest.raises(tm.TraceError, match="gradient is wanted through a custom_vjp"):
        jax.grad(fused)(jnp.ones(2))
