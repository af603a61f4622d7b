"""Fits a tile to M: the product is computed as its transpose, so that M is wgmma's N, which can be any multiple of 8.

A model's weights stay while its M changes, so the width is chosen at launch: see kernels/sm90/trimmed_loop.cuh.
"""

from __future__ import annotations

from tilemm.kernels.common.methods import Summing
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.tiling import Store, Tiling
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.schedules import Multicast, Traits, resident_clusters
from tilemm.plan.target import Target

TRIMMED_TILINGS = (
    *(Tiling(64, n, 1) for n in (64, 128, 192, 256)),
    *(Tiling(128, n, 2) for n in (64, 128, 192, 256)),
    *(Tiling(192, n, 3) for n in (128, 192)),
    *(Tiling(256, n, 2) for n in (128, 192)),
    *(Tiling(128, n, 2, ping_pong=True) for n in (128, 192)),
)
_FEWEST_ROWS = 33  # the narrow tiles serve fewer
_A_TILE = 8  # what starting one costs, in columns


def can_trim(problem: Problem, traits: Traits) -> bool:
    """For the problem as the user gave it."""
    method, formula = problem.method, problem.formula
    if problem.m < _FEWEST_ROWS or method.summing is not Summing.WHOLE or method.size != 2 or problem.span:
        return False
    is_one_product = len(problem.products) * problem.spread == 1 and not (problem.groups or problem.is_coded)
    is_only_stored = not (problem.mergings or formula.row_reductions or problem.only_if)
    reads_no_matrix = not any(tensor.row_stride and tensor.column_stride for tensor in problem.inputs)
    has_short_results = all(result.dtype.size == 2 for result in problem.results) and set(traits.stores) == {Store.TMA}
    return is_one_product and is_only_stored and reads_no_matrix and has_short_results


def best_width(transposed: Problem, tiling: Tiling, multicast: Multicast, target: Target) -> int:
    """The one whose waves end soonest."""
    down = transposed.batches * ceil_div(transposed.m, tiling.m * multicast.b_sharers)
    columns, resident = ceil_div(transposed.n, multicast.a_sharers), resident_clusters(multicast.size, target)

    def columns_in_all_waves(width: int) -> int:
        return ceil_div(down * ceil_div(columns, width), resident) * (width + _A_TILE)

    return min(tiling.widths, key=columns_in_all_waves)
