"""Tiles whose width is chosen at launch, and clusters of more than two blocks."""

import numpy as np
import pytest
from harness import assert_exact, blank, integers, plan_of, wide

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.sm90.schedules import Multicast, Schedule
from tilemm.plan.sm90.trimming import TRIMMED_TILINGS

SMALL = Tiling(64, 128, 1)


def layer(a, b, rows, columns):
    return a @ b * rows[:, None] + columns


def check(backend, schedule, orders="CF", batch=(), dtype=tm.float16):
    """Several tiles each way, of which the last are partial."""
    backend.force(schedule)
    down, across = (17, 19) if backend.place == "gpu" else (2, 3)
    m, n, k = schedule.width * across - 5, schedule.tiling.m * down - 24, 200
    m += -m % 8 if orders[0] == "F" else 0
    a, b = integers(*batch, m, k, dtype=dtype, order=orders[0]), integers(*batch, k, n, dtype=dtype, order=orders[1])
    args = a, b, integers(m, dtype=dtype), integers(n, dtype=dtype, seed=1)
    assert_exact(backend.run(layer, *args), layer(*map(wide, args)))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("tiling", TRIMMED_TILINGS, ids=str)
def test_every_width_of_every_tiling(backend, tiling):
    if backend.place != "gpu" and tiling.n != SMALL.n:
        pytest.skip("one width of each height is enough for the emulator, which compiles slowly")
    for width in tiling.widths if backend.place == "gpu" or tiling == SMALL else tiling.widths[3::4]:
        check(backend, Schedule(tiling, True, Multicast.A, width=width))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_every_cluster_and_layout(backend, orders):
    for multicast, width in zip(Multicast, SMALL.widths, strict=True):
        check(backend, Schedule(SMALL, True, multicast, width=width), orders, batch=(2,), dtype=tm.bfloat16)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(Tiling(192, 128, 3), True, width=80),
        Schedule(Tiling(256, 192, 2), True, width=168),
        Schedule(Tiling(128, 192, 2)),
    ],
    ids=["trimmed", "largest trimmed", "whole"],
)
def test_the_stages_of_a_single_wave_lie_over_the_panels(backend, schedule):
    backend.force(schedule)
    args = integers(75, 1000), integers(1000, 184, order="F"), integers(75), integers(184, seed=1)
    (launch,) = plan_of(layer, args, choose=lambda *_: (schedule, "")).launches
    stage_bytes = (schedule.tiling.m + (schedule.width or schedule.tiling.n)) * 128
    assert launch.shared_bytes % stage_bytes == 1024  # the barriers, and nothing for the panels
    assert_exact(backend.run(layer, *args), layer(*map(wide, args)))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    ("tiling", "width"), [(Tiling(192, 128, 3), 104), (Tiling(128, 192, 2, ping_pong=True), 184)], ids=str
)
def test_a_tile_with_few_stages_gives_up_half_of_its_panels_for_another(backend, tiling, width):
    schedule = Schedule(tiling, True, width=width)
    down, across = (17, 19) if backend.place == "gpu" else (2, 3)
    m, n = width * across - 5, tiling.m * down - 24
    args = blank(17 * width, 400), blank(19 * tiling.m, 400).T
    (launch,) = plan_of(tm.matmul, args, choose=lambda *_: (schedule, "")).launches
    assert launch.shared_bytes == 1024 + tiling.warps * 2048 + 5 * (tiling.m + width) * 128
    backend.force(schedule)
    a, b = integers(m, 400), integers(400, n, order="F")
    z, clipped = backend.run(lambda a, b: (z := a @ b, tm.relu(z).astype(tm.bfloat16)), a, b)
    assert_exact(z, wide(a) @ wide(b))
    assert_exact(clipped, np.maximum(wide(a) @ wide(b), 0))


@pytest.mark.on("wgmma")
def test_two_results_take_the_panels_in_turn(backend):
    backend.force(Schedule(Tiling(128, 192, 2), True, width=136))
    a, b = integers(400, 72), integers(72, 264)
    z, clipped = backend.run(lambda a, b: (z := a @ b, tm.relu(z).astype(tm.bfloat16)), a, b)
    assert_exact(z, wide(a) @ wide(b))
    assert_exact(clipped, np.maximum(wide(a) @ wide(b), 0))


@pytest.mark.parametrize(
    ("function", "is_offered"),
    [
        (lambda a, b, c: tm.gelu(a @ b + c[0]), True),
        (lambda a, b, c: a @ b + c, False),
        (lambda a, b, c: (a @ b).astype(tm.float32), False),
        (lambda a, b, c: (z := a @ b, z.sum(0)), False),
        (lambda a, b, c: a @ b[:, :1001], False),
    ],
    ids=["bias", "residual", "float32", "reduction", "odd pitch"],
)
def test_it_is_offered_for_what_its_epilogue_can_do(function, is_offered):
    widths = []

    def choose(problem, ranked):
        widths.extend(schedule.width for schedule in ranked)
        return ranked[0], ""

    plan_of(function, (blank(275, 512), blank(512, 1024), blank(275, 1024)), choose=choose)
    assert any(widths) == is_offered
