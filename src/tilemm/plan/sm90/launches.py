"""Turns one schedule of the Hopper kernel into launches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.kernels.common.params import Batch, Divisor, Scalar, ScalarSlot, Sizes
from tilemm.kernels.epilogue.generator import Epilogue
from tilemm.kernels.kernel import VECTOR_BYTES, Kernel, ceil_div
from tilemm.kernels.quantized.params import CodingParams
from tilemm.kernels.sm90.config import (
    GROUP_ROWS,
    PANEL_COLUMNS,
    PANEL_ROWS,
    Products,
    Store,
    Tiling,
    WgmmaConfig,
    slab_length,
)
from tilemm.kernels.sm90.params import (
    BlockScaledLoop,
    CodedLoaderParams,
    ConditionalParams,
    DecodingLoop,
    GatheringLoaderParams,
    JoinedLoaderParams,
    LastWaveParams,
    PlainLoop,
    ScalingLoop,
    SplitK,
    TmaLoaderParams,
    TrimmedLoop,
    WgmmaParams,
)
from tilemm.kernels.sm90.params import Multicast as MulticastParams
from tilemm.kernels.structs import Struct
from tilemm.plan.codings import code_bytes, coding_params
from tilemm.plan.epilogues import add_finishes, epilogue_params, reserve_partials
from tilemm.plan.groups import evenly_grouped, lines_of, order_of_tiles
from tilemm.plan.launch import Launch, PlanBuilder
from tilemm.plan.overlaps import next_starts_beside, starts_beside_the_last
from tilemm.plan.parameters import TensorMap, address_of, pack
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.sm90.heads import head_by_head, side_by_side, suits
from tilemm.plan.sm90.last_wave import SharedWave, shared_wave
from tilemm.plan.sm90.schedules import Multicast, Schedule, Traits, fetched
from tilemm.plan.sm90.stages import stages_of
from tilemm.plan.split_k import add_split_k
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor
from tilemm.plan.triangles import mirrored

Maps = Sequence[TensorMap | None]

_STAYS_IN_L2 = 12 << 20  # bytes: a line is held in both halves of L2, and other data passes through
_BOX_CLOCKS, _ROW_CLOCKS, _OUTSIDE_ROW_CLOCKS = 60, 2, 6.5  # of the copy engine, roughly
_FLAT_BAND = 3  # rows of tiles
_FEWEST_COLUMNS = 4  # of tiles that run together, so that a row of A serves several
_WORTH_LOOKING_AHEAD = 1 << 20  # bytes of an operand
_BLOCKS_AHEAD = 4, 8  # a sixth of a tile's, within these bounds


def add_wgmma(builder: PlanBuilder, problem: Problem, schedule: Schedule, why: str) -> None:
    """The operands must be prepared already."""

    def add_main(main: Problem) -> None:
        if schedule.triangular:
            main = mirrored(main) or main
        elif schedule.swap:
            main = main.transposed()
        elif not schedule.split_k.through_workspace and (wide := side_by_side(main)) and suits(schedule.tiling, wide):
            main = wide
        _add_main(builder, main, schedule, why)

    add_split_k(builder, problem, schedule.split_k, add_main)


def _add_main(builder: PlanBuilder, problem: Problem, schedule: Schedule, why: str) -> None:
    target, traits, split_k = builder.target, Traits.of(problem), problem.split_k
    traits = traits.trimmed() if schedule.width else traits
    condition = problem.only_if  # the first launch of a split has none, since the second would still run
    kernel_for = partial(_kernel, traits, schedule.tiling, schedule.stages, target, problem.span, bool(condition))
    kernel, config = kernel_for(False)
    resident, tile = schedule.resident_clusters(target), schedule.cluster_tile(config)
    order, tiles = order_of_tiles(problem, tile, _band(evenly_grouped(problem), tile, resident))
    clusters = tiles if split_k.in_cluster else min(tiles, resident)
    if wave := shared_wave(problem, schedule, config, target) if schedule.shares_last_wave else None:
        kernel, config = kernel_for(True)

    stages = stages_of(schedule, config, target, tile_blocks(problem, schedule, config), ceil_div(tiles, clusters))

    partials, k_blocks = reserve_partials(builder, problem, config.part), _loop_blocks(problem, config)
    assert split_k.splits <= min(k_blocks), "a main loop cannot be empty"
    cluster_splits = Divisor.of(split_k.splits if split_k.in_cluster else 1)
    box_rows = boxes(problem, schedule, config)
    overlaps = bool(wave) or starts_beside_the_last(builder, problem)
    one_wave = tiles == clusters
    blocks_ahead = _blocks_ahead(problem, schedule, config) if one_wave else 0
    params = WgmmaParams(
        *_operand_maps(problem, config, box_rows),
        _epilogue_maps(problem, schedule, config, traits.epilogue),
        *_loaders(problem, schedule, config, box_rows, one_wave, blocks_ahead),
        stages=Divisor.of(stages.number),
        stage_bytes=stages.bytes_each,
        stages_at=stages.start,
        split_k=SplitK(split_k.splits, *divmod(k_blocks[0], split_k.splits), cluster_splits),
        multicast=_multicast(schedule, config),
        second_k_blocks=k_blocks[-1],
        overlaps_previous=overlaps,
        holds_next_back=blocks_ahead > 0 and not wave and not next_starts_beside(builder, problem),
        main_loop=TrimmedLoop(schedule.width) if schedule.width else _main_loop(problem, config),
        sizes=Sizes(problem.m, problem.n),
        scheduler=ConditionalParams(order, address_of(condition)) if condition else order,
        epilogue=epilogue_params(traits.epilogue, problem, partials, square=max(tile)),
    )
    size, shared_bytes = schedule.cluster_size, stages.shared_bytes
    if wave:
        owners = _last_wave(builder, wave, order, tiles, config)
        helping = pack(replace(params, scheduler=replace(owners, helps=True), overlaps_previous=False))
        purpose = f"{wave} of the next launch, on the SMs that its last wave leaves idle"
        builder.launches.append(Launch(kernel, wave.helpers * size, helping, purpose, shared_bytes, size))
        params = replace(params, scheduler=owners)
    notes = [*_notes(problem, schedule, config, stages.number), *["beside the launch before"] * overlaps]
    description = f"{', '.join(notes)}\n   why: {why}"
    builder.launches.append(Launch(kernel, clusters * size, pack(params), description, shared_bytes, size, overlaps))
    add_finishes(builder, problem, config.part, partials)


def _multicast(schedule: Schedule, config: WgmmaConfig) -> MulticastParams:
    size, down = schedule.multicast.size, schedule.multicast.b_sharers
    return MulticastParams(size - 1, down - 1, size - down, (schedule.width or config.tile_n) // down)


def _last_wave(
    builder: PlanBuilder, wave: SharedWave, order: Struct, tiles: int, config: WgmmaConfig
) -> LastWaveParams:
    sums = address_of(builder.reserve(config.method.accumulator_type, wave.partial_sums, (0, 0, 0, 1)))
    return LastWaveParams(order, tiles - wave.tiles, Divisor.of(wave.tiles), wave.pieces, wave.piece_blocks, sums)


def _blocks_ahead(problem: Problem, schedule: Schedule, config: WgmmaConfig) -> int:
    """Of a single wave. Such a launch also holds the next back, whose own look ahead then comes when memory is free."""
    if max(operand_bytes(problem)) < _WORTH_LOOKING_AHEAD or problem.groups:
        return 0
    return min(max(tile_blocks(problem, schedule, config) // 6, _BLOCKS_AHEAD[0]), _BLOCKS_AHEAD[1])


@lru_cache(maxsize=1024)
def _kernel(
    traits: Traits, tiling: Tiling, stages: int | None, target: Target, span: int, conditional: bool, shares: bool
) -> tuple[Kernel, WgmmaConfig]:
    config = replace(traits.config(tiling, target, stages), span=span, conditional=conditional, shares_last_wave=shares)
    return Kernel(config, traits.epilogue, target.generation), config


def _notes(problem: Problem, schedule: Schedule, config: WgmmaConfig, stages: int) -> Iterator[str]:
    yield from (str(problem), f"tile {schedule.tiling}", f"{stages} stages")
    if schedule.width:
        yield f"trimmed to {schedule.width} columns"
    if problem.results:
        yield f"{' and '.join(way.name.lower() for way in Store if way in config.stores)} stores"
    if config.products.count > 1:
        yield f"products {config.products.name.lower().replace('_', ' ')}"
    if problem.only_if:
        yield "only where an earlier launch guessed wrongly"
    if schedule.swap:
        yield "operands swapped"
    if schedule.split_k.splits > 1:
        yield str(schedule.split_k)
    if schedule.multicast is not Multicast.NONE:
        yield f"multicast of {schedule.multicast}"


def _operand_maps(problem: Problem, config: WgmmaConfig, box_rows: tuple[int, int]) -> tuple[Maps, Maps]:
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


def _epilogue_maps(problem: Problem, schedule: Schedule, config: WgmmaConfig, epilogue: Epilogue) -> Maps:
    """Of the results and fetched inputs."""
    problem = head_by_head(problem)
    if schedule.width:
        upright, heights = problem.transposed(), (PANEL_COLUMNS, (schedule.width - 1) % PANEL_COLUMNS + 1)
        return [_panel_map(upright, result, GROUP_ROWS, rows) for result in upright.results for rows in heights]
    stored = [out if way is Store.TMA else None for out, way in zip(problem.results, config.stores, strict=True)]
    panelled = stored + fetched(problem, epilogue)
    return [tensor and _panel_map(problem, tensor, config.heads.piece, PANEL_ROWS) for tensor in panelled] or [None]


def _loaders(
    problem: Problem,
    schedule: Schedule,
    config: WgmmaConfig,
    box_rows: tuple[int, int],
    one_wave: bool,
    blocks_ahead: int,
) -> tuple[Struct, Struct]:
    sizes, ranks = operand_bytes(problem), _multicast(schedule, config)

    def loader(side: int, sharers: int, tile_rows: int) -> Struct:
        if side == problem.gathered_side:
            return _gathering_loader(problem)
        products = problem.products * (2 if len(problem.products) == 1 else 1)
        tensors = ((product.a, product.b)[side] for product in products)
        params = TmaLoaderParams(
            moves=[Batch(tensor.strides[0] != 0, tensor.strides[1] != 0) for tensor in tensors],
            box_rows=Divisor.of(box_rows[side]),
            tile_rows=tile_rows,
            sharers=sharers,
            receivers=sum(1 << rank for rank in range(sharers + 1) if not rank & ~sharers),
            # When all tiles run at once, each part of an operand is needed for one moment only.
            evict_first=one_wave and sizes[side] > _STAYS_IN_L2,
            blocks_ahead=blocks_ahead,
        )
        if config.method.codings[side]:
            return CodedLoaderParams(params, _codings(problem, side))
        return JoinedLoaderParams(params, problem.k_blocks) if problem.joined else params

    return loader(0, ranks.across, config.tiling.m), loader(1, ranks.down, schedule.width or b_array_rows(config))


def _gathering_loader(problem: Problem) -> Struct:
    gather = problem.gather
    assert gather.indices.indexed
    table, _, _, length = lines_of(problem, (problem.a, problem.b)[gather.side])
    indices, stride = address_of(gather.indices), gather.indices.indexed[1]
    return GatheringLoaderParams(address_of(table), indices, stride, table.row_stride, gather.lines, length)


def _codings(problem: Problem, side: int) -> list[CodingParams]:
    pairs = zip(problem.operands(side), problem.products, strict=True)
    return [coding_params(operand, (problem.m, problem.n)[side], product.k) for operand, product in pairs]


def _main_loop(problem: Problem, config: WgmmaConfig) -> Struct:
    if all(config.method.codings):
        return BlockScaledLoop()
    if config.decoded:
        return DecodingLoop(_codings(problem, 0), problem.split_k.splits)
    if not problem.joined or problem.joined.scale is None:
        return PlainLoop()
    return ScalingLoop(Scalar(ScalarSlot(problem.joined.scale, FLOAT32)), problem.k_blocks[0])


def _loop_blocks(problem: Problem, config: WgmmaConfig) -> list[int]:
    """The k-blocks of each of a tile's main loops."""
    blocks = [ceil_div(product.k, config.block_k) for product in problem.products]
    return [sum(blocks)] if problem.joined else blocks[: config.products.loops]


