"""A quantised array in each array library, and under their compilers."""

import numpy as np
import pytest
import torch
from harness import assert_close, normal, wide
from weights import assert_product, meaning, quantized, weight

import tilemm as tm
from tilemm.quant.libraries import on_host

X, DENSE = normal(6, 201, dtype=tm.float32), normal(37, 201, dtype=tm.float32)
each_kind = pytest.mark.parametrize("variant", ["int4-zeros", "nvfp4"])


@tm.fuse
def layer(x, w):
    return tm.tanh(x @ w.T / 16)


@tm.fuse
def handing_on(x, w):
    return tm.quantize(x @ w.T, "float8", block=(1, 16))


def expected(variant, x=X):
    """The layer's result, and the gradient of its sum."""
    w = wide(meaning(weight(variant, 37, 201, dtype=tm.float32)))
    y = np.tanh(x @ w.T / 16)
    return y, (1 - y * y) @ w / 16


def assert_right(variant, y, gradient, x=X):
    for got, wanted in zip((y, gradient), expected(variant, x), strict=True):
        assert_close(on_host(got, "a result"), wanted, 1e-5)


# ---- torch


@each_kind
def test_torch_saves_only_the_parts_for_the_gradient(variant):
    x, w, saved = torch.tensor(X, requires_grad=True), quantized(torch.nn.Parameter(torch.tensor(DENSE)), variant), []
    assert (w.dtype, w.device, w.dequantize().requires_grad) == (torch.float32, x.device, False)
    for _ in range(2):  # the second call is a warm one
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = layer(x, w)
        assert_right(variant, y, *torch.autograd.grad(y.sum(), x))
    assert saved and all(tensor.numel() < DENSE.size for tensor in saved)


def test_second_derivatives_and_forward_mode():
    x, w = torch.tensor(X), quantized(torch.tensor(DENSE), "int4")

    def derivatives(w):
        curvature = torch.autograd.functional.hvp(lambda x: layer(x, w).sum(), x, x)[1]
        with torch.autograd.forward_ad.dual_level():
            return curvature, torch.autograd.forward_ad.unpack_dual(layer(torch.autograd.forward_ad.make_dual(x, x), w))

    torch.testing.assert_close(derivatives(w), derivatives(w.dequantize()))


def test_warm_calls_tell_formats_and_orientations_apart():
    x, dense = torch.tensor(X[:, :32]), torch.tensor(DENSE[:32, :32])
    weights = [tm.quantize(dense, format, group=32) for format in ("int4", "nf4")]
    for w in [*weights, weights[0].T] * 2:
        assert_product(tm.matmul(x, w).numpy(), x, w.dequantize())


def test_torchs_own_spellings_inside_and_outside():
    x, w, bias = torch.tensor(X).bfloat16(), quantized(torch.tensor(DENSE), "nf4"), torch.zeros(37).bfloat16()
    wanted = tm.matmul(x, w.dequantize().bfloat16().T)
    for function in (lambda x, w, b: x @ w.T, lambda x, w, b: torch.matmul(x, w.T), torch.nn.functional.linear):
        for call in (function, tm.fuse(lambda x, w, b, function=function: function(x, w, b))):
            torch.testing.assert_close(call(x, w, bias), wanted, rtol=0, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(x.float() @ w.T, wanted, rtol=0, atol=0)
    with pytest.raises(tm.DTypeError, match="add cannot take a quantised array"):
        torch.add(x, w)


def test_a_gradient_through_quantize_is_refused():
    x, w = torch.tensor(X, requires_grad=True), quantized(torch.tensor(DENSE), "int4")
    with pytest.raises(tm.TraceError, match=r"gradients do not pass through tm\.quantize"):
        tm.fuse(lambda x, w: tm.quantize(x, "int8") @ w.T)(x, w)


def test_torch_compile_with_gradients_and_any_number_of_rows():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: layer(x, w.mT.T), backend="aot_eager", fullgraph=True)
    for variant, rows in (("int4-zeros", 6), ("int4-zeros", 4), ("nvfp4", 3)):
        x = torch.tensor(X[:rows], requires_grad=True)
        y = compiled(x, quantized(torch.tensor(DENSE), variant))
        assert_right(variant, y, *torch.autograd.grad(y.sum(), x), X[:rows])


