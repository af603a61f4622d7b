"""Quantised arrays in fused functions: as operands, and as results."""

import numpy as np
import pytest
from harness import assert_close, blank, normal, plan_of, wide
from weights import VARIANTS, assert_product, meaning, quantized, weight

import tilemm as tm
from tilemm.fusion import chunks
from tilemm.ir.primitives import Dequantize, Matmul, Transpose
from tilemm.ir.stored import from_json, to_json
from tilemm.runtime.binding import Binder

X = normal(5, 201, dtype=tm.bfloat16)


def dense(x, w):
    return x @ w.mT


def chain_of(function, *args):
    return Binder(function).bind(args, {}, None, None).chain


def workspace_elements(function, *args):
    return max(np.prod(buffer.shape) for buffer in chain_of(function, *args).temporaries)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_product_is_that_with_the_dequantised_array(variant):
    w = weight(variant, 2, 37, 201)
    assert_product(tm.fuse(dense)(X, w), X, meaning(w).mT)


def test_every_backend(backend):
    backend.needs(tm.float16)
    x, w = normal(5, 201), weight("int4-zeros", 37, 201, dtype=tm.float16)
    assert_product(backend.fuse(dense)(x, w), x, meaning(w).T)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("variant", ["nf4", "mxfp4", "nvfp4", "float8-blocks"])
def test_kernels_quantise_and_dequantise_as_the_cpu_does(backend, variant):
    x = normal(32, 256, dtype=tm.bfloat16)
    got = backend.fuse(lambda x: quantized(x, variant).dequantize())(x)
    np.testing.assert_array_equal(got, meaning(weight(variant, 32, 256)), strict=True)


@pytest.mark.parametrize("dtype", [tm.float16, tm.bfloat16, tm.float32, tm.float64, tm.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("original", [tm.bfloat16, tm.float32], ids=str)
def test_the_product_has_the_other_operands_type(dtype, original):
    x, w = X.astype(dtype), weight("int4", 37, 201, dtype=original)
    expected = tm.bfloat16 if dtype.itemsize == 1 else dtype
    for got in (x @ w.T, tm.einsum("mk,nk->mn", x, w), (w @ x.T).T):
        assert got.dtype == expected
        assert_product(got, x, meaning(w).astype(expected).T)


def test_two_quantised_operands_give_bfloat16():
    x = tm.quantize(normal(5, 300, dtype=tm.float32) * np.repeat([1, 1e3, 1e-3], 100), "float8", block=(1, 128))
    w = tm.quantize(normal(200, 300, dtype=tm.float32), "float8", block=(128, 128))
    got = tm.fuse(dense)(x, w)
    assert got.dtype == tm.bfloat16
    assert_product(got, meaning(x).astype(tm.bfloat16), meaning(w).astype(tm.bfloat16).T)


def gated(x, w):
    return tm.silu(x @ w[0, :16].T) * (x @ w[0, 16:32].T)


FUNCTIONS = {
    "halves": gated,
    "alternating rows": lambda x, w: (x @ w[1, 0:36:2].T) * (x @ w[1].T[:, 1::2]),
    "a slice along K": lambda x, w: x[:, 3:90] @ w[0, :, 3:90].T,
    "summed over N": lambda x, w: x[:, :37] @ w,
    "twice in a row": lambda x, w: (x @ w[0].T) @ w[0],
    "a sum of products": lambda x, w: x @ w[0].T + x @ w[1].T,
    "a reshape": lambda x, w: x @ w.reshape(-1, 201).T,
    "a softmax": lambda x, w: tm.softmax(x @ w.mT / 8),
    "pointwise maths": lambda x, w: (w * 2).sum(-1) + x.sum(),
    "a gather": lambda x, w: w[0][tm.argmax(x[:, :37], -1)] + x,
    "its own transpose": lambda x, w: (w[0].astype(x.dtype) @ w[0].T) * x[0, 0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("variant", ["int4-zeros", "float8-blocks"])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_it_is_an_array_like_any_other(name, variant, in_chunks, monkeypatch):
    if in_chunks:
        monkeypatch.setattr(chunks, "SMALLEST_BYTES", 4096)
    x, w, fused = X.astype(tm.float32), weight(variant, 2, 37, 201, dtype=tm.float32), tm.fuse(FUNCTIONS[name])
    assert_close(fused(x, w), fused(wide(x), wide(meaning(w))), 2e-5)


def test_only_what_is_used_is_expanded_and_a_large_weight_in_chunks():
    w = weight("int4", 2, 37, 201)
    assert workspace_elements(gated, X.astype(tm.float32), w) == 16 * 201
    large = weight("int4", 32, 256)._with_parts([blank(14336, 2048, dtype=tm.uint8), blank(14336, 32)])
    assert plan_of(lambda g, w: g @ w, (blank(16, 14336), large)).workspace_bytes < 34 << 20


@pytest.mark.parametrize("function", [lambda x, w: x @ w, lambda x, w: tm.relu(w.T @ x.T)], ids=["right", "left"])
@pytest.mark.on("wgmma")
def test_kernels_take_chunks(backend, function, monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST_BYTES", 6400)
    x, w = normal(5, 37), weight("int4-zeros", 37, 201, dtype=tm.float16)
    assert workspace_elements(function, x, w) == 15 * 201
    assert_close(backend.fuse(function)(x, w), tm.fuse(function)(wide(x), wide(meaning(w))), 1e-3)


def test_the_program_keeps_one_primitive_beneath_the_operand():
    program = Binder(dense).bind((X.astype(tm.float16), weight("nvfp4", 2, 37, 201)), {}, None, None).trace.program
    product = program.nodes[program.results[0]]
    view = program.nodes[product.args[1]]
    operand = program.nodes[view.args[0]]
    assert (product.op, view.op) == (Matmul(), Transpose((0, 2, 1)))
    assert (operand.op, operand.dtype.name) == (Dequantize("nvfp4", (1, 16), "bfloat16", is_odd=True), "float16")
    assert from_json(to_json(program)) == program


def test_inside_a_function_it_says_what_it_is():
    w, seen = weight("nf4", 2, 37, 201), []

    @tm.fuse
    def function(x, w):
        seen.extend([isinstance(w.mT, tm.Quantized), w.format, int(w.nbytes), tuple(map(int, w.shape)), w.dtype])
        seen.extend([isinstance(value, tm.Quantized) for value in (x, w.dequantize(), w * 1)])
        return w[1].T, {"dense": w.dequantize()}

    view, rest = function(X, w)
    assert seen == [True, "nf4", w.nbytes, w.shape, w.dtype, False, False, False]
    np.testing.assert_array_equal(meaning(view), rest["dense"][1].T)


@pytest.mark.parametrize("variant", ["float8-groups", "float8-blocks", "int4-zeros", "nvfp4"])
def test_one_layer_hands_the_next_its_operand(variant):
    first, second = weight("float8-blocks", 160, 201), weight("float8-blocks", 37, 160)
    hidden = tm.fuse(lambda x, w: tm.relu(x @ w.T))(X, first)
    handed = tm.fuse(lambda x, w: quantized(tm.relu(x @ w.T), variant))(X, first)
    np.testing.assert_array_equal(meaning(handed), meaning(quantized(hidden, variant)), strict=True)
    both = tm.fuse(lambda x, a, b: quantized(tm.relu(x @ a.T), variant) @ b.T)(X, first, second)
    assert_product(both, meaning(handed), meaning(second).T)


def test_a_captured_one_is_refused():
    w = weight("int4", 37, 201)
    with pytest.raises(tm.TraceError, match="captured"):
        tm.fuse(lambda x: x @ w.T)(X)
