"""Plans two products back to back as one launch of the streaming kernel."""

from __future__ import annotations

import math
from dataclasses import replace

from tilemm.fusion.chain import Weighing
from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.methods import Method
from tilemm.kernels.common.params import Divisor, Sizes
from tilemm.kernels.epilogue.description import PER_ELEMENT, Epilogue, Role
from tilemm.kernels.kernel import ceil_div, round_up
from tilemm.kernels.sm90.params import TmaLoaderParams
from tilemm.kernels.sm90.tiling import slab_length
from tilemm.kernels.stream.config import ROWS, STEP, WIDTH_STEP, Majors, StreamConfig
from tilemm.kernels.stream.params import Band, FeedParams, StreamParams
from tilemm.plan.bands import EVERYWHERE, without_band
from tilemm.plan.epilogues import epilogue_for, epilogue_params
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.operands import majors, prepared
from tilemm.plan.parameters import TensorMap, batch_moves, tile_order
from tilemm.plan.problem import Operands, Problem, SplitK
from tilemm.plan.reductions import add_finishes, reserve_partials
from tilemm.plan.split_k import add_split_k, most_splits
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor

_SHORTEST_SOFTMAX_SPLIT = 1024  # keys. Splitting one costs three more launches, and any other one.
_LEAST_SPLIT_WORK = 1 << 16  # keys times the depth and the width together: 2.5 us
_LONG_BLOCK, _SHORT_BLOCK = 128, 64
_LIGHT_INPUTS = 4  # registers for the inputs of the maths between the products, that a long block can spare
_WIDEST_FOR_LONG_BLOCKS = 128  # beyond it, the scores and their operand leave too few registers for the sums


def splits_for(target: Target, batches: int, rows: int, length: int, shortest: int = _SHORTEST_SOFTMAX_SPLIT) -> int:
    return max(1, min(target.sms // (batches * ceil_div(rows, ROWS)), length // shortest))


def add_stream(builder: PlanBuilder, problem: Problem) -> None:
    assert problem.stream
    (middle, weighing), length = problem.stream, problem.k
    method = Method(problem.b.dtype, problem.b.dtype, FLOAT32)
    middle, band = without_band(middle, 0.0 if weighing is Weighing.PLAIN else -math.inf)
    # All that comes of it is rounded to 16 bits. Its result is never stored, so any array can stand for that.
    middle = replace(middle, formula=replace(middle.formula, fast=True), results=(middle.a,))
    scoring = epilogue_for(middle)
    extents = (middle.a, problem.m, middle.k), (middle.b, length, middle.k), (problem.b, problem.n, length)
    operands, k_majors = zip(*(_readable(builder, problem, method, *extent) for extent in extents), strict=True)
    config = _config(builder.target, problem, method, Majors(*k_majors), scoring)

    blocks = ceil_div(length, config.block_n)
    shortest = min(_SHORTEST_SOFTMAX_SPLIT, _LEAST_SPLIT_WORK // (middle.k + problem.n))
    can_split = weighing is Weighing.PLAIN
    splits = splits_for(builder.target, problem.batches, problem.m, length, shortest) if can_split else 1
    split_blocks = ceil_div(blocks, min(splits, most_splits(problem)))
    split_k = SplitK(ceil_div(blocks, split_blocks))
    config = replace(config, span=method.span(split_blocks * config.block_n, coarse=problem.formula.fast))
    stages = config.stages_within(builder.target.shared_bytes)
    tiles = (ROWS, config.depth, 1), (config.block_n, config.depth, stages), (config.width, config.block_n, stages)
    queries, keys, values = (
        _feed(operand, problem.batch, extent[1:], k_major, *tile)
        for operand, extent, k_major, tile in zip(operands, extents, k_majors, tiles, strict=True)
    )
    notes = [f"{middle} and then by {length}x{problem.n}, {method}", f"blocks of {config.block_n}", f"{stages} stages"]
    if weighing is not Weighing.PLAIN:
        notes.append("a running softmax")
    if band != EVERYWHERE:
        notes.append("masked blocks skipped")
    if split_k.splits > 1:
        notes.append(str(split_k))

    def add_main(main: Problem) -> None:
        own, order = epilogue_for(main, width=2), tile_order(main.batch, main.m, 1, (ROWS, 1), band=1)
        partials = reserve_partials(builder, main, config.part)
        params = StreamParams(
            queries=queries,
            keys=keys,
            values=values,
            order=order,
            band=Band(*band, length),
            split_blocks=split_blocks if split_k.splits > 1 else 0,
            middle_sizes=Sizes(main.m, length),
            sizes=Sizes(main.m, main.n),
            middle=epilogue_params(scoring, middle),
            epilogue=epilogue_params(own, main, partials),
        )
        why = f"{', '.join(notes)}\n   why: the matrix between the two products stays in registers"
        builder.add(config, replace(own, inner=scoring), order.count, params, why, config.shared_bytes(stages))
        add_finishes(builder, main, config.part, partials)

    add_split_k(builder, problem, split_k, add_main)


def _config(target: Target, problem: Problem, method: Method, k_majors: Majors, scoring: Epilogue) -> StreamConfig:
    assert problem.stream
    (middle, weighing), width = problem.stream, round_up(problem.n, WIDTH_STEP)
    steps = ceil_div(middle.k, STEP)
    config = StreamConfig(method, steps, width, _LONG_BLOCK, k_majors, weighing, overlaps=not scoring.outlined, span=0)
    is_light = not scoring.registers(*PER_ELEMENT) and scoring.registers(Role.ROW, Role.COLUMN) <= _LIGHT_INPUTS
    if width <= _WIDEST_FOR_LONG_BLOCKS and is_light and config.stages_within(target.shared_bytes) > 1:
        return config
    return replace(config, block_n=_SHORT_BLOCK)


def _readable(
    builder: PlanBuilder, problem: Problem, method: Method, operand: Tensor, rows: int, depth: int
) -> tuple[Tensor, bool]:
    """The operand or a copy that TMA can read, and whether that is K-major."""
    alone = prepared(builder, replace(problem, m=rows, n=rows, products=(Operands(operand, operand, depth),)), method)
    return alone.b, majors(alone)[1]


def _feed(
    operand: Tensor, batch: tuple[int, int], extent: tuple[int, int], k_major: bool, rows: int, depth: int, stages: int
) -> FeedParams:
    """A stage has so many of the operand's rows, and so much of its depth."""
    if k_major:
        box_rows = min(rows, extent[0])
        tensor_map = TensorMap.of(operand, batch, *extent, (slab_length(depth, operand.dtype), box_rows))
    else:
        box_rows = slab_length(rows, operand.dtype)
        tensor_map = TensorMap.of(operand.transposed(), batch, extent[1], extent[0], (box_rows, depth))
    moves = batch_moves(operand)
    loader = TmaLoaderParams([moves, moves], Divisor.of(box_rows), rows)
    return FeedParams(tensor_map, loader, Divisor.of(stages), Sizes(extent[0], 0))
