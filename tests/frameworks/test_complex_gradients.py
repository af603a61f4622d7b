"""Complex values in each framework, against its own results and its own convention for gradients."""

import jax
import numpy as np
import pytest
import torch
from differential import compiled
from harness import ROOT, normal

import tilemm as tm
from tilemm.ir.ops.on_parts import FORMULAS
from tilemm.ir.stored import from_json
from tilemm.ir.values import apply
from tilemm.options import Options
from tilemm.runtime.binding import ProgramBinder
from tilemm.runtime.dispatch import Dispatcher


def values(*shape, seed=0):
    return normal(*shape, dtype=np.float64, seed=seed) + 1j * normal(*shape, dtype=np.float64, seed=seed + 50)


def leaf(*shape, seed=0):
    return torch.tensor(values(*shape, seed=seed), requires_grad=True)


def layer(x, w, scale, alpha):
    z = alpha * (x @ w.conj().T) * scale
    return z / (1 + abs(z)), (z.real * z.imag).sum(-1)


def outcome(function, *args):
    results = function(*args)
    upstream = [torch.tensor(values(*r.shape, seed=7)) for r in results]
    upstream = [u.conj() if r.is_complex() else u.real for u, r in zip(upstream, results, strict=True)]
    return results, torch.autograd.grad(results, [arg for arg in args if torch.is_tensor(arg)], upstream)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_torch(wrap):
    args = leaf(2, 5, 4), leaf(3, 4), leaf(3).real.detach().requires_grad_(), 1 - 2j
    torch.testing.assert_close(outcome(wrap(tm.fuse(layer)), *args), outcome(layer, *args))


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"where", "complex", "equal", "not_equal"}))
def test_every_op_against_finite_differences(name):
    args = [
        leaf(3, seed=seed) for seed in range(2 if name in ("add", "subtract", "multiply", "divide", "power") else 1)
    ]
    function = tm.fuse(lambda *args: apply(name, *args))
    assert torch.autograd.gradcheck(function, args)
    if len(args) == 2:
        assert torch.autograd.gradcheck(function, [args[0].real.detach().requires_grad_(), args[1]])


def test_torchs_spellings():
    def function(x, w):
        polar, pairs = torch.polar(x.abs(), w.angle()), torch.view_as_real(x @ w.mH)
        products = torch.vdot(x[0], w[0]), torch.nn.functional.linear(x, w.adjoint(), w[0]), x.H @ w[[0, 0, 2]]
        return polar, torch.view_as_complex(pairs * 2), torch.complex(x.imag, w.real), x.norm(), x.var(0), *products

    args = leaf(3, 3), leaf(3, 3, seed=1)
    torch.testing.assert_close(outcome(tm.fuse(function), *args), outcome(function, *args))


def test_a_custom_backward_has_torchs_convention():
    class Turned(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            return z * 1j

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (2 - 1j)

    def function(z):
        return [Turned.apply(z @ z)]

    torch.testing.assert_close(outcome(tm.fuse(function), leaf(3, 3)), outcome(function, leaf(3, 3)))


def test_a_conjugate_view_is_read_as_it_lies_and_never_taken_for_its_base():
    a, b = torch.tensor([[1 + 2j]]), torch.tensor([[3 + 4j]])
    for _ in range(2):
        assert [tm.matmul(a, x).item() for x in (b, b.mH, b.conj().resolve_conj())] == [-5 + 10j, 11 + 2j, 11 + 2j]
    out = torch.zeros_like(a)
    tm.matmul(a, b, out=out.conj())
    assert out.item() == -5 - 10j
    large = torch.empty(1024, 1024, dtype=torch.complex64)
    with torch.profiler.profile() as profile:
        tm.matmul(large[:2], large.mH)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}


def test_both_passes_take_twelve_real_products():
    x = torch.empty(2048, 2048, dtype=torch.complex128, requires_grad=True)
    for function in (lambda x, w: x @ w, lambda x, w: x @ w.T):
        text = tm.fuse(function).explain(x, x, arch="sm_90a")
        assert text.count("mma: ") == text.count("mma: 2048x4096x4096 in float64") == 3


def test_jax():
    jnp = jax.numpy

    def with_functions(x, w, scale, alpha):
        z = jnp.exp(1j * jnp.angle(x)) @ jnp.conj(w).T * scale + alpha
        return jnp.sqrt(z), jnp.linalg.norm(z, axis=-1)

    def pulled_back(function, *args):
        results, pull_back = jax.vjp(lambda *args: jax.vmap(lambda x: function(x, *args[1:], 1 - 2j))(args[0]), *args)
        return results, pull_back((results[0] * (1 + 2j), results[1]))

    with jax.enable_x64():
        args = jnp.asarray(values(2, 5, 4)), jnp.asarray(values(3, 4)), jnp.asarray(values(3).real)
        for function in (layer, with_functions):
            got, expected = (jax.jit(pulled_back, static_argnums=0)(f, *args) for f in (tm.fuse(function), function))
            jax.tree.map(np.testing.assert_allclose, got, expected)


def test_tensorflow():
    tf = pytest.importorskip("tensorflow")
    x, w = tf.constant(values(5, 4)), tf.constant(values(4, 3))

    def gradients(function):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            z = function(x, w)
        return z, *tape.gradient(z, [x, w], z * (1 + 2j))

    expected = gradients(lambda x, w: tf.exp(x @ tf.math.conj(w) * 0.5j))
    for got, exact in zip(gradients(tm.fuse(lambda x, w: tm.exp(x @ w.conj() * 0.5j))), expected, strict=True):
        np.testing.assert_allclose(got, exact)


def test_a_stored_program_with_complex_values_opens():
    program, a = from_json((ROOT / "tests/stored/complex_v2.json").read_text()), values(3, 3)
    (got,) = Dispatcher(ProgramBinder(program), Options()).call((a, 2 - 1j), {}, None)
    np.testing.assert_allclose(got, (2 - 1j) * (a @ a.conj().T) + 1j * a.real)
