"""What all kernel families need for a grouped product: a dense stand-in for estimates, and its gathered rows."""

from __future__ import annotations

import math
from dataclasses import replace

from tilemm.fusion.chain import Ragged
from tilemm.fusion.formula import Formula, Output, Step
from tilemm.ir.dtypes import BOOL, INT32, INT64, UINT32
from tilemm.kernels.common.methods import LINE_BYTES, Form, Method
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div
from tilemm.plan.copies import Lines, pitch_for
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.pointwise import add_pointwise
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.tensors import Tensor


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
