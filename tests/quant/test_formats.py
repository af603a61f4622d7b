"""`quantize` and `dequantize`, in every format."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from harness import normal, wide
from weights import VARIANTS, meaning, quantized, weight

import tilemm as tm
from tilemm.ir import codes
from tilemm.ir.formats import FORMATS
from tilemm.tracing.quantized import op_of

each_variant = pytest.mark.parametrize("variant", VARIANTS)


def amax_of_each_block(x, block):
    found = np.empty_like(x)
    height, width = (size or max(1, length) for size, length in zip(block, x.shape[-2:], strict=True))
    for n in range(0, x.shape[-2], height):
        for k in range(0, x.shape[-1], width):
            part = ..., slice(n, n + height), slice(k, k + width)
            found[part] = np.abs(x[part]).max((-2, -1), keepdims=True)
    return found


def test_every_format_has_a_variant_here():
    assert {format for format, _, _ in VARIANTS.values()} == set(FORMATS)


@pytest.mark.parametrize("name", ["INT4", "INT8", "NF4", "E2M1", "E4M3", "E8M0"])
def test_every_code_decodes_to_its_meaning_and_back(name):
    code = getattr(codes, name)
    every = np.arange(2**code.bits).astype(code.dtype.numpy)
    values = tm.fuse(lambda c: code.decoded(c))(every)
    np.testing.assert_array_equal(values, code.numpy(every), strict=True)
    again = tm.fuse(lambda x: code.encoded(x))(values)
    np.testing.assert_array_equal(code.numpy(again)[np.isfinite(values)], values[np.isfinite(values)])


@pytest.mark.parametrize("code", [codes.E2M1, codes.E4M3], ids=lambda code: code.name)
def test_small_floats_round_as_ml_dtypes_does(code):
    every = np.arange(2**16).astype(np.uint16).view(np.float16)
    x = every[np.isfinite(every)].astype(np.float32)
    expected = np.clip(x, -code.largest, code.largest).astype(getattr(ml_dtypes, code.name))
    np.testing.assert_array_equal(code.numpy(tm.fuse(lambda x: code.encoded(x))(x)), expected.astype(np.float32))


@each_variant
@pytest.mark.parametrize(
    ("shape", "dtype"), [((32, 256), tm.float32), ((2, 37, 201), tm.bfloat16), ((1, 1), tm.float16)], ids=str
)
def test_each_element_is_near_its_weight(variant, shape, dtype):
    dense = (normal(*shape, dtype=np.float32) * 2.0 ** np.linspace(-3, 3, shape[-1])).astype(dtype)
    w = quantized(dense, variant)
    assert (w.shape, w.dtype, w.ndim, w.format) == (shape, dtype, len(shape), VARIANTS[variant][0])
    np.testing.assert_array_equal(w.dequantize(), meaning(w), strict=True)
    share = VARIANTS[variant][2] * 1.01 + float(ml_dtypes.finfo(dtype).eps)
    bound = share * amax_of_each_block(wide(dense), op_of(w._text).block)
    assert (np.abs(wide(w.dequantize()) - wide(dense)) <= bound).all()


@each_variant
def test_zeros_stay_and_what_is_not_finite_shows(variant):
    dense = np.zeros((3, 32, 256), np.float32)
    dense[1, 0, 0], dense[2, 0, 0] = np.nan, np.inf
    values = quantized(dense, variant).dequantize()
    assert not values[0].any() and not np.isfinite(values[1:, 0, 0]).any()


@pytest.mark.parametrize("variant", ["int4", "int4-zeros", "int8-zeros", "nvfp4", "float8"])
def test_the_ends_of_float16s_range(variant):
    dense = np.array([[[65504, -65504, 3, 60000]], [[2**-24, -(2**-23), 0, 2**-22]]], np.float16)
    error = np.abs(wide(quantized(dense, variant).dequantize()) - dense)
    assert (error <= 0.18 * np.abs(dense).max(-1, keepdims=True)).all()


@pytest.mark.parametrize("variant", ["int4-zeros", "int8", "nvfp4", "float8-blocks", "float8-tensor"])
@pytest.mark.parametrize("shape", [(0, 32), (4, 0)], ids=str)
def test_empty_arrays(variant, shape):
    w = quantized(np.zeros(shape, np.float32), variant)
    assert w.shape == w.dequantize().shape == shape
    np.testing.assert_array_equal(np.ones((2, shape[1]), np.float32) @ w.T, np.zeros((2, shape[0])))


def test_int4_uses_all_sixteen_codes_on_either_side():
    dense = np.float32([np.arange(-8, 8), np.arange(-7, 9)]) / 4
    np.testing.assert_array_equal(tm.quantize(dense, "int4").dequantize(), dense)


def test_a_group_may_be_far_longer_than_a_row():
    dense = normal(3, 7)
    np.testing.assert_array_equal(*(tm.quantize(dense, "int4", group=group).dequantize() for group in (2**30, "row")))


def test_the_bytes_that_each_format_takes():
    bits = {variant: weight(variant, 32, 256).nbytes * 8 / (32 * 256) for variant in ("int4", "nf4", "mxfp4", "nvfp4")}
    assert bits == {"int4": 4 + 16 / 128, "nf4": 4 + 32 / 64, "mxfp4": 4 + 8 / 32, "nvfp4": 4 + 8 / 16 + 32 / 256}


@pytest.mark.parametrize("variant", ["int4-zeros", "nvfp4", "float8-tensor", "float8-blocks"])
def test_views(variant):
    w = weight(variant, 2, 37, 201)
    for view in (lambda x: x.mT, lambda x: x[1].T, lambda x: x[:, 16:35], lambda x: x.mT[None, -1, :, 32:]):
        assert isinstance(view(w), tm.Quantized) and view(w).shape == view(meaning(w)).shape
        np.testing.assert_array_equal(view(w).dequantize(), view(meaning(w)))
    for key in [(..., slice(8)), (0, 0), *[(0, slice(1, None))] * (variant == "float8-blocks")]:
        with pytest.raises(tm.ShapeError, match="would cut through the blocks"):
            w[key]


def test_a_pickle_or_a_copy_is_the_same():
    w = weight("int4-zeros", 2, 37, 201).mT
    for again in (pickle.loads(pickle.dumps(w)), copy.deepcopy(w), tm.Quantized.from_checkpoint(*w.to_checkpoint())):
        np.testing.assert_array_equal(again.dequantize(), w.dequantize(), strict=True)


X = np.ones((4, 64), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tm.quantize(X, "int3"), tm.OptionError, "int8, int4, nf4"),
        (lambda: tm.quantize(X, "int4", group=0), tm.OptionError, "group is 0"),
        (lambda: tm.quantize(X, "int4", group=7), tm.OptionError, "even"),
        (lambda: tm.quantize(X, "mxfp4", group=64), tm.OptionError, "always has groups of 32"),
        (lambda: tm.quantize(X, "float8", block=128), tm.OptionError, "rows and the columns"),
        (lambda: tm.quantize(X, "float8", block=(1, 128), group=128), tm.OptionError, "Give one"),
        (lambda: tm.quantize(X, "nf4", zero_point=True), tm.OptionError, "only integers"),
        (lambda: tm.quantize(X, "int4", groups=32), tm.OptionError, "groups"),
        (lambda: tm.quantize(X, "int4", out_dtype="float16"), tm.OptionError, "out_dtype"),
        (lambda: tm.fuse(lambda x: tm.quantize(x, "nf4"), out_dtype="float32")(X), tm.OptionError, "out_dtype"),
        (lambda: tm.quantize(X[0], "int4"), tm.ShapeError, "matrices"),
        (lambda: tm.quantize(X.astype(np.int8), "int4"), tm.DTypeError, "int8, which cannot be quantised"),
        (lambda: np.asarray(tm.quantize(X, "int4")), tm.ShapeError, "dequantize"),
        (lambda: tm.quantize(X[None], "int4").T, tm.ShapeError, "mT"),
        (lambda: tm.matmul(X.astype(np.int8), tm.quantize(X, "int4").T), tm.DTypeError, "array of floats"),
        (lambda: tm.matmul(X, tm.quantize(X, "int4")), tm.ShapeError, r"write a @ b\.T"),
    ],
)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