def test_torch_compile_makes_passes_and_returns_them():
    def model(x, dense):
        w = tm.quantize(dense, "int4", group=32)
        h = handing_on(x, w)
        assert isinstance(h, tm.Quantized) and h.shape == (6, 37) and h.dtype == torch.float32
        return h, torch.nn.functional.linear(x, w) + x @ w[:].T + h.dequantize()

    torch.compiler.reset()
    args = torch.tensor(X), torch.tensor(DENSE)
    (h, y), (eager_h, eager_y) = torch.compile(model, backend="aot_eager", fullgraph=True)(*args), model(*args)
    torch.testing.assert_close((h.dequantize(), y), (eager_h.dequantize(), eager_y), rtol=0, atol=0)


def test_torch_export_takes_one_as_an_input():
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return layer(x, w)

    x, (w, other) = torch.tensor(X), (quantized(torch.tensor(dense), "nf4") for dense in (DENSE, -DENSE))
    assert torch.equal(torch.export.export(Layer(), (x, w)).module()(x, other), layer(x, other))


# ---- JAX


@pytest.mark.parametrize("variant", ["int4-zeros", "mxfp4"])
def test_jax_under_jit_and_grad(variant):
    jax = pytest.importorskip("jax")
    x, w = jax.numpy.asarray(X), quantized(jax.numpy.asarray(DENSE), variant)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(w))
    assert_right(variant, jax.jit(layer)(x, w), jax.jit(jax.grad(lambda x, w: layer(x, w).sum()))(x, w))


def test_jax_maps_over_one_returns_one_and_mixes_it_with_its_own_functions():
    jax = pytest.importorskip("jax")
    x, stacked = jax.numpy.asarray(X, tm.bfloat16), weight("int4", 2, 37, 201, dtype=tm.float16)
    w = jax.device_put(stacked)
    assert_product(np.asarray(jax.vmap(lambda w: x @ w.T)(w)), x, meaning(stacked).astype(tm.bfloat16).mT)

    @tm.fuse
    def with_jnp(x, w):
        return tm.quantize(jax.numpy.flip(x @ w.T, 0), "float8", block=(1, 16))

    got = jax.jit(with_jnp)(x, w[0])
    assert got.dtype == tm.bfloat16
    np.testing.assert_array_equal(got.dequantize()[::-1], handing_on(x, w[0]).dequantize())
    with pytest.raises(tm.DTypeError, match="codes are float32"):
        layer(x, jax.tree.map(lambda leaf: leaf.astype(np.float32), w[0]))


# ---- TensorFlow


@each_kind
def test_tensorflow_eager_and_compiled(variant):
    tf = pytest.importorskip("tensorflow")
    x, w = tf.constant(X), quantized(tf.constant(DENSE), variant)
    assert (w.dtype, w.shape, w.nbytes) == (tf.float32, DENSE.shape, quantized(DENSE, variant).nbytes)

    def step(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, w)
        return y, tape.gradient(y, x)

    assert_right(variant, *step(x, tm.Quantized.from_checkpoint(*w.to_checkpoint())))
    assert_right(variant, *tf.function(step, jit_compile=True)(x, w))
    assert_product((x @ w.T).numpy(), X, w.dequantize().numpy().T)


# ---- On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("variant", ["int4-zeros", "nf4", "mxfp4", "nvfp4", "float8-blocks"])
def test_on_a_gpu(library, variant):
    move = pytest.importorskip("cupy").asarray if library == "cupy" else lambda x: torch.tensor(x).cuda()
    w = tm.Quantized.from_checkpoint(*quantized(move(DENSE), variant).to_checkpoint())
    np.testing.assert_array_equal(on_host(w.dequantize(), "w"), quantized(DENSE, variant).dequantize())
    assert_close(on_host(layer(move(X), w), "y"), expected(variant)[0], 1e-5)
    assert_product(on_host(move(X) @ w.T, "y"), X, on_host(w.dequantize(), "w").T)
