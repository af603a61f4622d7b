"""Counts the work that a Hopper schedule does. The cost model turns these counts into a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.config import GROUP_ROWS, PANEL_COLUMNS, Store
from tilemm.plan.epilogues import partial_bytes
from tilemm.plan.sm90.candidates import Candidate
from tilemm.plan.sm90.launches import ENOUGH_STAGES, b_array_rows, boxes, operand_bytes, tile_blocks
from tilemm.plan.sm90.schedules import Multicast
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor

_SECTOR_BYTES = 32
_STORE_INSTRUCTIONS = 3


class Work(NamedTuple):
    """Numbers for one schedule, or arrays for many. A line is the 128 bytes of one row in a k-block."""

    tile_m: Any
    tile_n: Any
    down: Any  # clusters' tiles in the result
    across: Any
    filled_m: Any  # the share of their rows that exist
    filled_n: Any
    waves: Any  # the tiles of the busiest block
    last_wave: Any  # the share of the SMs that work in the last wave
    busy: Any  # and on average
    k_blocks: Any  # a tile
    a_k_major: Any
    b_k_major: Any
    shared_lines: Any  # that wgmma reads in a k-block
    lines_in: Any  # that arrive in a k-block
    lines_from_l2: Any  # that one block asks for
    lines_multicast: Any
    straddling_lines: Any  # the share of the lines that straddle two cache lines
    straddling_sectors: Any  # and that start inside a sector
    straddling_results: Any
    boxes: Any  # that the busier producer issues in a k-block
    stages: Any
    a_megabytes: Any
    b_megabytes: Any
    reread_megabytes: Any  # of operands that several clusters read, so that both halves of L2 hold them
    result_megabytes: Any  # with the full-matrix inputs
    partial_megabytes: Any  # 0 if there is no second launch
    instructions: Any  # of the epilogue, an element
    direct_share: Any  # of the tile's columns, that are not stored by TMA
    fetch_waits: Any  # the bytes an element that are fetched too late to hide under the main loop
    one_group: Any  # 1 if a tile has one warpgroup
    ping_pong: Any
    multicasts_a: Any
    multicasts_b: Any
    cluster_splits: Any  # 0 unless a cluster adds the splits of K


def count_work(candidate: Candidate, target: Target) -> Work:
    schedule, problem, traits, config = candidate
    tiling, (rows, columns) = schedule.tiling, schedule.cluster_tile(config)
    multicasts_a, multicasts_b = schedule.multicast is Multicast.A, schedule.multicast is Multicast.B
    split_k = schedule.split_k
    down, across = ceil_div(problem.m, rows), ceil_div(problem.n, columns)
    units = problem.batches * down * across * (split_k.splits if split_k.through_workspace else 1)
    size = schedule.cluster_size
    resident = schedule.resident_clusters(target)
    waves = ceil_div(units, resident)
    a_box, b_box = boxes(problem, schedule, config)
    a = _loads(problem.a, problem.m, tiling.m, a_box, schedule.sharers(Multicast.A))
    arrays = config.loop_n // b_array_rows(config)
    b = _loads(problem.b, arrays * problem.b_rows, config.loop_n, b_box, schedule.sharers(Multicast.B))
    a_bytes, b_bytes = operand_bytes(problem)
    lines = a.from_l2 + b.from_l2
    million_elements = problem.batches * problem.m * problem.n / 1e6
    result_bytes = sum(result.dtype.size for result in problem.results)
    panelled = config.tile_n // PANEL_COLUMNS * PANEL_COLUMNS if config.store is Store.TMA else 0
    # The model's epilogue stores one result, and its tile has an accumulator for each element.
    stored = len(problem.results) * config.tile_n / config.loop_n
    instructions = traits.epilogue.cost * config.tile_n / config.loop_n + _STORE_INSTRUCTIONS * max(0, stored - 1)
    partials = partial_bytes(problem, traits.epilogue, config.part)
    return Work(
        tile_m=tiling.m,
        tile_n=config.loop_n,
        down=down,
        across=across * problem.heads,
        filled_m=problem.m / (down * rows),
        filled_n=problem.n / (across * columns),
        waves=waves,
        last_wave=(units - (waves - 1) * resident) * size / target.sms,
        busy=units * size / waves / target.sms,
        k_blocks=tile_blocks(problem, schedule, config),
        a_k_major=traits.a_k_major,
        b_k_major=traits.b_k_major,
        shared_lines=tiling.m // GROUP_ROWS * (GROUP_ROWS + config.loop_n),
        lines_in=a.arriving + b.arriving,
        lines_from_l2=lines,
        lines_multicast=a.arriving if multicasts_a else b.arriving if multicasts_b else 0,
        straddling_lines=(a.from_l2 * a.straddling_lines + b.from_l2 * b.straddling_lines) / lines,
        straddling_sectors=(a.from_l2 * a.straddling_sectors + b.from_l2 * b.straddling_sectors) / lines,
        straddling_results=max((_straddling_share(result, _SECTOR_BYTES) for result in problem.results), default=0),
        boxes=max(a.boxes, b.boxes),
        stages=schedule.stages or min(ENOUGH_STAGES, config.stages_within(target.shared_bytes)),
        a_megabytes=a_bytes / 1e6,
        b_megabytes=b_bytes / 1e6,
        reread_megabytes=(a_bytes * (1 - 2.0 ** (1 - across * problem.heads)) + b_bytes * (1 - 2.0 ** (1 - down)))
        / 1e6,
        result_megabytes=million_elements * (result_bytes + config.fetched_bytes) + 2 * partials / 1e6,
        partial_megabytes=million_elements * result_bytes * split_k.splits if split_k.through_workspace else 0,
        instructions=instructions,
        direct_share=(1 - panelled / config.tile_n) * stored,
        fetch_waits=config.fetched_bytes * (1 - config.fetch_slots / tiling.fetches(config.products, config.heads)),
        one_group=tiling.ping_pong or tiling.consumers == 1,
        ping_pong=tiling.ping_pong,
        multicasts_a=multicasts_a,
        multicasts_b=multicasts_b,
        cluster_splits=split_k.splits if split_k.in_cluster else 0,
    )


class _Loads(NamedTuple):
    """One operand's part of a k-block."""

    arriving: int
    from_l2: float
    boxes: int
    straddling_lines: float
    straddling_sectors: float


def _loads(operand: Tensor, rows: int, tile_rows: int, box_rows: int, sharers: int) -> _Loads:
    count = ceil_div(min(rows, tile_rows), box_rows)
    average = rows / ceil_div(rows, tile_rows) / sharers
    straddling = _straddling_share(operand, LINE_BYTES), _straddling_share(operand, _SECTOR_BYTES)
    return _Loads(count * box_rows, average, ceil_div(count, sharers), *straddling)


def _straddling_share(tensor: Tensor, unit: int) -> float:
    """The share of its contiguous runs that do not start on a multiple of `unit` bytes."""
    pitch = max(tensor.strides[2:]) * tensor.dtype.size if min(tensor.strides[2:]) else 0
    return 1 - math.gcd(pitch, unit) / unit
