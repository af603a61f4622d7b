"""Deals a Hopper schedule's tiles out to its clusters, in one launch or in several."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tilemm.kernels.common.params import Divisor
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.params import DenseParams, LastWaveParams
from tilemm.kernels.structs import Struct
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.overlaps import starts_beside_the_last
from tilemm.plan.parameters import address_of
from tilemm.plan.problem import Problem
from tilemm.plan.sm90 import traffic
from tilemm.plan.sm90.last_wave import SharedWave, shared_wave
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.sm90.zones import best_zone
from tilemm.plan.target import Target
from tilemm.plan.tiles import dense_tile_count, order_of_tiles


class Grid(NamedTuple):
    order: Struct
    tiles: int  # a cluster's
    clusters: int
    tile_blocks: int  # the k-blocks that one block loads for a tile
    stretches: list[range]
    shared_wave: SharedWave | None
    starts_early: bool

    @staticmethod
    def of(problem: Problem, schedule: Schedule, config: WgmmaConfig, target: Target) -> Grid:
        resident, tile = schedule.resident_clusters(target), schedule.cluster_tile(config)
        order, tiles = order_of_tiles(problem, tile, _band(problem, schedule, tile, resident))
        clusters = tiles if problem.split_k.in_cluster else min(tiles, resident)
        tile_blocks = traffic.tile_blocks(problem, schedule, config)
        tile_work = schedule.tiling.m * (schedule.width or config.loop_n) * tile_blocks
        wave = shared_wave(problem, schedule, config, target) if schedule.shares_last_wave else None
        stretches = traffic.stretches(problem, tiles, clusters, tile_work)
        return Grid(order, tiles, clusters, tile_blocks, stretches, wave, starts_early=not schedule.in_zones)

    @property
    def waves(self) -> int:
        return ceil_div(self.tiles, self.clusters)


def _band(problem: Problem, schedule: Schedule, tile: tuple[int, int], resident: int) -> int:
    """Its height, in tiles."""
    if schedule.in_zones:
        return best_zone(problem, tile).band
    if traffic.one_wave_runs_across(problem) and dense_tile_count(problem, tile) <= resident:
        return 1
    return traffic.band_height(evenly_grouped(problem), tile, resident)


AddLaunch = Callable[[int, Struct, bool, str], None]  # its clusters, scheduler, whether it overlaps, and description


def add_launches(builder: PlanBuilder, problem: Problem, grid: Grid, add: AddLaunch, summary: str, why: str) -> None:
    """One for each stretch, and one more for the helpers of a shared last wave."""
    alternates = grid.waves > 1 and traffic.alternates(problem, builder.batch_invariant)
    if wave := grid.shared_wave:
        sums = address_of(builder.reserve(problem.method.accumulator_type, wave.partial_sums, (0, 0, 0, 1)))
    for stretch in grid.stretches:
        dense = DenseParams(grid.order, stretch.start, stretch.stop, alternates)
        if wave:
            first_tile, tiles = grid.tiles - wave.tiles, Divisor.of(wave.tiles)
            owners = LastWaveParams(dense, first_tile, tiles, wave.pieces, wave.piece_blocks, sums)
            scheduler: Struct = owners
            if overlaps := stretch.stop == grid.tiles:
                helping = replace(owners, dense=DenseParams(grid.order, 0, wave.pieces * wave.tiles), helps=True)
                add(
                    wave.helpers,
                    helping,
                    False,
                    f"{wave} of the next launch, on the SMs that its last wave leaves idle",
                )
        else:
            scheduler = grid.order if problem.groups else dense
            overlaps = starts_beside_the_last(builder, problem) and grid.starts_early
        notes = ["the same product" if stretch.start else summary]
        if len(grid.stretches) > 1:
            notes.append(f"tiles {stretch.start + 1} to {stretch.stop} of {grid.tiles}")
        if overlaps:
            notes.append("beside the launch before")
        add(grid.clusters, scheduler, overlaps, ", ".join(notes) + ("" if stretch.start else f"\n   why: {why}"))
