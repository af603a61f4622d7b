"""Lets a tile span several narrow heads, so that a product whose columns are split into heads keeps its wide tiles.

Heads are inner batches that share A. Side by side, a problem has one inner batch and the columns of all of them. Its
tensors keep their strides, and the kernel finds each column's head.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilemm.kernels.sm90.tiling import PANEL_COLUMNS, Tiling, slab_length
from tilemm.plan.operands import majors
from tilemm.plan.problem import Problem

_NARROWEST, _WIDEST = 32, 128  # columns of a head. The second counts those of both products.
_SHORTEST_LINE = 64  # bytes, of a swizzled slab


def side_by_side(problem: Problem) -> Problem | None:
    """None if its heads are wide enough as they are, or something needs each in a tile of its own."""
    reduces = problem.mergings or problem.formula.row_reductions
    if problem.heads == 1 or reduces or problem.n % _NARROWEST or problem.n * problem.separate_products > _WIDEST:
        return None
    piece, tensors = math.gcd(problem.n, PANEL_COLUMNS), (*problem.inputs, *problem.results)
    rows_differ = any(tensor.strides[1] and not tensor.column_stride for tensor in problem.inputs)
    too_short = any(tensor.row_stride and piece * tensor.dtype.size < _SHORTEST_LINE for tensor in tensors)
    if rows_differ or too_short or not all(b.strides[1] for _, b, _ in problem.products):
        return None
    return replace(problem, batch=(problem.batch[0], 1), n=problem.heads * problem.n, head_columns=problem.n)


def head_by_head(problem: Problem) -> Problem:
    """As its tensors lie in memory."""
    if not (columns := problem.head_columns):
        return problem
    return replace(problem, batch=(problem.batch[0], problem.n // columns), n=columns, head_columns=0)


def suits(tiling: Tiling, problem: Problem) -> bool:
    """For a problem that is side by side: whether each of the tile's slabs lies in one head."""
    if tiling.n % (problem.separate_products * math.gcd(problem.head_columns, PANEL_COLUMNS)):
        return False
    slab = slab_length(tiling.n, problem.method.b)
    return majors(head_by_head(problem))[1] or problem.head_columns * problem.spread % slab == 0
