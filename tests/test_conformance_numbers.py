"""The number rules, on every backend."""

import numpy as np
import pytest
from harness import assert_exact, assert_right, integers, normal, wide

import tilemm as tm

SCALAR_RUNGS = ("cpu", "naive", "shared", "register")


def product(a, b):
    return a @ b


@pytest.mark.parametrize("dtype", [tm.float16, tm.bfloat16, tm.float32, tm.float64], ids=str)
def test_random_floats_are_within_the_bound(backend, dtype):
    backend.needs(dtype)
    a, b = normal(72, 520, dtype=dtype), normal(520, 80, dtype=dtype)
    got = backend.run(product, a, b)
    assert got.dtype == dtype
    assert_right(got, a, b)


@pytest.mark.parametrize(
    "result",
    [tm.bfloat16, tm.float32, tm.float64, tm.int32, tm.int8, tm.float8_e4m3fn, tm.float8_e5m2, np.dtype(bool)],
    ids=str,
)
def test_result_types(backend, result):
    a, b, residual = (
        integers(136, 16),
        integers(16, 144),
        integers(136, 144, dtype=np.int8 if result.itemsize == 1 else result),
    )
    exact = wide(a) @ wide(b) + wide(residual)
    got = backend.run(lambda a, b, r: a @ b + r, a, b, residual, dtype=result)
    assert_exact(got, np.clip(exact, -128, 127) if result == tm.int8 else exact)


