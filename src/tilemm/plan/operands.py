"""Brings operands into the form that the tensor-core kernels read, with no copy where their layout allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import FLOAT32, DType
from tilemm.kernels.common.methods import Form, Method
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.kernels.simt.config import Operand
from tilemm.plan.codings import with_aligned_codes
from tilemm.plan.copies import Lines, add_realign, add_repack, plane_length
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.tensors import RUN, Tensor


def majors(problem: Problem) -> tuple[bool, bool]:
    """For A and for B, whether to treat k as the contiguous axis. It is the same in all the products."""
    if problem.is_coded:
        return True, True
    # A group starts anywhere, and a line must start on a vector. So lines never run along the axis that groups divide.
    if problem.ragged is Ragged.DEPTH:
        return False, False
    return (
        problem.ragged is Ragged.ROWS or _is_k_major([(a, k) for a, _, k in problem.products], problem.m),
        problem.ragged is Ragged.COLUMNS or _is_k_major([(b, k) for _, b, k in problem.products], problem.b_rows),
    )


def _is_k_major(operands: Sequence[tuple[Tensor, int]], rows: int) -> bool:
    if all(operand.suits_tma(rows, depth) for operand, depth in operands):
        return True
    if all(operand.transposed().suits_tma(depth, rows) for operand, depth in operands):
        return False
    return max(operands, key=lambda operand: operand[1])[0].runs_along_rows


def prepared(builder: PlanBuilder, problem: Problem, method: Method, by_tma: bool = True) -> Problem:
    """The problem on operands that the method can read. Without TMA their lines must also end on a vector."""
    if method.size == problem.a.dtype.size == 2 and not problem.is_coded:
        problem = _with_interleaved_columns(problem)
    form = Form.SAME if by_tma and method.form is Form.TF32 else method.form  # TMA rounds as it loads
    rewritten = method.needs_k_major or method.size != problem.a.dtype.size or problem.is_coded
    amax: dict[Tensor, Tensor] = {}  # of each copy that is in halves

    @cache
    def readable(operand: Tensor, rows: int, depth: int, k_major: bool, dtype: DType) -> Tensor:
        if operand.coding:
            return with_aligned_codes(builder, operand, problem.operand_batch, rows, depth, by_tma)
        source, count, length = (operand, rows, depth) if k_major else (operand.transposed(), depth, rows)
        lines = Lines.of(source, problem.operand_batch, count, length)
        if form is Form.SAME and dtype is operand.dtype:
            if source.suits_tma(count, length) and (by_tma or length * dtype.size % VECTOR_BYTES == 0):
                return operand
            if source.runs_along_rows or not rewritten:
                copy = add_realign(builder, lines)
                return copy if k_major else copy.transposed()
        copy, amax_of_rows = add_repack(builder, lines, form, dtype)
        if amax_of_rows:
            amax[copy] = amax_of_rows
        return copy

    a_k_major, b_k_major = (True, True) if rewritten else majors(problem)
    products = tuple(
        Operands(
            a if problem.gathered_side == 0 else readable(a, problem.m, k, a_k_major, method.a),
            b if problem.gathered_side == 1 else readable(b, problem.b_rows, k, b_k_major, method.b),
            plane_length(k, form),
        )
        for a, b, k in problem.products
    )
    problem = replace(problem, products=products, prepared_for=method)
    if form is not Form.HALVES:
        return problem
    scales = [scale for a, b, _ in products for scale in (amax[a], amax[b].transposed())]
    formula = problem.formula.with_scaled_products(len(problem.inputs))
    return replace(problem, inputs=(*problem.inputs, *scales), formula=formula)


def rounded_to_tf32(builder: PlanBuilder, problem: Problem) -> Problem:
    """For the rungs with no tensor cores, so that the precision means the same in every kernel."""
    return prepared(builder, problem, Method(FLOAT32, FLOAT32, FLOAT32, form=Form.TF32), by_tma=False)


def _with_interleaved_columns(problem: Problem) -> Problem:
    """Two products by the even and by the odd columns of one row-major B become one, of twice the width."""
    if len(problem.products) < 2 or not problem.shares_a:
        return problem
    even, odd = sorted((product.b for product in problem.products), key=lambda b: b.offset)
    if even.row_stride != 2 or odd != even._replace(offset=even.offset + 1):
        return problem
    both = even._replace(strides=(*even.strides[:2], 1, even.column_stride))
    formula = problem.formula if problem.b == even else problem.formula.with_products_exchanged()
    return replace(problem, products=(Operands(problem.a, both, problem.k),), formula=formula, interleaved=True)


def pointer_operands(problem: Problem) -> tuple[Operand, Operand]:
    """For the kernels that have no tensor cores."""

    def is_wide(tensor: Tensor, rows: int, depth: int, k_major: bool) -> bool:
        lines, length = (tensor, depth) if k_major else (tensor.transposed(), rows)
        return length % RUN == 0 and lines.has_aligned_runs(length)

    a_k_major, b_k_major = majors(problem)
    return (
        Operand(problem.a.dtype, a_k_major, all(is_wide(a, problem.m, k, a_k_major) for a, _, k in problem.products)),
        Operand(problem.b.dtype, b_k_major, all(is_wide(b, problem.n, k, b_k_major) for _, b, k in problem.products)),
    )
