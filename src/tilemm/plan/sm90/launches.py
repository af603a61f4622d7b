"""Turns one schedule of the Hopper kernel into launches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.params import Divisor, Scalar, ScalarSlot, Sizes
from tilemm.kernels.kernel import Kernel
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.params import (
    BlockScaledLoop,
    ConditionalParams,
    DecodingLoop,
    PlainLoop,
    ScalingLoop,
    SplitK,
    TrimmedLoop,
    WgmmaParams,
)
from tilemm.kernels.sm90.tiling import Store, Tiling
from tilemm.kernels.structs import Struct
from tilemm.plan.epilogues import epilogue_params
from tilemm.plan.launch import Launch, PlanBuilder
from tilemm.plan.overlaps import next_starts_beside
from tilemm.plan.parameters import address_of, pack
from tilemm.plan.problem import Problem
from tilemm.plan.reductions import add_finishes, reserve_partials
from tilemm.plan.sm90 import traffic
from tilemm.plan.sm90.grids import Grid, add_launches
from tilemm.plan.sm90.heads import side_by_side, suits
from tilemm.plan.sm90.loaders import codings_of, loader_params, multicast_params
from tilemm.plan.sm90.schedules import Multicast, Schedule, Traits
from tilemm.plan.sm90.stages import stages_of
from tilemm.plan.sm90.tensor_maps import boxes, epilogue_maps, operand_maps
from tilemm.plan.split_k import add_split_k
from tilemm.plan.target import Target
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
    grid = Grid.of(problem, schedule, config, target)
    if grid.shared_wave:
        kernel, config = kernel_for(shares=True)
    stages = stages_of(schedule, config, target, grid.tile_blocks, grid.waves)

    partials, k_blocks = reserve_partials(builder, problem, config.part), traffic.loop_blocks(problem, config)
    assert split_k.splits <= min(k_blocks), "a main loop cannot be empty"
    cluster_splits = Divisor.of(split_k.splits if split_k.in_cluster else 1)
    box_rows = boxes(problem, schedule, config)
    holds_next_back = grid.waves == 1 and not grid.shared_wave and traffic.holds_next_back(problem)
    params = WgmmaParams(
        *operand_maps(problem, config, box_rows),
        epilogue_maps(problem, schedule, config, traits.epilogue),
        *loader_params(problem, schedule, config, box_rows, grid),
        stages=Divisor.of(stages.number),
        stage_bytes=stages.bytes_each,
        stages_at=stages.start,
        split_k=SplitK(split_k.splits, *divmod(k_blocks[0], split_k.splits), cluster_splits),
        multicast=multicast_params(schedule, config),
        second_k_blocks=k_blocks[-1],
        overlaps_previous=False,
        holds_next_back=holds_next_back and not next_starts_beside(builder, problem),
        main_loop=TrimmedLoop(schedule.width) if schedule.width else _main_loop(problem, config),
        sizes=Sizes(problem.m, problem.n),
        scheduler=grid.order,
        epilogue=epilogue_params(traits.epilogue, problem, partials, square=max(schedule.cluster_tile(config))),
    )

    def add(clusters: int, scheduler: Struct, overlaps: bool, description: str) -> None:
        own = ConditionalParams(scheduler, address_of(condition)) if condition else scheduler
        packed, size = pack(replace(params, scheduler=own, overlaps_previous=overlaps)), schedule.cluster_size
        builder.launches.append(
            Launch(kernel, clusters * size, packed, description, stages.shared_bytes, size, overlaps, grid.starts_early)
        )

    add_launches(builder, problem, grid, add, ", ".join(_notes(problem, schedule, config, stages.number)), why)
    add_finishes(builder, problem, config.part, partials)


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
    if schedule.in_zones:
        yield "in zones, once the device is idle"


def _main_loop(problem: Problem, config: WgmmaConfig) -> Struct:
    if all(config.method.codings):
        return BlockScaledLoop()
    if config.decoded:
        return DecodingLoop(codings_of(problem, 0), problem.split_k.splits)
    if not problem.joined or problem.joined.scale is None:
        return PlainLoop()
    return ScalingLoop(Scalar(ScalarSlot(problem.joined.scale, FLOAT32)), problem.k_blocks[0])
