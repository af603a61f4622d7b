"""Turns one schedule of the Hopper kernel into launches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.params import Divisor, Scalar, ScalarSlot, Sizes
from tilemm.kernels.kernel import Kernel, ceil_div
from tilemm.kernels.quantized.params import CodingParams
from tilemm.kernels.sm90.config import WgmmaConfig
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
from tilemm.kernels.sm90.tiling import Store, Tiling
from tilemm.kernels.structs import Struct
from tilemm.plan.codings import coding_params
from tilemm.plan.epilogues import epilogue_params
from tilemm.plan.groups import evenly_grouped, lines_of
from tilemm.plan.launch import Launch, PlanBuilder
from tilemm.plan.overlaps import next_starts_beside, starts_beside_the_last
from tilemm.plan.parameters import address_of, batch_moves, pack
from tilemm.plan.problem import Problem
from tilemm.plan.reductions import add_finishes, reserve_partials
from tilemm.plan.sm90 import traffic
from tilemm.plan.sm90.heads import side_by_side, suits
from tilemm.plan.sm90.last_wave import SharedWave, shared_wave
from tilemm.plan.sm90.schedules import Multicast, Schedule, Traits
from tilemm.plan.sm90.stages import stages_of
from tilemm.plan.sm90.tensor_maps import b_array_rows, boxes, epilogue_maps, operand_maps
from tilemm.plan.split_k import add_split_k
from tilemm.plan.target import Target
from tilemm.plan.tiles import order_of_tiles
from tilemm.plan.triangles import mirrored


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
    kernel, config = kernel_for(shares=False)
    resident, tile = schedule.resident_clusters(target), schedule.cluster_tile(config)
    order, tiles = order_of_tiles(problem, tile, traffic.band_height(evenly_grouped(problem), tile, resident))
    if tiles <= resident and traffic.one_wave_runs_across(problem):
        order, _ = order_of_tiles(problem, tile, band=1)
    clusters = tiles if split_k.in_cluster else min(tiles, resident)
    wave = shared_wave(problem, schedule, config, target) if schedule.shares_last_wave else None
    if wave:
        kernel, config = kernel_for(shares=True)

    tile_blocks = traffic.tile_blocks(problem, schedule, config)
    stages = stages_of(schedule, config, target, tile_blocks, ceil_div(tiles, clusters))

    partials, k_blocks = reserve_partials(builder, problem, config.part), traffic.loop_blocks(problem, config)
    assert split_k.splits <= min(k_blocks), "a main loop cannot be empty"
    cluster_splits = Divisor.of(split_k.splits if split_k.in_cluster else 1)
    box_rows = boxes(problem, schedule, config)
    overlaps = bool(wave) or starts_beside_the_last(builder, problem)
    one_wave = tiles == clusters
    blocks_ahead = traffic.blocks_ahead(problem, tile_blocks) if one_wave else 0
    holds_next_back = one_wave and not wave and traffic.holds_next_back(problem)
    params = WgmmaParams(
        *operand_maps(problem, config, box_rows),
        epilogue_maps(problem, schedule, config, traits.epilogue),
        *_loaders(problem, schedule, config, box_rows, one_wave, blocks_ahead),
        stages=Divisor.of(stages.number),
        stage_bytes=stages.bytes_each,
        stages_at=stages.start,
        split_k=SplitK(split_k.splits, *divmod(k_blocks[0], split_k.splits), cluster_splits),
        multicast=_multicast(schedule, config),
        second_k_blocks=k_blocks[-1],
        overlaps_previous=overlaps,
        holds_next_back=holds_next_back and not next_starts_beside(builder, problem),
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
    notes = list(_notes(problem, schedule, config, stages.number))
    if overlaps:
        notes.append("beside the launch before")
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


def _loaders(
    problem: Problem,
    schedule: Schedule,
    config: WgmmaConfig,
    box_rows: tuple[int, int],
    one_wave: bool,
    blocks_ahead: int,
) -> tuple[Struct, Struct]:
    sizes, ranks = traffic.operand_bytes(problem), _multicast(schedule, config)

    def loader(side: int, sharers: int, tile_rows: int) -> Struct:
        if side == problem.gathered_side:
            return _gathering_loader(problem)
        products = problem.products * (2 if len(problem.products) == 1 else 1)
        tensors = ((product.a, product.b)[side] for product in products)
        params = TmaLoaderParams(
            moves=list(map(batch_moves, tensors)),
            box_rows=Divisor.of(box_rows[side]),
            tile_rows=tile_rows,
            sharers=sharers,
            receivers=sum(1 << rank for rank in range(sharers + 1) if not rank & ~sharers),
            # When all tiles run at once, each part of an operand is needed for one moment only.
            evict_first=one_wave and sizes[side] > traffic.STAYS_IN_L2,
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
