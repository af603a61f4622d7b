"""Plans rungs 1 to 4, which all give each block one tile and read their operands through pointers."""

from __future__ import annotations

from dataclasses import replace

from tilemm.errors import counted
from tilemm.kernels.common import params
from tilemm.kernels.common.codings import BANKS_BYTES
from tilemm.kernels.epilogue.description import Epilogue, Role
from tilemm.kernels.mma.config import MmaConfig, depths, largest_warp_tile
from tilemm.kernels.mma.params import CodedSource
from tilemm.kernels.simt.config import NaiveConfig, Operand, RegisterConfig, SharedConfig
from tilemm.kernels.structs import Struct
from tilemm.options import Config, Options
from tilemm.plan.codings import coding_params
from tilemm.plan.epilogues import epilogue_for, epilogue_params
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.launch import PlanBuilder, refusal, shared_memory_limit
from tilemm.plan.operands import majors, pointer_operands
from tilemm.plan.parameters import matrix
from tilemm.plan.problem import NO_SPLIT, Problem, SplitK
from tilemm.plan.reductions import add_finishes, reserve_partials
from tilemm.plan.register_tiles import SPLIT_UNIT, best_splits, best_tile, bytes_that_spread, is_light
from tilemm.plan.split_k import in_whole_units, most_splits
from tilemm.plan.target import Target
from tilemm.plan.tensors import RUN, Tensor
from tilemm.plan.tiles import SMALL_TILE, order_of_tiles, tile_count
from tilemm.plan.triangles import mirrored

Tile = tuple[int, int, int]

_NAIVE_TILE, _SHARED_TILE = (8, 32, 1), (32, 32, 32)
_SPLITTING = "register", "mma"
_BUSY_BLOCKS = 2  # of mma, that keep an SM busy
_FEWEST_UNITS = 4  # of k, below which the second launch costs more than split-K saves
_MMA_INPUTS = 6  # registers for the epilogue's inputs. With more, the large tiles spill.
_WIDEST_TILE_SHARED_BYTES = 128 << 10  # a card with less has no room for the stages of 128x256
_FEWEST_STAGES, _ENOUGH_STAGES = 3, 4  # of cp.async, to cover the latency of memory
_WORTH_A_MIRROR = 128  # of k
_DECODING_COLUMNS = 16, 32, 64
_SHORT_TABLE_LINE = 32  # bytes. Its lanes meet in banks, but a card with little shared memory has time to spare.


def add_naive(builder: PlanBuilder, problem: Problem, pinned: Config, why: str) -> None:
    epilogue, operands = epilogue_for(problem), (Operand(problem.a.dtype), Operand(problem.b.dtype))
    config = NaiveConfig(
        pinned.tile or _NAIVE_TILE, *operands, problem.formula.accumulator_types[0], epilogue.state_bytes
    )
    add_tiled(builder, problem, config, epilogue, pinned, 1, why)


def add_shared(builder: PlanBuilder, problem: Problem, pinned: Config, why: str) -> None:
    epilogue, (a, b) = epilogue_for(problem), (replace(operand, wide=False) for operand in pointer_operands(problem))
    config = SharedConfig(pinned.tile or _SHARED_TILE, a, b, problem.formula.accumulator_types[0], epilogue.state_bytes)
    add_tiled(builder, problem, config, epilogue, pinned, 1, why)