def tile_blocks(problem: Problem, schedule: Schedule, config: WgmmaConfig) -> int:
    """The k-blocks that one block loads for one tile."""
    return ceil_div(sum(_loop_blocks(problem, config)), schedule.split_k.splits) * config.method.terms


def operand_bytes(problem: Problem) -> tuple[int, int]:
    problem = head_by_head(problem)

    def size(operand: Tensor, rows: int, depth: int) -> int:
        batches = math.prod(operand.own_batch(problem.operand_batch))
        row_bytes = code_bytes(operand, depth) if operand.coding else depth * operand.dtype.size
        return batches * rows * row_bytes * problem.method.planes

    return (
        sum(size(a, problem.m, k) for a, _, k in problem.products[: 1 if problem.shares_a else None]),
        sum(size(b, problem.b_rows, k) for _, b, k in problem.products),
    )


def _band(problem: Problem, tile: tuple[int, int], resident: int) -> int:
    """The height, in tiles, of a band of the tile order."""
    size = problem.method.size * problem.method.planes
    b_line = sum(product.k for product in problem.products) * problem.spread * size
    a_line = problem.k * size if problem.shares_a else b_line
    # At this height the tiles that run together cover a square, and so need the least of the operands.
    square = max(1, round(math.sqrt(resident * tile[1] * b_line / (tile[0] * a_line))))
    if problem.heads * problem.n * b_line <= _STAYS_IN_L2:
        return min(square, _FLAT_BAND)  # B is never read twice anyway, and flat bands write longer runs of the result
    return max(square, min(_STAYS_IN_L2 // (tile[0] * a_line), resident // _FEWEST_COLUMNS))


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
    columns = problem.n + -problem.n % (VECTOR_BYTES // tensor.dtype.size)  # more only for a result that is padded
    return TensorMap.of(tensor, problem.batch, problem.m, columns, (slab_length(piece, tensor.dtype), rows))
