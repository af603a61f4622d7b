"""A short last wave that shares its K with the SMs that it would leave idle."""

import numpy as np
import pytest
from harness import assert_exact, blank, integers, normal, plan_of, wide

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.sm90.schedules import Multicast, Schedule
from tilemm.plan.target import TYPICAL

SHARED = "its last wave leaves idle"
SMALL = Schedule(Tiling(64, 32, 1), shares_last_wave=True)


def run(backend, schedule, function, *args, **options):
    backend.force(schedule)
    assert SHARED in str(plan_of(function, args, backend.target, kernel="wgmma", **options))
    return backend.run(function, *args, **options)


def sizes(backend, schedule, waves, share_of_the_last):
    """One column of clusters' tiles, which overhang both ways."""
    resident = schedule.resident_clusters(backend.target)
    tiles = waves * resident + max(1, int(share_of_the_last * resident))
    rows, columns = schedule.tiling.m * schedule.multicast.b_sharers, schedule.tiling.n * schedule.multicast.a_sharers
    return tiles * rows - 24, columns - 8


def layer(a, b, columns, full):
    return a @ b + columns + full


def check(backend, schedule, m, n, k):
    args = integers(m, k), integers(k, n, order="F"), integers(n), integers(m, n, seed=1)
    assert_exact(run(backend, schedule, layer, *args), layer(*map(wide, args)))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(("waves", "share", "k"), [(0, 0, 8200), (0, 0.5, 1480), (1, 0.75, 4040), (2, 0.3, 3272)])
def test_few_and_many_tiles_in_the_last_wave(backend, waves, share, k):
    check(backend, SMALL, *sizes(backend, SMALL, waves, share), k)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    ("tiling", "multicast", "share", "k"),
    [
        (Tiling(128, 256, 2), Multicast.NONE, 0, 1224),
        (Tiling(256, 128, 2), Multicast.A, 0, 1224),
        (Tiling(128, 64, 2), Multicast.B, 0.5, 1224),
        (Tiling(64, 128, 2, ping_pong=True), Multicast.NONE, 0.75, 4040),
    ],
    ids=str,
)
def test_large_tiles_clusters_and_ping_pong(backend, tiling, multicast, share, k):
    schedule = Schedule(tiling, multicast=multicast, shares_last_wave=True)
    check(backend, schedule, *sizes(backend, schedule, 1, share), k)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("dtype", [tm.int8, tm.int32, tm.int64, tm.float8_e4m3fn])
def test_every_main_loop(backend, dtype):
    m, n = sizes(backend, SMALL, 1, 0)
    a, b = integers(m, 2600, dtype=dtype), integers(2600, n, dtype=dtype, order="F")
    if dtype in (tm.int32, tm.int64):
        a, b = a * 70_001, b * -333
    exact = wide(a) @ wide(b)
    got = run(backend, SMALL, lambda a, b: a @ b, a, b)
    assert_exact(got, exact.astype(np.int64) if got.dtype.kind == "i" else exact)


@pytest.mark.on("wgmma")
def test_reductions_and_two_products_see_whole_sums(backend):
    def function(a, b, d):
        z = tm.maximum(a @ b, a @ d).astype(tm.float32)
        return z.max(axis=1), z.sum(axis=0)

    schedule = Schedule(Tiling(64, 64, 1), shares_last_wave=True)
    m, _ = sizes(backend, schedule, 1, 0)
    args = integers(m, 1224), integers(1224, 24, order="F"), integers(1224, 24, order="F", seed=1)
    z = np.maximum(wide(args[0]) @ wide(args[1]), wide(args[0]) @ wide(args[2]))
    for got, exact in zip(run(backend, schedule, function, *args), (z.max(axis=1), z.sum(axis=0)), strict=True):
        assert_exact(got, exact)


@pytest.mark.on("wgmma")
def test_a_triangle(backend):
    x = integers(1000 if backend.place == "gpu" else 250, 1480)
    schedule = Schedule(Tiling(64, 64, 1), triangular=True, shares_last_wave=True)
    assert_exact(run(backend, schedule, lambda x: x @ x.T, x), wide(x) @ wide(x).T)


@pytest.mark.on("wgmma")
def test_calls_in_a_row_give_the_same_bits(backend):
    """Each call's partial sums differ from those that the call before left in the workspace."""
    backend.force(SMALL)
    m, n = sizes(backend, SMALL, 1, 0)
    a, b = normal(m, 3272), normal(3272, n)
    function = backend.fuse(lambda a, b: a @ b, out_dtype=tm.float32)
    first = function(a, b)
    for turn in range(1, 20 if backend.place == "gpu" else 2):
        np.testing.assert_array_equal(function(a * np.float16((-2) ** (turn % 3)), b), first * (-2) ** (turn % 3))


def offers(function, *args, **options):
    found = []

    def choose(problem, ranked):
        found.extend(schedule for schedule in ranked if schedule.shares_last_wave)
        return (found or ranked)[0], ""

    return found, plan_of(function, args, choose=choose, **options)


def test_helpers_and_owners_fit_the_device_together():
    for m, n, k in (768, 3072, 32768), (1536, 1536, 8960), (275, 3392, 2432):
        helpers, owners = offers(lambda a, b: a @ b, blank(m, k), blank(k, n))[1].launches
        assert helpers.kernel == owners.kernel and helpers.blocks + owners.blocks <= TYPICAL[90].sms
        assert (helpers.overlaps_previous, owners.overlaps_previous) == (False, True)


def test_the_next_product_waits_until_the_partial_sums_are_read():
    a, b = blank(1536, 8960), blank(8960, 1536)
    launches = offers(lambda a, b, c, d: (a @ b, c @ d), a, b, blank(1536, 64), blank(64, 1000))[1].launches
    assert [launch.overlaps_previous for launch in launches] == [False, True, False]


def test_it_is_not_offered_where_k_is_short_or_the_order_of_the_sum_is_fixed():
    assert not offers(lambda a, b: a @ b, blank(1536, 512), blank(512, 1536))[0]
    assert not offers(lambda a, b: a @ b, blank(1536, 8960), blank(8960, 1536), batch_invariant=True)[0]