def split_k_for(problem: Problem, family: str, target: Target, options: Options) -> SplitK:
    """For `register` and `mma`, where the tiles alone would leave the device idle."""
    # A rung that is asked for by name runs as one plain kernel.
    if family not in _SPLITTING or options.kernel != Config() or options.batch_invariant or problem.fixed_order:
        return NO_SPLIT
    if family == "register":
        unit, splits = SPLIT_UNIT, best_splits(problem, target)
    else:
        unit = 2 * problem.method.line  # the least k that is worth a block
        idle = _BUSY_BLOCKS * target.sms // tile_count(problem, SMALL_TILE)
        splits = min(idle, problem.k // unit, most_splits(problem))
    if splits < 2 or problem.k < _FEWEST_UNITS * unit:
        return NO_SPLIT
    return in_whole_units(problem.k, splits, unit)


def with_half_the_tiles(problem: Problem, family: str, target: Target, options: Options) -> Problem:
    """Only a triangle of a symmetric product, if that still fills the device and the mirror's stores are worth it."""
    is_large = tile_count(problem, SMALL_TILE) >= 2 * target.sms and problem.k >= _WORTH_A_MIRROR
    is_free = family in _SPLITTING and not (options.kernel.tile or options.batch_invariant)
    return (mirrored(problem) if is_large and is_free else None) or problem


def add_register(builder: PlanBuilder, problem: Problem, pinned: Config, why: str) -> None:
    rows, columns, thread_columns, _ = best_tile(problem, builder.target)
    config = RegisterConfig(
        pinned.tile or (rows, columns, 8),
        *pointer_operands(problem),
        problem.formula.accumulator_types[0],
        light_epilogue=is_light(problem),
        thread_columns=8 if pinned.tile else thread_columns,
    )
    add_tiled(builder, problem, config, epilogue_for(problem, width=RUN), pinned, 2, why)


def add_mma(builder: PlanBuilder, problem: Problem, pinned: Config, why: str) -> None:
    """The operands must be prepared already."""
    if problem.method.decodes:
        _add_decoding_mma(builder, problem.transposed(), pinned, why)
        return
    target, method, epilogue = builder.target, problem.method, epilogue_for(problem, width=2)
    sizes = _mma_sizes(problem, epilogue, target, builder.batch_invariant)
    tile = pinned.tile or _largest_that_fills(problem, target, [(*size, depths(method)[0]) for size in sizes])
    config = MmaConfig(tile, 2, method, *majors(problem), problem.interleaved, problem.span)
    config = _with_stages(config, target, pinned)
    add_tiled(builder, problem, config, epilogue, pinned, config.stages, why)


def _mma_sizes(problem: Problem, epilogue: Epilogue, target: Target, batch_invariant: bool) -> list[tuple[int, int]]:
    """The M and N of the tiles that have the registers for it, the largest first."""
    warp_m, warp_n = largest_warp_tile(problem.method)
    has_wide_accumulators = warp_n < 64
    small, medium = [(64, 64), (32, 64)], [(64, 128), (64, 64), (32, 64)]
    if epilogue.outlined or epilogue.registers(*Role) > _MMA_INPUTS:
        sizes = small
    elif len(problem.products) > 1 or len(epilogue.reductions) > 1 or problem.span:
        sizes = small if has_wide_accumulators else medium
    elif warp_m < 64:
        sizes = medium
    elif has_wide_accumulators or target.shared_bytes <= _WIDEST_TILE_SHARED_BYTES:
        sizes = [(128, 128), *medium]
    else:
        sizes = [(128, 256), (128, 128), *medium]
    if batch_invariant and epilogue.reductions:  # a row must be cut into the same parts whatever M is
        return [(m, n) for m, n in sizes if min(n, 128) == min(sizes[0][1], 128)]
    return sizes


def _add_decoding_mma(builder: PlanBuilder, problem: Problem, pinned: Config, why: str) -> None:
    """Its A is quantised, and its columns are the user's rows."""
    target, epilogue, (depth,) = builder.target, epilogue_for(problem, width=2), depths(problem.method)
    is_light = len(problem.products) == 1 and not (epilogue.outlined or epilogue.reductions or problem.span)
    columns = next((n for n in _DECODING_COLUMNS if n >= evenly_grouped(problem).n), _DECODING_COLUMNS[-1])
    if builder.batch_invariant and epilogue.reductions:
        columns = _DECODING_COLUMNS[-1]
    heights = (128, 64) if is_light and columns == _DECODING_COLUMNS[-1] else (64,)
    tile = _largest_that_fills(problem, target, [(rows, columns, depth) for rows in heights])
    line_bytes = BANKS_BYTES if target.shared_bytes > _WIDEST_TILE_SHARED_BYTES else _SHORT_TABLE_LINE
    config = MmaConfig(tile, 2, problem.method, True, True, span=problem.span, table_line_bytes=line_bytes)
    config = _with_stages(config, target, pinned)
    add_tiled(builder, problem, config, epilogue, pinned, config.stages, why)


def _with_stages(config: MmaConfig, target: Target, pinned: Config) -> MmaConfig:
    """Half of the shared memory leaves room for a second block, whose main loop hides this one's epilogue."""
    if target.generation < 80:
        return config
    most = (target.shared_bytes - config.table_bytes) // config.stage_bytes
    return replace(config, stages=pinned.stages or max(2, min(_ENOUGH_STAGES, most, max(_FEWEST_STAGES, most // 2))))


def _largest_that_fills(problem: Problem, target: Target, tiles: list[Tile]) -> Tile:
    """The first tile that gives every SM work, and is not half empty."""
    problem = evenly_grouped(problem)
    for tile in tiles:
        if tile_count(problem, tile) >= target.sms and 2 * problem.m > tile[0] and 2 * problem.b_rows > tile[1]:
            return tile
    return tiles[-1]


def _source(a: Tensor, rows: int, depth: int) -> Struct:
    return CodedSource(matrix(a), coding_params(a, rows, depth)) if a.coding else matrix(a)


def add_tiled(
    builder: PlanBuilder,
    problem: Problem,
    config: NaiveConfig | MmaConfig,
    epilogue: Epilogue,
    pinned: Config,
    stages: int,
    why: str,
) -> None:
    limit = config.broken_limit() or shared_memory_limit(config.shared_bytes, builder.target)
    if not limit and pinned.stages not in (None, stages):
        limit = f"it always has {counted(stages, 'stage')} there"
    if limit:
        raise refusal(pinned, config.family, builder.target, limit)
    tile = config.tile[0], config.tile[1] // problem.spread
    config = replace(config, ragged=problem.ragged)
    order, blocks = order_of_tiles(problem, tile)
    partials = reserve_partials(builder, problem, config.part)
    operands = [
        params.Operands(_source(a, problem.m, k), matrix(b), k, problem.split_k.length) for a, b, k in problem.products
    ]
    own = epilogue_params(epilogue, problem, partials, square=max(tile))
    parameters = params.PointerParams(operands, params.Sizes(problem.m, problem.n), order, own)
    notes = [str(problem), f"tile {'x'.join(map(str, config.tile))}", counted(stages, "stage")]
    shared_bytes = config.shared_bytes
    if problem.split_k.splits > 1:
        notes.append(str(problem.split_k))
        if isinstance(config, RegisterConfig):
            shared_bytes = max(shared_bytes, bytes_that_spread(blocks, builder.target))
    description = f"{', '.join(notes)}\n   why: {why}"
    builder.add(config, epilogue, blocks, parameters, description, shared_bytes)
    add_finishes(builder, problem, config.part, partials)
