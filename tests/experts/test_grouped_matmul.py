"""Grouped products on every backend, against a loop over the groups."""

import numpy as np
import pytest
from harness import assert_close, assert_exact, blank, families, integers, normal, plan_of

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.sm90.schedules import Multicast, Schedule

SIZES = np.array([70, 0, 1, 150, -4, 33], np.int32)
ROWS = 270  # the last 16 are in no group


def slices(sizes, length):
    start = 0
    for size in sizes.tolist():
        end = min(length, start + max(0, size))
        yield slice(start, end)
        start = end


def by_loop(a, b, sizes):
    a, b = (x.astype(np.int64 if x.dtype.kind in "iub" else np.float64) for x in (a, b))
    if b.ndim == 2:
        return np.stack([a[:, part] @ b[part] for part in slices(sizes, len(b))])
    product = np.zeros((len(a), b.shape[2]), a.dtype)
    for part, matrix in zip(slices(sizes, len(a)), b, strict=True):
        product[part] = a[part] @ matrix
    return product


def grouped(a, b, sizes):
    return tm.grouped_matmul(a, b, sizes)


def with_nan_past_the_groups(array):
    array[254:] = np.nan
    return array


def test_groups_of_rows_under_an_epilogue(backend):
    def layer(a, b, sizes, bias, residual):
        z = tm.grouped_matmul(a, b.mT, sizes) + bias
        return z + residual, z.max(-1)

    a, b = with_nan_past_the_groups(integers(ROWS, 72)), integers(6, 136, 72)
    bias, residual = integers(136), integers(ROWS, 136)
    z = by_loop(a, b.mT, SIZES) + bias
    for got, exact in zip(backend.run(layer, a, b, SIZES, bias, residual), (z + residual, z.max(-1)), strict=True):
        assert_exact(got, exact)


@pytest.mark.on("register", "mma80", "wgmma")
@pytest.mark.parametrize("rows", [272, 24], ids=["many", "few"])
@pytest.mark.parametrize("order", "CF")
def test_a_group_starts_anywhere_along_a_contiguous_axis(backend, rows, order):
    """All pitches suit vectors, so only the groups' bounds are misaligned."""

    def layer(a, b, sizes, scale, residual):
        return tm.grouped_matmul(a, b, sizes) * scale[:, None] + residual

    sizes = SIZES if rows > ROWS else np.int32([3, 0, 1, 9, -4, 7])
    a, b, scale, residual = (
        integers(rows, 72, order="F"),
        integers(6, 72, 64),
        integers(rows),
        integers(rows, 64, order="F"),
    )
    assert_exact(
        backend.run(layer, a, b, sizes, scale, residual, order=order), by_loop(a, b, sizes) * scale[:, None] + residual
    )


def test_groups_along_k_see_nothing_of_their_neighbours(backend):
    a, b = (with_nan_past_the_groups(integers(ROWS, width)) for width in (72, 136))
    a[70], b[70] = np.nan, np.inf  # a group of its own
    got = backend.run(lambda a, b, sizes: tm.grouped_matmul(a.T, b, sizes) + 1, a, b, SIZES.astype(np.int64))
    with np.errstate(invalid="ignore"):
        assert_exact(got, by_loop(a.T, b, SIZES) + 1)


@pytest.mark.on("cpu", "register", "wgmma")
@pytest.mark.parametrize("sizes", [[0, 0, 0], [5, 2**62, 2**62], [-(2**63), 40, 0], [13, 13, 14]], ids=str)
@pytest.mark.parametrize("divided", ["M", "K"])
def test_bad_sizes_are_clamped(backend, sizes, divided):
    sizes = np.repeat(np.array(sizes), 2)[::2]
    a, b = (integers(40, 24), integers(3, 24, 8)) if divided == "M" else (integers(24, 40), integers(40, 8))
    assert_exact(backend.run(grouped, a, b, sizes), by_loop(a, b, sizes))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    ("tiling", "multicast"),
    [(Tiling(128, 256, 2), Multicast.A), (Tiling(128, 128, 2, ping_pong=True), Multicast.B)],
    ids=str,
)
@pytest.mark.parametrize("divided", ["M", "K"])
def test_clusters_stay_within_a_group(backend, tiling, multicast, divided):
    backend.force(Schedule(tiling, multicast=multicast))
    a = integers(ROWS, 136)
    a, b = (a, integers(6, 136, 520)) if divided == "M" else (a.T, integers(ROWS, 520))
    assert_exact(backend.run(grouped, a, b, SIZES), by_loop(a, b, SIZES))


