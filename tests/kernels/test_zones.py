"""A single wave that waits for an idle device, and gives each GPC a zone of its tiles."""

import numpy as np
import pytest
from harness import assert_exact, blank, integers, normal, plan_of, wide

from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90 import candidates, menus, ranking
from tilemm.plan.sm90.schedules import Schedule

SMALL = Schedule(Tiling(64, 32, 1), in_zones=True)


def layer(a, b, bias):
    return a @ b + bias


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    ("schedule", "batch", "m", "n"),
    [
        (SMALL, (), 392, 152),
        (SMALL, (2,), 200, 72),
        (SMALL._replace(split_k=SplitK(3)), (), 328, 88),
        (Schedule(Tiling(64, 128, 1), swap=True, width=88, in_zones=True), (), 200, 328),
    ],
    ids=["a short last band", "batches", "split", "trimmed"],
)
def test_each_tile_is_computed(backend, schedule, batch, m, n):
    args = integers(*batch, m, 200), integers(*batch, 200, n, order="F"), integers(n)
    backend.force(schedule)
    assert not plan_of(layer, args, backend.target, kernel="wgmma").launches[0].starts_early
    assert_exact(backend.run(layer, *args), layer(*map(wide, args)))


@pytest.mark.on("wgmma")
def test_the_bits_are_those_of_an_early_start(backend):
    args, found = (normal(392, 200), normal(200, 152), normal(152)), []
    for schedule in (SMALL, SMALL._replace(in_zones=False)):
        backend.force(schedule)
        found.append(backend.run(layer, *args))
    np.testing.assert_array_equal(*found)


@pytest.mark.on("wgmma")
def test_a_tuned_choice_waits_even_where_it_could_run_beside_another(backend):
    def both(x, q, k):
        return x @ q.T, x @ k.T

    args = integers(136, 64), integers(72, 64), integers(40, 64)
    backend.force(SMALL)
    launches = plan_of(both, args, backend.target, kernel="wgmma").launches
    assert [(launch.starts_early, launch.overlaps_previous) for launch in launches] == [(False, False)] * 2
    for got, exact in zip(backend.run(both, *args), both(*map(wide, args)), strict=True):
        assert_exact(got, exact)


X, W = blank(728, 3712), blank(4096, 3712)


def test_the_planner_chooses_it_for_a_wave_that_l2_limits_and_says_so():
    assert "in zones" in str(plan_of(lambda x, w: x @ w.T, (X, W)))


@pytest.mark.parametrize("rows", [16, 16384])
def test_one_row_of_tiles_and_many_waves_start_early(rows):
    assert all(launch.starts_early for launch in plan_of(lambda x, w: x @ w.T, (blank(rows, 3712), W)).launches)


def test_products_that_can_run_together_are_not_kept_apart():
    launches = plan_of(lambda x, y, w: (x @ w.T, y[1:] @ w.T), (X, X.copy(), W)).launches
    assert [(launch.starts_early, launch.overlaps_previous) for launch in launches] == [(True, False), (True, True)]


def test_it_takes_no_kernel_from_other_heights(monkeypatch):
    def planned():
        ranking._ranking.cache_clear()
        menus._menu.cache_clear()
        return str(plan_of(lambda x, w: x @ w.T, (blank(3975, 7040), blank(1344, 7040))))

    with monkeypatch.context() as patched:
        patched.setattr(candidates, "suits_zones", lambda *_: False)
        without = planned()
    assert planned() == without
