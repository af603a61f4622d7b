"""Counts the work that a Hopper schedule does. The cost model turns these counts into a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.kernels.common.methods import LINE_BYTES, Summing
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.tiling import GROUP_ROWS, PANEL_COLUMNS, Store
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.problem import Problem
from tilemm.plan.reductions import partial_bytes
from tilemm.plan.sm90.candidates import Candidate
from tilemm.plan.sm90.last_wave import shared_wave
from tilemm.plan.sm90.schedules import Traits
from tilemm.plan.sm90.stages import stages_of
from tilemm.plan.sm90.tensor_maps import b_array_rows, boxes
from tilemm.plan.sm90.traffic import blocks_ahead, one_wave_runs_across, operand_bytes, tile_blocks
from tilemm.plan.sm90.zones import best_zone
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor
from tilemm.plan.tiles import tiles_each_way

_SECTOR_BYTES = 32
_GPCS, _NEGLIGIBLE = 8, 1e-6
_STORE_INSTRUCTIONS = 3
_STEPS_OF_HALVES = 6 / 4  # in a k-block, over those of other types


class Work(NamedTuple):
    """Numbers for one schedule, or arrays for many. A line is the 128 bytes of one row in a k-block."""

    # The grid
    waves: Any  # the tiles of the busiest block
    blocks: Any  # that work in the first wave
    last_blocks: Any  # and in the last
    sharers: Any  # the blocks of a cluster that multicasts
    fits_twice: Any  # 1 if the device has room for two such launches
    in_zones: Any
    readers: Any  # the most clusters that ask for the same line at once
    looked_ahead: Any  # the share of its k-blocks that a single wave brings to L2 before it may start
    # A tile
    tile_m: Any
    tile_n: Any
    k_blocks: Any
    last_k_blocks: Any  # for which the last wave lasts, which is less where it is shared
    stages: Any
    groups: Any  # the warpgroups that work on it
    ping_pong: Any
    transposes: Any  # 1 if it is trimmed
    # A k-block
    steps: Any  # of wgmma, in fours
    promoted: Any  # the sums that leave the tensor cores
    shared_lines: Any  # that wgmma reads
    lines_in: Any  # that arrive
    lines_from_l2: Any  # that one block asks for
    neighbours_lines: Any  # of those, that the next block asks for too
    next_clusters_lines: Any  # or the next cluster
    alike_lines: Any  # or, by chance, another cluster of the same GPC
    distinct_lines: Any  # the share that is left in a zone, were all those merged
    half_lines: Any  # that come in two pieces, since the tile is not whole lines wide
    lines_outside: Any  # that TMA fills with zeros, in the worst tile
    columns_outside: Any  # the same, of an operand that is not contiguous along K
    straddling_lines: Any  # the share of the lines that straddle two cache lines
    straddling_sectors: Any  # and that start inside a sector
    boxes: Any  # that the busier producer goes through
    # The epilogue, for each element
    instructions: Any
    stored_bytes: Any
    direct_stores: Any  # that TMA does not do
    fetch_waits: Any  # the bytes that are fetched too late to hide under the main loop
    # The device's memory, in bytes
    operands: Any
    reread: Any  # of operands that several clusters read, so that both halves of L2 hold them
    evicted: Any  # that a later wave reads again
    results: Any  # with the full-matrix inputs
    straddling_results: Any  # as a share
    # The sums of parts of K
    cluster_splits: Any  # 0 unless a cluster adds them
    partial_bytes: Any  # 0 unless a second launch does
    pieces: Any  # 0 unless the last wave is shared


def count_work(candidates: Iterable[Candidate], target: Target) -> list[Work]:
    """Neighbours in the list mostly have one problem, whose part is counted once."""
    counted: list[Work] = []
    for _, group in itertools.groupby(candidates, key=lambda candidate: id(candidate.problem)):
        alike = list(group)
        counted += _count(alike, evenly_grouped(alike[0].problem), alike[0].traits, target)
    return counted


def _count(candidates: Iterable[Candidate], problem: Problem, traits: Traits, target: Target) -> Iterator[Work]:
    m, n, batches, heads, method = problem.m, problem.n, problem.batches, problem.heads, problem.method
    results = () if problem.formula.sieves else problem.results  # few of those are stored
    a_bytes, b_bytes = operand_bytes(problem)
    a_lines, a_sectors = _straddling_shares(problem.a)
    b_straddling = cache(partial(_straddling_shares, problem.b))
    straddling_results = max((_straddling_shares(result)[1] for result in results), default=0)
    elements = batches * m * n / (2 if problem.mirrors else 1)
    result_bytes = sum(result.dtype.size for result in results)
    runs_across, ahead = one_wave_runs_across(problem), cache(partial(blocks_ahead, problem))
    beyond_l2 = max(0, 1 - target.l2_bytes / 2 / min(a_bytes, b_bytes))  # each half of L2 has its own copies

    for schedule, seen, _, config in candidates:
        tiling, split_k, multicast = schedule.tiling, schedule.split_k, schedule.multicast
        tile_n, loop_n = schedule.width or config.tile_n, schedule.width or config.loop_n
        rows, columns = schedule.cluster_tile(config)
        down, across = tiles_each_way(problem, (rows, columns))
        if config.ragged is Ragged.ROWS:  # a group ends anywhere in its last tile
            down = max(1, m / rows + 0.5)  # type: ignore[assignment]
        workspace_splits = split_k.splits if split_k.through_workspace else 0
        units = batches * down * across * (workspace_splits or 1)
        size, resident = schedule.cluster_size, schedule.resident_clusters(target)
        waves, k_blocks = ceil_div(units, resident), tile_blocks(problem, schedule, config)
        wave = shared_wave(seen, schedule, config, target) if schedule.shares_last_wave else None
        stages = stages_of(schedule, config, target, k_blocks, waves)

        a_box, b_box = boxes(problem, schedule, config)
        a_in, a_from_l2, a_outside = _loads(m, tiling.m, a_box, multicast.a_sharers)
        b_rows = config.loop_n // b_array_rows(config) * problem.b_rows
        b_in, b_from_l2, b_outside = _loads(b_rows, loop_n, b_box, multicast.b_sharers)
        lines = a_from_l2 + b_from_l2
        is_across = down == 1 or (across > 1 and waves == 1 and runs_across)
        neighbours_lines = a_from_l2 * (across > 1) if is_across else b_from_l2
        a_alike, b_alike = _alike_shares(min(units, resident), down, across)
        start = LINE_BYTES if config.b_k_major else schedule.width * method.size  # a trimmed tile's, along B's lines
        b_lines, b_sectors = b_straddling(start)

        by_tma = tile_n // PANEL_COLUMNS * PANEL_COLUMNS * config.stores.count(Store.TMA) / max(1, len(results))
        kept = tile_n / loop_n  # of the accumulators, where two products make one result
        partials = partial_bytes(problem, traits.epilogue, config.part) if problem.mergings else 0
        fetched = config.fetched_bytes
        yield Work(
            waves=waves,
            blocks=min(units, resident) * size,
            last_blocks=(units - (waves - 1) * resident + (wave.helpers if wave else 0)) * size,
            sharers=multicast.size,
            fits_twice=2 * units <= resident * (target.shared_bytes // stages.shared_bytes),
            in_zones=schedule.in_zones,
            readers=min(resident, max(down, across)),
            looked_ahead=min(1, ahead(k_blocks) / k_blocks) if waves == 1 and not schedule.in_zones else 0,
            tile_m=tiling.m,
            tile_n=loop_n,
            k_blocks=k_blocks,
            last_k_blocks=wave.k_blocks * method.terms if wave else k_blocks,
            stages=stages.number,
            groups=1 if tiling.ping_pong else tiling.consumers,
            ping_pong=tiling.ping_pong,
            transposes=schedule.width > 0,
            steps=_STEPS_OF_HALVES if method.summing is Summing.HALVES else 1,
            promoted=tiling.m * loop_n * (method.summing in (Summing.PROMOTED, Summing.HALVES)),
            shared_lines=tiling.m // GROUP_ROWS * (GROUP_ROWS + loop_n),
            lines_in=a_in + b_in,
            lines_from_l2=lines,
            neighbours_lines=neighbours_lines * (size == 1),
            next_clusters_lines=neighbours_lines * (size > 1),
            alike_lines=a_from_l2 * a_alike + b_from_l2 * b_alike,
            distinct_lines=best_zone(problem, (rows, columns)).distinct if schedule.in_zones else 1,
            half_lines=0 if config.b_k_major or b_box * method.size == LINE_BYTES else b_in,
            lines_outside=a_outside * config.a_k_major + b_outside * config.b_k_major,
            columns_outside=a_outside * (not config.a_k_major) + b_outside * (not config.b_k_major),
            straddling_lines=(a_from_l2 * a_lines + b_from_l2 * b_lines) / lines,
            straddling_sectors=(a_from_l2 * a_sectors + b_from_l2 * b_sectors) / lines,
            boxes=max(a_in / a_box, b_in / b_box),
            instructions=traits.epilogue.cost * kept + _STORE_INSTRUCTIONS * max(0, len(results) * kept - 1),
            stored_bytes=result_bytes * kept,
            direct_stores=0 if schedule.width else (1 - by_tma / tile_n) * len(results) * kept,
            fetch_waits=fetched and fetched * (1 - config.fetch_slots / tiling.fetches(config.products, config.heads)),
            operands=a_bytes + b_bytes,
            reread=a_bytes * (1 - 2.0 ** (1 - across * heads)) + b_bytes * (1 - 2.0 ** (1 - down)),
            evicted=(waves - 1) * beyond_l2 * 2 * math.sqrt(resident * rows * columns) * k_blocks * LINE_BYTES,
            results=elements * (result_bytes + fetched) + 2 * partials,
            straddling_results=straddling_results,
            cluster_splits=split_k.splits if split_k.in_cluster else 0,
            partial_bytes=elements * result_bytes * workspace_splits,
            pieces=wave.pieces if wave else 0,
        )


@lru_cache(maxsize=4096)
def _loads(rows: int, tile_rows: int, box_rows: int, sharers: int) -> tuple[int, float, int]:
    """One operand's part of a k-block: the lines that arrive, those that the block asks L2 for, and those outside."""
    arriving = ceil_div(min(rows, tile_rows), box_rows) * box_rows
    return arriving, rows / ceil_div(rows, tile_rows) / sharers, -(rows % tile_rows) % box_rows


@lru_cache(maxsize=4096)
def _alike_shares(clusters: float, down: float, across: int) -> tuple[float, float]:
    """The shares of a wave's requests, for A and for B, that repeat another from the same GPC."""
    in_a_matrix = min(clusters, down * across)
    rows = min(down, max(math.sqrt(in_a_matrix), in_a_matrix / across))
    in_a_gpc = max(1, clusters / _GPCS)

    def share(readers: float) -> float:
        chance = min(1, (readers - 1) / max(1, clusters - 1))  # that any other cluster asks for the same
        return 1 - (1 - (1 - chance) ** in_a_gpc) / (chance * in_a_gpc) if chance > _NEGLIGIBLE else 0

    return share(in_a_matrix / rows), share(rows)


def _straddling_shares(tensor: Tensor, start: int = 0) -> tuple[float, float]:
    """The shares of its contiguous runs that do not start on a line, and on a sector."""
    pitch = max(tensor.strides[2:]) * tensor.dtype.size if min(tensor.strides[2:]) else 0
    alignment = math.gcd(pitch, start, LINE_BYTES)
    return 1 - alignment / LINE_BYTES, 1 - min(alignment / _SECTOR_BYTES, 1)