TYPES = [("int8", None), ("int32", None), ("float8_e4m3fn", None), ("float64", None), ("float32", "split")]


@pytest.mark.on("cpu", "mma80", "wgmma")
@pytest.mark.parametrize(("dtype", "precision"), TYPES)
def test_other_types(backend, dtype, precision):
    backend.needs(dtype, precision or "ieee")
    a, b = integers(ROWS, 40, dtype=dtype), integers(6, 40, 24, dtype=dtype)
    assert_exact(backend.run(grouped, a, b, SIZES, precision=precision), by_loop(a, b, SIZES))


@pytest.mark.parametrize(("dtype", "precision"), [*TYPES[:3], ("float32", "tf32")])
def test_types_whose_tensor_cores_need_k_contiguous_run_without_them_along_k(dtype, precision):
    a, b = integers(24, ROWS, dtype=dtype), integers(ROWS, 40, dtype=dtype)
    got = tm.grouped_matmul(a, b, SIZES, device="emulator", precision=precision)
    assert_exact(got, by_loop(a, b, SIZES))


VIEWS = {
    "rows sliced": lambda z: z[3:200:2] + 1,
    "columns summed": lambda z: z.sum(0),
    "transposed": lambda z: z.T * 2,
    "heads": lambda z: z.reshape(ROWS, 3, 8).swapaxes(0, 1),
    "rows split": lambda z: z.reshape(3, 90, 24) * np.arange(3)[:, None, None].astype(z.dtype),
    "gated": lambda z: z[:, :12] * z[:, 12:],
    "interleaved": lambda z: z[:, ::2] * z[:, 1::2],
    "flat": lambda z: z.ravel()[5:],
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_the_result(view):
    a, b, function = integers(ROWS, 8, dtype="f4"), integers(6, 8, 24, dtype="f4"), VIEWS[view]
    assert_exact(tm.fuse(lambda *args: function(tm.grouped_matmul(*args)))(a, b, SIZES), function(by_loop(a, b, SIZES)))


@pytest.mark.parametrize(
    "view", [lambda z: z[2:], lambda z: z[3], lambda z: z.sum(0), lambda z: z.mT, lambda z: z.sum(1)]
)
def test_any_view_of_the_groups_results(view):
    a, b = integers(8, ROWS, dtype="f4"), integers(ROWS, 24, dtype="f4")
    assert_exact(tm.fuse(lambda *args: view(tm.grouped_matmul(*args)))(a, b, SIZES), view(by_loop(a, b, SIZES)))


@pytest.mark.parametrize(
    ("m", "k", "n", "groups"), [(0, 4, 4, 2), (4, 0, 4, 2), (4, 4, 0, 2), (4, 4, 4, 0), (1, 1, 1, 1)]
)
def test_empty_and_single(m, k, n, groups):
    sizes = np.ones(groups, np.uint8)
    a, b = normal(m, k, dtype="f4"), normal(groups, k, n, dtype="f4")
    assert_close(tm.grouped_matmul(a, b, sizes), by_loop(a, b, sizes), 1e-6)
    assert tm.grouped_matmul(a, normal(k, n, dtype="f4"), sizes).shape == (groups, m, n)


def test_it_is_one_launch_with_its_epilogue_and_so_is_a_sum_of_two():
    a, b, sizes = blank(4096, 512), blank(8, 1024, 512), blank(8, dtype="i4")

    def gated(a, b, sizes):
        z = tm.grouped_matmul(a, b.mT, sizes)
        return tm.silu(z[:, :512]) * z[:, 512:]

    def both(a, b, sizes):
        return tm.grouped_matmul(a, b[:, :512], sizes) + tm.grouped_matmul(a, b[:, 512:], sizes)

    assert families(gated, a, b, sizes) == families(both, a, b, sizes) == ["wgmma"]
    assert " plus " in str(plan_of(both, (a, b, sizes)))


@pytest.mark.parametrize(
    ("shapes", "sizes", "error", "message"),
    [
        (((4, 3), (2, 5, 3)), [2, 2], tm.ShapeError, r"write a @ b\.mT"),
        (((4, 3), (2, 3, 5)), [2, 1, 1], tm.ShapeError, "b has 2 matrices, but sizes has 3 sizes"),
        (((2, 4, 3), (2, 3, 5)), [2, 2], tm.ShapeError, r"needs a \(M, K\)"),
        (((4, 3), (2, 3, 5)), [2.0, 2.0], tm.DTypeError, "must be integers"),
    ],
)
def test_errors(shapes, sizes, error, message):
    with pytest.raises(error, match=message):
        tm.grouped_matmul(*map(np.ones, shapes), np.array(sizes))
