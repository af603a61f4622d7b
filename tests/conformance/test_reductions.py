"""Reductions, on every backend."""

import tracemalloc

import numpy as np
import pytest
from harness import assert_close, assert_exact, integers, normal, wide

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90.schedules import Multicast, Schedule

EXACT = ("sum", "max", "min", "argmax", "argmin")


def logsumexp(z, axis):
    with np.errstate(all="ignore"):
        return np.asarray(np.logaddexp.reduce(z, axis) if axis is not None else np.logaddexp.reduce(z.ravel()))


def check_all(backend, values, args, axis, kinds=EXACT):
    def function(*args):
        z = values(*args)
        return *(getattr(tm, kind)(z, axis) for kind in kinds), tm.logsumexp(z, axis), tm.mean(z, axis)

    *found, log_total, mean = backend.run(function, *args)
    with np.errstate(invalid="ignore"):
        z = values(*map(wide, args))
        for kind, got in zip(kinds, found, strict=True):
            assert got.dtype == (np.int64 if kind.startswith("arg") else np.float32)
            assert_exact(got, getattr(np, kind)(z, axis))
        assert_close(log_total, logsumexp(z, axis), 2e-6)
        assert_close(mean, np.asarray(z.mean(axis)), 2e-7)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_every_kind_with_ties_and_ragged_edges(backend, axis):
    """The values are all negative, and then all positive, so a zero from the padding would win."""
    m, n = (1100, 1300) if backend.place != "emulator" else (137, 267)
    for offset in (-12, 12):
        a, b = np.sign(integers(m, 8)), np.sign(integers(8, n))
        check_all(backend, lambda a, b, c: a @ b + c, (a, b, np.full(n, offset, np.float16)), axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinities(backend, axis):
    special = np.zeros((70, 140), np.float16)
    special[0] = special[:, 0] = -np.inf
    special[1, [99, 130]] = special[[40, 66], 1] = np.nan
    special[2, [5, 135]] = special[[3, 69], 2] = np.inf
    special[3, :20], special[3, 17], special[4], special[:, 4] = -np.inf, np.nan, np.inf, np.inf
    check_all(backend, lambda a, b, c: a @ b + c, (integers(70, 8), integers(8, 140), special), axis)


def test_positions_among_neighbouring_floats_and_signed_zeros(backend):
    tiny, steps = np.float32(1e-45), integers(40, 70, dtype=np.float32)
    values = np.concatenate([steps * tiny, np.copysign(0, steps), 1 + steps * 2.0**-23, -1 + steps * 2.0**-23])
    a, b = np.ones((160, 1), np.float16), np.ones((1, 70), np.float16)
    largest, smallest = backend.run(lambda a, b, c: ((z := a @ b * c).argmax(axis=1), z.argmin(axis=1)), a, b, values)
    assert_exact(largest, values.argmax(axis=1))
    assert_exact(smallest, values.argmin(axis=1))


@pytest.mark.parametrize("axis", [0, (0, 1), (1, 3), (0, 1, 2, 3)], ids=str)
def test_batch_axes(backend, axis):
    args = integers(3, 1, 20, 16), integers(2, 16, 24)
    check_all(backend, lambda a, b: a @ b, args, axis, EXACT if axis == 0 else EXACT[:3])


@pytest.mark.on("cpu", "naive")
@pytest.mark.parametrize("shape", [(1,), (5000,), (1, 300), (300, 1), (3, 2, 2, 5, 7)], ids=str)
def test_with_no_product(backend, shape):
    x = integers(*shape).T
    for axis in (0, -1, None):
        check_all(backend, lambda x: x * 2, (x,), axis)


@pytest.mark.on("cpu", "shared", "register")
@pytest.mark.parametrize("dtype", [tm.int32, tm.int64, tm.float64], ids=str)
def test_other_types(backend, dtype):
    a, b = integers(70, 16, dtype=dtype) * 1000, integers(16, 90, dtype=dtype) * 1000

    def function(a, b):
        z = a @ b
        return np.abs(z).sum(axis=1), z.min(axis=0), z.argmax(axis=1), (z > 0).sum(), (z > 3e7).max(axis=0)

    for got, exact in zip(backend.run(function, a, b), function(a, b), strict=True):
        assert got.dtype == exact.dtype
        assert_exact(got, exact)


def test_rows_and_columns_beside_the_matrix(backend):
    def function(a, b, scale):
        z = a @ b
        return z, z.sum(axis=0), (z.max(axis=1, keepdims=True) - z.min(axis=1, keepdims=True)) * scale[:, None]

    args = integers(150, 24), integers(24, 136), integers(150)
    for got, exact in zip(backend.run(function, *args), function(*map(wide, args)), strict=True):
        assert_exact(got, exact)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(Tiling(128, 208, 2, ping_pong=True), multicast=Multicast.A),
        Schedule(Tiling(256, 128, 2), multicast=Multicast.B),
        Schedule(Tiling(64, 16, 1), swap=True),
        Schedule(Tiling(128, 96, 2), split_k=SplitK(2, in_cluster=True)),
        Schedule(Tiling(64, 64, 1), split_k=SplitK(3)),
    ],
    ids=["ping-pong", "two strips", "swapped", "cluster sum", "workspace"],
)
def test_in_each_schedule(backend, schedule):
    backend.force(schedule)

    def function(a, b):
        z = a @ b.T
        return z.argmax(axis=0), z.argmin(axis=1), z.sum()

    a, b = integers(270, 200), integers(420, 200)
    for got, exact in zip(backend.run(function, a, b), function(wide(a), wide(b)), strict=True):
        assert_exact(got, exact)


