"""Plans quantised operands: which a kernel reads as codes, their parameters, and the expansion of the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tilemm.fusion.chain import Ragged
from tilemm.fusion.codings import Coding, part_blocks
from tilemm.ir.dtypes import ARRAY_TYPES, E4M3, FLOAT32
from tilemm.kernels.auxiliary.config import ExpandConfig
from tilemm.kernels.auxiliary.params import ExpandParams
from tilemm.kernels.common.codings import WORD_BYTES, CodingForm, PartForm
from tilemm.kernels.common.methods import Form, Method, Summing
from tilemm.kernels.common.params import Matrix, Position, Sizes, Strides
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div
from tilemm.kernels.quantized.params import CodingParams, PartParams
from tilemm.options import Config
from tilemm.plan.copies import Lines, add_realign, add_repack, pitch_for
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import address_of, matrix, tile_order
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.tensors import Tensor

_PART_NAMES = ("scales", "zeros", "row_scales")
_WORTH_A_COPY = 2e10  # multiplications, which take some 30 microseconds


def coding_of(operand: Tensor) -> Coding[Tensor]:
    assert operand.coding
    return operand.coding


def code_bytes(operand: Tensor, depth: int) -> int:
    """Of a row."""
    return ceil_div(depth, coding_of(operand).op.entry.code.per_byte)


def with_codings(
    builder: PlanBuilder, problem: Problem, family: str, method: Method | None, pinned: Config
) -> tuple[Problem, Method | None]:
    """The method then has the codings of the operands that stay quantised. A single one of those is B."""
    sides = [side for side in (0, 1) if problem.operands(side)[0].coding]
    is_possible = method is not None and not pinned.tile and method.a is problem.a.value_type
    kept = [side for side in sides if is_possible and all(map(_loader_can_read, problem.operands(side)))]
    if len(kept) == 2 and family != "wgmma":
        kept = [1] if problem.ragged is Ragged.ROWS or problem.m <= problem.n else [0]
    if kept == [0] and problem.ragged is Ragged.ROWS:
        kept = []
    for side in sides:
        if side not in kept:
            problem = expanded(builder, problem, side)
    if not kept or not method:
        return problem, method
    if len(kept) == 2:
        method, problem = Method(E4M3, E4M3, FLOAT32, Summing.PROMOTED), _with_scales_down_rows(builder, problem)
    elif kept == [0]:
        problem = problem.transposed()
    a, b = (form_of(problem.operands(side)) if problem.operands(side)[0].coding else None for side in (0, 1))
    return problem, replace(method, codings=(a, b))


def _with_scales_down_rows(builder: PlanBuilder, problem: Problem) -> Problem:
    """A k-block's scales are then neighbours. Scattered ones take shared memory's time, which float8 cannot spare."""

    @cache
    def transposed(operand: Tensor, rows: int, depth: int) -> Tensor:
        coding = coding_of(operand)
        (scales,), (height, length) = coding.parts, coding.op.block
        if height != 1 or problem.batches * problem.m * problem.n * depth < _WORTH_A_COPY:
            return operand
        lines = Lines.of(scales.transposed(), problem.operand_batch, ceil_div(depth, length or depth), rows)
        copy, _ = add_repack(builder, lines, Form.SAME, FLOAT32)
        return operand._replace(coding=coding._replace(parts=(copy.transposed(),)))

    products = (Operands(transposed(a, problem.m, k), transposed(b, problem.n, k), k) for a, b, k in problem.products)
    return replace(problem, products=tuple(products))


def _loader_can_read(operand: Tensor) -> bool:
    """It copies whole aligned words of each row of a part."""
    return all(
        part.column_stride in (0, 1) and part.misalignment % WORD_BYTES == 0 for part in coding_of(operand).parts
    )


def form_of(operands: Sequence[Tensor]) -> CodingForm:
    """For the same operand of each of a kernel's products."""
    codings = list(map(coding_of, operands))
    op, original = codings[0].op, ARRAY_TYPES[codings[0].op.original]
    forms = {}
    for number, (name, (rows, depth)) in enumerate(part_blocks(op).items()):
        parts = [coding.parts[number] for coding in codings]
        code = {"scales": op.entry.scale_code, "zeros": op.entry.code}.get(name) or parts[0].dtype
        steps = (n for x in parts for n in (x.offset, *x.strides[:3], x.indexed[1] if x.indexed else 0))
        alignment = math.gcd(VECTOR_BYTES, math.gcd(*steps) * parts[0].dtype.size, *(x.misalignment for x in parts))
        forms[name] = PartForm(code, rows or 0, depth or 0, alignment)
    return CodingForm(op.format, op.entry.code, original if original.size == 2 else codings[0].dtype, **forms)


