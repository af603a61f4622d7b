"""Counts and orders a problem's tiles, whether it is dense, grouped or a triangle."""

from __future__ import annotations

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import INT64
from tilemm.kernels.common import params
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.structs import Struct
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.parameters import BAND, address_of, tile_order
from tilemm.plan.problem import Problem
from tilemm.plan.triangles import folded_sizes, triangular_order

SMALL_TILE = 64, 64  # by which to judge whether a problem fills the device


def order_of_tiles(problem: Problem, tile: tuple[int, int], band: int = BAND) -> tuple[Struct, int]:
    """The kernel's parameter, and the most tiles that there can be."""
    if problem.mirrors:
        triangle = triangular_order(problem, tile, band)
        return triangle, triangle.tiles.count
    if problem.ragged is Ragged.COLUMNS:
        return order_of_tiles(problem.transposed(), tile[::-1], band)
    if problem.ragged is not Ragged.ROWS:
        order = tile_order(problem.batch, problem.m, problem.n, tile, band, problem.heads)
    else:
        # Each group may end in a part of a tile, and so may the rows after the last.
        down, outer = problem.m // tile[0] + min(problem.m, problem.group_count + 1), problem.batch[0]
        order = tile_order((1, outer), down * tile[0], problem.n, tile, band, heads=outer)
    if not problem.groups:
        return order, order.count
    sizes, length = problem.groups.sizes, problem.m if problem.ragged is Ragged.ROWS else problem.k
    assert sizes.indexed
    count, stride = sizes.indexed
    groups = params.Groups(address_of(sizes), stride * sizes.dtype.size, sizes.dtype is INT64, count, length)
    return params.GroupedOrder(order, groups, params.Divisor.of(tile[0])), order.count


def tile_count(problem: Problem, tile: tuple[int, ...]) -> int:
    problem = evenly_grouped(problem)
    return problem.batches * ceil_div(problem.m, tile[0]) * ceil_div(problem.b_rows, tile[1])


def dense_tile_count(problem: Problem, tile: tuple[int, int]) -> int:
    """Of all batches' results, where there are no groups."""
    down, across = tiles_each_way(problem, tile)
    return problem.batches * down * across


def tiles_each_way(problem: Problem, tile: tuple[int, int]) -> tuple[int, int]:
    """Of one batch, where there are no groups."""
    m, n = folded_sizes(problem.m, tile) if problem.mirrors else (problem.m, problem.n)
    return ceil_div(m, tile[0]), ceil_div(n, tile[1])
