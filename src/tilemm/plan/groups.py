"""Plans what all kernel families need for a grouped product: its order of tiles, and its gathered rows."""

from __future__ import annotations

import math
from dataclasses import replace

from tilemm.fusion.chain import Ragged
from tilemm.fusion.formula import Formula, Output, Step
from tilemm.ir.dtypes import BOOL, INT32, INT64, UINT32
from tilemm.kernels.common import params
from tilemm.kernels.common.methods import LINE_BYTES, Form, Method
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div
from tilemm.kernels.structs import Struct
from tilemm.plan.copies import Lines, pitch_for
from tilemm.plan.epilogues import add_pointwise
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import address_of, tile_order
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.tensors import Tensor
from tilemm.plan.triangles import folded_sizes, triangular_order


def order_of_tiles(problem: Problem, tile: tuple[int, int], band: int = 8) -> tuple[Struct, int]:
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


def tiles_each_way(problem: Problem, tile: tuple[int, int]) -> tuple[int, int]:
    """Of one batch, where there are no groups."""
    m, n = folded_sizes(problem.m, tile) if problem.mirrors else (problem.m, problem.n)
    return ceil_div(m, tile[0]), ceil_div(n, tile[1])


def evenly_grouped(problem: Problem) -> Problem:
    """For estimates: the dense batch that does the same work if the rows fall into their groups at random."""
    if not problem.groups:
        return problem
    if problem.ragged is Ragged.COLUMNS:
        return evenly_grouped(problem.transposed()).transposed()
    length, count = problem.m if problem.ragged is Ragged.ROWS else problem.k, problem.group_count
    busy = max(1, round(count * -math.expm1(-length / count)))

    def own(operand: Tensor) -> Tensor:
        return operand._replace(strides=(operand.strides[0], operand.strides[1] or VECTOR_BYTES, *operand.strides[2:]))

    products = [Operands(own(a), own(b), k) for a, b, k in problem.products]
    if problem.ragged is Ragged.DEPTH:
        return replace(problem, products=(products[0]._replace(k=ceil_div(length, count)),), groups=None)
    sizes = {"batch": (problem.batch[0], busy), "m": ceil_div(length, busy)}
    return replace(problem, **sizes, products=tuple(products), groups=None)  # type: ignore[arg-type]


def lines_of(problem: Problem, operand: Tensor) -> Lines:
    """A gathered operand, with the indexed axis as its rows."""
    if problem.ragged is not Ragged.DEPTH:
        return Lines.of(operand, problem.batch, (problem.m, problem.n)[problem.gather.side], problem.k)
    return Lines.of(operand.transposed(), problem.batch, problem.k, (problem.m, problem.n)[problem.gather.side])


def loader_can_gather(problem: Problem, family: str, method: Method | None) -> bool:
    """See kernels/sm90/gathering_loader.cuh. It copies whole vectors as they are, from one table."""
    gather = problem.gather
    tables = {((product.a, product.b)[gather.side], product.k) for product in problem.products}
    if family != "wgmma" or not method or method.form is not Form.SAME or problem.joined or len(tables) > 1:
        return False
    table, batch, _, length = lines_of(problem, (problem.a, problem.b)[gather.side])
    is_whole = length * table.dtype.size % VECTOR_BYTES == 0 and table.has_aligned_rows(length)
    return is_whole and batch == (1, 1) and 0 <= table.row_stride < 2**32 and length * table.dtype.size >= LINE_BYTES


def with_rows_copied(builder: PlanBuilder, problem: Problem) -> Problem:
    """For the kernels that cannot gather."""
    gather = problem.gather
    assert problem.groups
    copies: dict[tuple[Tensor, int], Tensor] = {}

    def copied(product: Operands) -> Operands:
        table = product.b if gather.side else product.a
        if (key := (table, product.k)) not in copies:
            lines = lines_of(replace(problem, products=(product,)), table)
            copy = _add_gather(builder, lines, gather.indices, gather.lines)
            copies[key] = copy if problem.ragged is Ragged.ROWS else copy.transposed()
        return product._replace(b=copies[key]) if gather.side else product._replace(a=copies[key])

    return replace(problem, products=tuple(map(copied, problem.products)), groups=problem.groups._replace(gather=None))


def _add_gather(builder: PlanBuilder, lines: Lines, indices: Tensor, table_lines: int) -> Tensor:
    source, batch, count, length = lines
    assert indices.indexed
    copy, value = lines.reserve(builder, source.dtype, pitch_for(length, source.dtype)), source.dtype.compute
    inputs = (
        indices._replace(strides=(0, 0, indices.indexed[1], 0), indexed=None),
        source._replace(
            strides=(*source.strides[:2], 0, source.column_stride), indexed=(table_lines, source.row_stride)
        ),
    )
    steps = (
        Step("input", (), INT32),
        Step("convert", (0,), UINT32),
        Step("convert", (1,), INT64),  # so a negative index is beyond the end too
        Step("gather", (2,), value, 1),
        Step("literal", (), UINT32, str(table_lines)),
        Step("less", (1, 4), BOOL),
        Step("literal", (), value, "0"),
        Step("where", (5, 3, 6), value),
    )
    gathering = Problem(batch, count, length, inputs, (copy,), Formula(steps, (Output(7, source.dtype),)), ())
    add_pointwise(builder, gathering, f"gathers the {count}x{length} rows of an operand, since its kernel cannot")
    return copy
