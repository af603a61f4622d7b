"""What a product of many waves does to spare memory and power: several launches, K backwards, and cleared edges."""

import numpy as np
import pytest
from harness import assert_exact, blank, integers, normal, plan_of, wide

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.sm90 import traffic
from tilemm.plan.sm90.schedules import Multicast, Schedule

SMALL = Schedule(Tiling(64, 32, 1))


@pytest.fixture
def long_at_any_size(monkeypatch):
    for name, value in {"STAYS_IN_L2": 0, "_WORK_IN_STEP": 1, "_MOST_STRETCHES": 2}.items():
        monkeypatch.setattr(traffic, name, value)


def height(backend, schedule, waves):
    """Of one column of clusters' tiles, whose last has only a few rows."""
    tiles = int(waves * schedule.resident_clusters(backend.target))
    return (tiles - 1) * schedule.tiling.m * schedule.multicast.b_sharers + 8


@pytest.mark.on("wgmma")
@pytest.mark.usefixtures("long_at_any_size")
@pytest.mark.parametrize(
    ("schedule", "k", "launches"),
    [
        (SMALL, 200, 2),
        (Schedule(Tiling(64, 128, 2, ping_pong=True), multicast=Multicast.B), 136, 2),
        (SMALL._replace(shares_last_wave=True), 3272, 3),
    ],
    ids=["plain", "ping-pong", "shared last wave"],
)
def test_each_tile_is_in_one_launch_and_takes_each_k_block_once(backend, schedule, k, launches):
    def add_in_place(a, b, c):
        return a @ b + c

    m, n = height(backend, schedule, 4.5), schedule.tiling.n - 8
    a, b, c = integers(m, k), integers(k, n, order="F"), integers(m, n, seed=1)
    backend.force(schedule)
    assert len(plan_of(add_in_place, (a, b, c), backend.target, kernel="wgmma").launches) == launches
    exact = wide(a) @ wide(b) + wide(c)
    backend.fuse(add_in_place)(a, b, c, out=c)
    assert_exact(c, exact)


@pytest.mark.on("wgmma")
@pytest.mark.usefixtures("long_at_any_size")
def test_a_reduction_and_a_triangle_in_several_launches(backend):
    backend.force(SMALL)
    a, b = integers(height(backend, SMALL, 2.5), 72), integers(72, 24, order="F")
    assert_exact(backend.run(lambda a, b: (a @ b).max(axis=0), a, b), (wide(a) @ wide(b)).max(axis=0))
    backend.force(Schedule(Tiling(64, 64, 1), triangular=True))
    x = integers(2500 if backend.place == "gpu" else 400, 72)
    assert "the same product" in str(plan_of(lambda x: x @ x.T, (x,), backend.target, kernel="wgmma"))
    assert_exact(backend.run(lambda x: x @ x.T, x), wide(x) @ wide(x).T)


@pytest.mark.on("wgmma")
@pytest.mark.usefixtures("long_at_any_size")
def test_equal_rows_keep_equal_bits_where_that_is_asked_for_or_compared(backend):
    backend.force(SMALL)
    a, b = np.repeat(normal(1, 520), height(backend, SMALL, 4), axis=0), normal(520, 24)

    def are_equal(function, **options):
        rows = backend.fuse(function, out_dtype=tm.float32, **options)(a, b)
        return (rows == rows[0]).all()

    assert not are_equal(lambda a, b: a @ b)
    assert are_equal(lambda a, b: a @ b, batch_invariant=True)
    assert are_equal(lambda a, b: (a @ b).max(axis=1))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("multicast", [Multicast.NONE, Multicast.B])
def test_tiles_that_clear_their_stages_at_both_edges(backend, multicast, order):
    schedule = Schedule(Tiling(128, 128, 2), multicast=multicast, stages=2)
    backend.force(schedule)
    a, b = integers(height(backend, schedule, 1), 200, order=order), integers(200, 136, order=order)
    assert_exact(backend.run(lambda a, b: a @ b, a, b), wide(a) @ wide(b))


def test_only_milliseconds_of_work_are_cut_and_each_launch_waits_for_the_one_before():
    def launches(size):
        return plan_of(lambda a, b: a @ b.T, (blank(size, size), blank(size, size))).launches

    assert len(launches(4096)) == 1
    long = launches(16384)
    assert 8 < len(long) < 32 and not any(launch.overlaps_previous for launch in long[:-1])
