"""Describes a launch's arrays to TMA, and chooses the boxes in which it copies them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.kernels.epilogue.description import Epilogue
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div, round_up
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.tiling import GROUP_ROWS, PANEL_COLUMNS, PANEL_ROWS, Products, Store, slab_length
from tilemm.plan.codings import code_bytes
from tilemm.plan.parameters import TensorMap
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.sm90.heads import head_by_head
from tilemm.plan.sm90.schedules import Schedule, fetched
from tilemm.plan.tensors import Tensor

Maps = Sequence[TensorMap | None]

_BOX_CLOCKS, _ROW_CLOCKS, _OUTSIDE_ROW_CLOCKS = 60, 2, 6.5  # of the copy engine, roughly


def operand_maps(problem: Problem, config: WgmmaConfig, box_rows: tuple[int, int]) -> tuple[Maps, Maps]:
    problem = head_by_head(problem)

    def operand_map(side: int, product: Operands) -> TensorMap | None:
        rows, k_major = (problem.b_rows, config.b_k_major) if side else (problem.m, config.a_k_major)
        if side == problem.gathered_side:
            return None
        operand, depth = (product.a, product.b)[side], product.k * config.method.planes
        if coding := config.method.codings[side]:
            box = min(LINE_BYTES, coding.code_bytes(config.block_k)), box_rows[side]
            return TensorMap.of(operand, problem.operand_batch, rows, code_bytes(operand, depth), box)
        whole = _operand_map(operand, problem.operand_batch, rows, depth, box_rows[side], k_major)
        return _in_windows(whole) if problem.ragged is Ragged.DEPTH else whole

    return (
        [operand_map(0, product) for product in problem.products[: config.a_arrays]],
        [operand_map(1, product) for product in problem.products],
    )


def epilogue_maps(problem: Problem, schedule: Schedule, config: WgmmaConfig, epilogue: Epilogue) -> Maps:
    """Of the results and fetched inputs."""
    problem = head_by_head(problem)
    if schedule.width:
        upright, heights = problem.transposed(), (PANEL_COLUMNS, (schedule.width - 1) % PANEL_COLUMNS + 1)
        return [_panel_map(upright, result, GROUP_ROWS, rows) for result in upright.results for rows in heights]
    stored = [out if way is Store.TMA else None for out, way in zip(problem.results, config.stores, strict=True)]
    panelled = stored + fetched(problem, epilogue)
    return [tensor and _panel_map(problem, tensor, config.heads.piece, PANEL_ROWS) for tensor in panelled] or [None]


def b_array_rows(config: WgmmaConfig) -> int:
    """The rows that a stage holds of each array of B."""
    return config.loop_n if config.products is Products.INTERLEAVED else config.tile_n


def boxes(problem: Problem, schedule: Schedule, config: WgmmaConfig) -> tuple[int, int]:
    """The rows of a TMA box of A, and of B."""
    return _a_box(problem, config), _b_box(problem, schedule.width or b_array_rows(config), config)


def _a_box(problem: Problem, config: WgmmaConfig) -> int:
    if not config.a_k_major:
        return slab_length(config.tiling.m, config.method.a)
    return _box_rows(problem.m, config.tiling.m)


def _b_box(problem: Problem, tile_rows: int, config: WgmmaConfig) -> int:
    if not config.b_k_major:
        return slab_length(config.loop_n, config.method.b)
    if problem.head_columns:
        return math.gcd(problem.head_columns * problem.spread, tile_rows)
    return _box_rows(problem.b_rows, tile_rows)


def _box_rows(rows: int, tile_rows: int) -> int:
    """Large boxes are quicker to issue, and small ones overhang the matrix less."""
    return rows if rows <= tile_rows else _quickest_box(rows % tile_rows, tile_rows)


@lru_cache(maxsize=4096)
def _quickest_box(last_rows: int, tile_rows: int) -> int:
    """For whole tiles, and for a last one of which only so many rows exist."""

    def clocks(box: int, rows: int) -> float:
        count = ceil_div(rows, box)
        return count * _BOX_CLOCKS + rows * _ROW_CLOCKS + (count * box - rows) * _OUTSIDE_ROW_CLOCKS

    dividing = (box for box in range(tile_rows, 0, -8) if tile_rows % box == 0)
    return min(dividing, key=lambda box: max(clocks(box, tile_rows), clocks(box, last_rows)))


def _operand_map(operand: Tensor, batch: tuple[int, int], rows: int, depth: int, box: int, k_major: bool) -> TensorMap:
    line = LINE_BYTES // operand.dtype.size
    if k_major:
        return TensorMap.of(operand, batch, rows, depth, (line, box), rounds_to_tf32=operand.dtype is FLOAT32)
    return TensorMap.of(operand.transposed(), batch, depth, rows, (box, line))


def _in_windows(whole: TensorMap) -> TensorMap:
    """See kernels/sm90/ragged_depth.cuh."""
    (rows, depth, _, outer), (pitch, _, outer_stride) = whole.sizes, whole.strides
    return replace(whole, sizes=(rows, whole.box[1], depth, outer), strides=(pitch, pitch, outer_stride))


def _panel_map(problem: Problem, tensor: Tensor, piece: int, rows: int) -> TensorMap:
    columns = round_up(problem.n, VECTOR_BYTES // tensor.dtype.size)  # more only for a result that is padded
    return TensorMap.of(tensor, problem.batch, problem.m, columns, (slab_length(piece, tensor.dtype), rows))