def rows_sharing_scales(operands: Sequence[Tensor]) -> int:
    """Tiles whose rows divide this have one scale for each k-block. 0 stands for all."""
    height, positions = coding_of(operands[0]).op.block[0], [coding_of(operand).rows for operand in operands]
    skips_rows = any(x.row_stride not in (0, 1) for x in positions)
    if skips_rows or any(coding_of(operand).parts[0].row_stride for operand in operands):
        return 1
    return math.gcd(height, *(n for x in positions for n in (x.offset, *x.strides[:2]))) if height else 0


def coding_params(operand: Tensor, rows: int, depth: int) -> CodingParams:
    coding = coding_of(operand)
    parts = dict.fromkeys(_PART_NAMES, PartParams(matrix(None), 0, 0))
    for (name, (_, block_depth)), part in zip(part_blocks(coding.op).items(), coding.parts, strict=True):
        size, blocks = part.dtype.size, ceil_div(depth, block_depth or depth)
        firsts = Matrix(address_of(part), Strides(*(stride * size for stride in part.strides)))
        parts[name] = PartParams(firsts, part.indexed[1] * size if part.indexed else 0, blocks * size)
    position = Position(coding.rows.offset, Strides(*coding.rows.strides))
    return CodingParams(parts["scales"], parts["zeros"], parts["row_scales"], position, rows)


def with_aligned_codes(
    builder: PlanBuilder, operand: Tensor, batch: tuple[int, int], rows: int, depth: int, by_tma: bool
) -> Tensor:
    """Without TMA its rows must also end on a vector."""
    length = code_bytes(operand, depth)
    if operand.suits_tma(rows, length) and (by_tma or length % VECTOR_BYTES == 0):
        return operand
    return add_realign(builder, Lines.of(operand, batch, rows, length))._replace(coding=operand.coding)


def expanded(builder: PlanBuilder, problem: Problem, side: int) -> Problem:
    """With that operand of each product written out."""

    @cache
    def plain(operand: Tensor, depth: int) -> Tensor:
        return _add_expansion(builder, operand, problem.operand_batch, (problem.m, problem.n)[side], depth)

    products = (Operands(a, plain(b, k), k) if side else Operands(plain(a, k), b, k) for a, b, k in problem.products)
    return replace(problem, products=tuple(products))


def _add_expansion(builder: PlanBuilder, operand: Tensor, batch: tuple[int, int], rows: int, depth: int) -> Tensor:
    coding = coding_of(operand)
    moves = (any(x.strides[axis] for x in (operand, *coding.arrays)) for axis in (0, 1))
    outer, inner = (size if varies else 1 for size, varies in zip(batch, moves, strict=True))
    codes = with_aligned_codes(builder, operand, batch, rows, depth, by_tma=False)
    copy = Lines(operand, (outer, inner), rows, depth).reserve(builder, coding.dtype, pitch_for(depth, coding.dtype))
    config = ExpandConfig(coding.dtype, form_of([operand]))
    order = tile_order((outer, inner), rows, depth, config.tile, band=1)
    params = ExpandParams(matrix(codes), coding_params(operand, rows, depth), matrix(copy), Sizes(rows, depth), order)
    why = f"expands a {rows}x{depth} {coding.op.format} operand to {coding.dtype}"
    builder.add(config, None, order.count, params, why)
    return copy
