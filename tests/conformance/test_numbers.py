"""The number rules, on every backend."""

import numpy as np
import pytest
from harness import assert_exact, assert_right, integers, normal, wide

import tilemm as tm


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


@pytest.mark.on("cpu", "gpu")
def test_the_bound_holds_for_long_sums_of_one_sign(backend):
    a, b = (np.random.default_rng(seed).random((32, 65536), np.float32).astype(np.float16) for seed in (0, 1))
    assert_right(backend.matmul(a, b.T, out_dtype=tm.float32, batch_invariant=True), a, b.T)


@pytest.mark.on("cpu", "naive", "shared", "register")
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