@pytest.mark.on(*SCALAR_RUNGS)
@pytest.mark.parametrize("dtype", [tm.int32, tm.int64], ids=str)
def test_integers_wrap_as_in_numpy(backend, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    a, b = (random.integers(limits.min, limits.max, shape, dtype, endpoint=True) for shape in ((70, 133), (133, 68)))
    assert_exact(backend.run(product, a, b), a @ b)


@pytest.mark.on(*SCALAR_RUNGS)
def test_integers_never_pass_through_floats(backend):
    assert_exact(
        backend.matmul(np.full((4, 3), 2**24 + 1, np.int32), np.ones((3, 2), np.int32)), np.full((4, 2), 50331651)
    )
    assert_exact(
        backend.matmul(np.full((16, 2049), 127, np.int8), np.full((2049, 16), 127, np.int8)),
        np.full((16, 16), 33048321),
    )
    assert_exact(backend.matmul(np.array([[2**53 + 1]]), np.array([[1]])), np.array([[2**53 + 1]]))


@pytest.mark.on(*SCALAR_RUNGS)
def test_int32_can_sum_in_int64(backend):
    a, b = (np.random.default_rng(seed).integers(0, 2**27, (40, 40), np.int32) for seed in (0, 1))
    exact = a.astype(np.int64) @ b.astype(np.int64)
    assert_exact(backend.matmul(a, b, out_dtype=tm.int64), exact)
    assert_exact(
        backend.run(lambda a, b, p: tm.matmul(a, b, out_dtype=tm.int64) % p, a, b, 1_000_003), exact % 1_000_003
    )


@pytest.mark.on(*SCALAR_RUNGS)
def test_mixed_operands_of_one_byte(backend):
    a, b = integers(40, 36, dtype=tm.int8) * 30, integers(36, 44, dtype=tm.int8).view(np.uint8)
    got = backend.matmul(a, b)
    assert got.dtype == tm.int32
    assert_exact(got, a.astype(int) @ b.astype(int))
    a, b = normal(40, 36, dtype=tm.float8_e4m3fn), normal(36, 44, dtype=tm.float8_e5m2)
    got = backend.matmul(a, b)
    assert got.dtype == tm.bfloat16
    assert_right(got, a, b)


@pytest.mark.on("cpu", "gpu-register")
def test_long_float8_sums(backend):
    ones = np.ones((128, 65536), tm.float8_e4m3fn)
    assert_exact(backend.matmul(ones, ones.T, out_dtype=tm.float32), np.full((128, 128), 65536))


@pytest.mark.on("cpu", "gpu")
def test_the_bound_holds_for_long_sums_of_one_sign(backend):
    a, b = (np.random.default_rng(seed).random((32, 65536), np.float32).astype(np.float16) for seed in (0, 1))
    assert_right(backend.matmul(a, b.T, out_dtype=tm.float32, batch_invariant=True), a, b.T)


@pytest.mark.on(*SCALAR_RUNGS)
def test_float32_is_not_tf32(backend):
    a = np.full((64, 64), 1 + 2.0**-12, np.float32)
    assert_exact(backend.matmul(a, np.eye(64, dtype=np.float32)), a)


def test_beta_zero_does_not_read_c(backend):
    a, b, c = integers(24, 16), integers(16, 32), integers(24, 32)
    poison = np.resize(np.array([np.nan, np.inf, -np.inf], np.float16), c.shape)
    exact = wide(a) @ wide(b)
    assert_exact(backend.gemm(a, b, poison, beta=0), exact)
    assert_exact(backend.gemm(a, b, c, beta=1), exact + wide(c))
    assert_exact(backend.gemm(a, b, poison, beta=0.0), exact)


def test_partial_sums_are_not_held_in_16_bits(backend):
    a, b = np.full((16, 32768), 16, np.float16), np.full((32768, 8), 16, np.float16)
    b[16384:] = -16
    assert_exact(backend.run(product, a, b), np.zeros((16, 8)))


def test_a_scalar_on_an_operand_moves_behind_the_product(backend):
    a, b = np.full((8, 8), 1000, np.float16), np.full((8, 8), 2.0**-10, np.float16)
    assert_exact(backend.run(lambda a, b: 100 * a @ b, a, b), np.full((8, 8), 781.25))
    assert_exact(backend.run(lambda a, b, s: -(a * s).T @ (b / 4096), a, b, 400 * 1024), np.full((8, 8), -781.25))


@pytest.mark.parametrize("name", ["relu", "maximum", "minimum", "clip"])
def test_nan_passes_through_a_clamp(backend, name):
    clamp = {"relu": tm.relu, "maximum": lambda z: tm.maximum(0, z), "minimum": lambda z: tm.minimum(z, 0)}.get(
        name, lambda z: tm.clip(z, -1, 1)
    )
    x, w = integers(40, 32), integers(32, 24)
    x[7, 3] = np.nan
    is_nan = np.isnan(backend.run(lambda x, w: clamp(x @ w), x, w))
    assert is_nan[7].all()
    assert is_nan.sum() == 24


def test_rounding_happens_only_where_it_is_written(backend):
    a, b = np.array([[2048, 1]], np.float16), np.ones((2, 1), np.float16)
    assert backend.run(lambda a, b: a @ b - 2048, a, b) == 1
    assert backend.run(lambda a, b: (a @ b).astype(tm.float16) - 2048, a, b) == 0


@pytest.mark.on("cpu", "gpu", "emulator-wgmma", "emulator-mma80")
def test_batch_invariance(backend):
    most = 129 if backend.place == "emulator" else 4096
    x, w, bias = normal(most, 1024), normal(256, 1024), normal(256)
    function = backend.fuse(
        lambda x, w, bias: tm.gelu(x @ w.T * 0.03 + bias), batch_invariant=True, out_dtype=tm.float32
    )
    rows = [function(np.roll(x[:m], m // 2, axis=0), w, bias)[m // 2] for m in (1, 2, 16, 129, most)]
    assert all(row.tobytes() == rows[0].tobytes() for row in rows)


@pytest.mark.on("cpu", "register")
def test_distance_to_oneself_is_a_number_when_clamped(backend):
    x = normal(64, 16, dtype=np.float32) + np.float32(100)
    squares = (wide(x) ** 2).sum(axis=1).astype(np.float32)
    got = backend.run(lambda x, n: tm.sqrt(tm.maximum(n[:, None] + n - 2 * (x @ x.T), 0)), x, squares)
    assert np.isfinite(got).all()
    assert got.diagonal().max() < 0.5
