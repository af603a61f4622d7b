"""Brings operands into the form that the tensor-core kernels read, with no copy where their layout allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tilemm.kernels.kernel import CHUNK_BYTES, Kernel, ceil_div
from tilemm.kernels.passes import RealignConfig
from tilemm.plan.arguments import Packer, TileOrder
from tilemm.plan.launch import Draft, Launch
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.tensors import Tensor

_LINE_BYTES = 128  # of the caches


def majors(problem: Problem) -> tuple[bool, bool]:
    """For A and for B, whether to treat k as the contiguous axis. It is the same in both of two products."""
    return (
        _is_k_major([(a, k) for a, _, k in problem.products], problem.m),
        _is_k_major([(b, k) for _, b, k in problem.products], problem.b_rows),
    )


def _is_k_major(operands: Sequence[tuple[Tensor, int]], rows: int) -> bool:
    if all(operand.suits_tma(rows, depth) for operand, depth in operands):
        return True
    if all(operand.transposed().suits_tma(depth, rows) for operand, depth in operands):
        return False
    first = operands[0][0]
    return first.row_stride == 0 or 0 < abs(first.column_stride) <= abs(first.row_stride)


def with_aligned_operands(draft: Draft, problem: Problem, whole_chunks: bool = False) -> Problem:
    """The problem on operands with dense, aligned lines, which end on a chunk if that is asked. Others are copied."""
    problem = _with_interleaved_columns(problem)

    @cache
    def aligned(operand: Tensor, rows: int, depth: int, k_major: bool) -> Tensor:
        source, lines, length = (operand, rows, depth) if k_major else (operand.transposed(), depth, rows)
        if source.suits_tma(lines, length) and not (whole_chunks and length * operand.dtype.size % CHUNK_BYTES):
            return operand
        copy = _add_copy(draft, source, problem.batch, lines, length)
        return copy if k_major else copy.transposed()

    a_k_major, b_k_major = majors(problem)
    products = (
        Operands(aligned(a, problem.m, k, a_k_major), aligned(b, problem.b_rows, k, b_k_major), k)
        for a, b, k in problem.products
    )
    return replace(problem, products=tuple(products))


def _with_interleaved_columns(problem: Problem) -> Problem:
    """Two products by the even and by the odd columns of one row-major B become one, of twice the width."""
    if len(problem.products) < 2 or not problem.shares_a:
        return problem
    even, odd = sorted((product.b for product in problem.products), key=lambda b: b.offset)
    if even.row_stride != 2 or odd != replace(even, offset=even.offset + 1):
        return problem
    both = replace(even, strides=(*even.strides[:2], 1, even.column_stride))
    formula = problem.formula if problem.b == even else problem.formula.with_products_exchanged()
    return replace(problem, products=(Operands(problem.a, both, problem.k),), formula=formula, interleaved=True)


def _add_copy(draft: Draft, source: Tensor, batch: tuple[int, int], lines: int, length: int) -> Tensor:
    size = source.dtype.size
    unit = (_LINE_BYTES if length * size >= 8 * _LINE_BYTES else CHUNK_BYTES) // size
    pitch = ceil_div(length, unit) * unit
    outer, inner = (count if stride else 1 for count, stride in zip(batch, source.strides[:2], strict=True))
    strides = (inner * lines * pitch * (outer > 1), lines * pitch * (inner > 1), pitch * (lines > 1), 1)
    copy = draft.reserve(source.dtype, outer * inner * lines * pitch, strides)

    config = RealignConfig(source.dtype)
    order = TileOrder.covering((outer, inner), lines, length, config.tile, band=1)
    arguments = Packer().matrix(source).matrix(copy).words(lines, length).tile_order(order).finish()
    why = f"copies a {lines}x{length} operand to a pitch of {pitch}, since its lines are not dense and on 16 bytes"
    draft.launches.append(Launch(Kernel(config, None, draft.target.generation), order.count, arguments, why))
    return copy