def test_no_elements(backend):
    a, b = integers(5, 8), integers(8, 0)
    total, log_total, mean, nothing, weights = backend.run(
        lambda a, b: ((z := a @ b).sum(-1), z.logsumexp(-1), z.mean(-1), z.max(axis=0), tm.softmax(z)), a, b
    )
    assert (total.tolist(), log_total.tolist()) == ([0] * 5, [-np.inf] * 5)
    assert np.isnan(mean).all()
    assert (nothing.shape, weights.shape) == ((0,), (5, 0))
    with pytest.raises(tm.ShapeError, match="at least one element"):
        backend.run(lambda a, b: tm.argmax(a @ b, -1), a, b)


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_of_large_values(backend, axis):
    a, b = integers(70, 16) * 16, integers(16, 150)
    weights, logs = backend.run(lambda a, b: (tm.softmax(a @ b, axis), tm.log_softmax(a @ b, axis)), a, b)
    z = wide(a) @ wide(b)
    exact = z - np.expand_dims(logsumexp(z, axis), axis)
    assert weights.dtype == logs.dtype == tm.float16
    np.testing.assert_allclose(wide(weights), np.exp(exact), rtol=1e-3, atol=1e-7)
    np.testing.assert_allclose(wide(logs), exact, rtol=1e-3, atol=2e-7)


@pytest.mark.on("cpu", "gpu", "emulator-wgmma", "emulator-mma80")
def test_the_same_bits_on_every_run_and_for_any_m(backend):
    x, w = normal(130 if backend.place == "emulator" else 3000, 64), normal(1100, 64)
    function = backend.fuse(lambda x, w: tm.logsumexp(x @ w.T * 0.1, -1) + (x @ w.T).sum(-1), batch_invariant=True)
    whole = function(x, w)
    for m in (1, 17, len(x)):
        assert function(x[-m:], w).tobytes() == whole[-m:].tobytes()


@pytest.mark.parametrize("dtype", [tm.float16, tm.float32, tm.float64], ids=str)
def test_a_product_that_is_computed_twice_finds_its_own_maximum(backend, dtype):
    backend.needs(dtype)

    def function(a, b):
        largest = (a @ b.T).max(axis=1)
        return (largest[3:] == (a @ b.T)[3:].T).sum(axis=0)

    assert_exact(backend.run(function, normal(45, 333, dtype=dtype), normal(77, 333, dtype=dtype)), np.ones(42))


def test_the_cpu_never_holds_the_product():
    a, b = normal(8192, 8, dtype=np.float32), normal(8, 8192, dtype=np.float32)
    tracemalloc.start()
    tm.fuse(lambda a, b: tm.argmin(a @ b, -1))(a, b)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.05 * 8192 * 8192 * 4
