"""Bools, int16, unsigned integers, and operands of two types."""

import itertools

import jax
import numpy as np
import pytest
import torch
from harness import blank, families, integers, plan_of

import tilemm as tm

TYPES = [np.dtype(name) for name in "?bBhHiIlLefdFD"] + [tm.bfloat16]


def anything(dtype, *shape):
    generator = np.random.default_rng(shape)
    if dtype is bool:
        return generator.random(shape) < 0.07
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.on("cpu", "wgmma", "gpu")
def test_int16_wraps_as_in_numpy(backend):
    a, b = anything(np.int16, 70, 150), anything(np.int16, 150, 40)
    np.testing.assert_array_equal(backend.matmul(a, b), a @ b, strict=True)


@pytest.mark.on("cpu", "gpu")
def test_bools_give_whether_any_term_is_true(backend):
    """The first row and column have 256 true terms, which a byte would count as none."""
    a, b = anything(bool, 70, 256), anything(bool, 40, 256).T
    a[0] = b[:, 0] = True
    assert 0.2 < (a @ b).mean() < 0.9
    np.testing.assert_array_equal(backend.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int16, np.uint16, np.uint32, np.uint64])
def test_every_spelling_and_an_epilogue(dtype):
    def function(a, b):
        return a @ b, (a @ b) * 2 > 1, a @ b[:, 0], np.dot(a[0], a[1]), np.einsum("ij,jk,lk", a, b, b), np.vecdot(a, a)

    a, b = anything(dtype, 5, 60), anything(dtype, 60, 7)
    for got, exact in zip(tm.fuse(function)(a, b), function(a, b), strict=True):
        np.testing.assert_array_equal(got, exact, strict=True)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.uint32])
@pytest.mark.parametrize("wider", [np.int64, np.uint64])
def test_a_wider_result_is_summed_in_its_own_type(dtype, wider):
    a, b = anything(dtype, 5, 60), anything(dtype, 60, 7)
    for function in (tm.matmul, lambda a, b, **options: tm.fuse(lambda a, b: a @ b, **options)(a, b)):
        np.testing.assert_array_equal(function(a, b, out_dtype=wider), a.astype(wider) @ b.astype(wider), strict=True)


def test_they_run_on_the_integer_tensor_cores():
    masks, shorts = blank(4096, 4096, dtype=bool), blank(4096, 4096, dtype=np.int16)
    assert families(lambda a, b: a @ b.T, masks, masks) == ["pointwise", "pointwise", "wgmma"]
    assert "as 4 products of bytes" in str(plan_of(lambda a, b: a @ b.T, (shorts, shorts)))


def test_numpy_promotes_every_pair():
    for first, second in itertools.permutations(TYPES, 2):
        a, b = abs(integers(3, 4)).astype(first), abs(integers(4, 2)).astype(second)
        exact, got = a @ b, tm.matmul(a, b)
        assert got.dtype == (np.int32 if {first.char, second.char} <= set("?bB") else exact.dtype), (first, second)
        np.testing.assert_array_equal(got, exact)


def test_einsum_promotes_as_a_product_does():
    a, b = integers(3, 4, dtype=np.int32) + 2**24, integers(4, 2, dtype=np.float32)
    np.testing.assert_array_equal(tm.einsum("ij,jk", a, b), np.einsum("ij,jk", a, b), strict=True)
    assert tm.einsum("ij,jk", a.astype(np.int8), b.astype(np.int8).view(np.uint8)).dtype == np.int32


def test_jax_promotes_by_its_own_table_and_differentiates_through_it():
    a, b = jax.numpy.asarray(integers(3, 4, dtype=np.int32)), jax.numpy.asarray(integers(4, 2))
    for left in (a, a.astype(tm.bfloat16)):
        np.testing.assert_array_equal(tm.matmul(left, b), left @ b, strict=True)
        got, exact = (jax.grad(lambda b, f=f, left=left: f(left, b).sum())(b) for f in (tm.matmul, jax.numpy.matmul))
        np.testing.assert_array_equal(got, exact, strict=True)
    with pytest.raises(tm.DTypeError, match="one type"):
        tm.matmul(a.astype(tm.float8_e5m2), b)
    with jax.numpy_dtype_promotion("strict"), pytest.raises(tm.DTypeError, match="one type"):
        tm.matmul(a, b)


def test_types_that_are_wider_only_here_are_no_mix():
    def attention(q, k):
        return torch.einsum("ld,md,l->lm", q, k, torch.einsum("ld,d->l", q, k.sum(0)))

    halves, bytes_ = torch.ones(4, 4, dtype=torch.bfloat16), torch.ones(4, 4, dtype=torch.int8)
    assert (tm.fuse(attention)(halves, halves) == attention(halves, halves)).all()
    assert (tm.fuse(lambda a: a @ a @ a)(bytes_) == 16).all()


def test_a_mix_that_the_library_refuses_is_refused():
    single, double = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.float64)
    array_api_strict = pytest.importorskip("array_api_strict")
    strict = array_api_strict.ones((2, 2), dtype=array_api_strict.float32)
    for refused in (
        lambda: tm.matmul(single, double),
        lambda: tm.einsum("ij,jk", single, double),
        lambda: tm.matmul(single, single + 0j),
        lambda: tm.matmul(strict, array_api_strict.astype(strict, array_api_strict.int32)),
    ):
        with pytest.raises(tm.DTypeError, match=r"one type.*Convert one"):
            refused()
    assert tm.matmul(strict, array_api_strict.ones((2, 2))).dtype == array_api_strict.float64
    assert tm.einsum("i,j", single[0], double[0]).dtype == torch.float64
