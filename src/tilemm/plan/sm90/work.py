"""Counts the work that a Hopper schedule does. The cost model turns these counts into a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.config import GROUP_ROWS, PANEL_COLUMNS, Store
from tilemm.plan.epilogues import partial_bytes
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.candidates import Candidate
from tilemm.plan.sm90.launches import ENOUGH_STAGES, a_box, b_array_rows, b_box, operand_bytes, tile_blocks
from tilemm.plan.sm90.schedules import Multicast, Traits
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor
from tilemm.plan.triangles import folded_sizes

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


def count_work(candidates: Iterable[Candidate], target: Target) -> list[Work]:
    """Neighbours in the list mostly have one problem, whose part is counted once."""
    counted: list[Work] = []
    for _, group in itertools.groupby(candidates, key=lambda candidate: id(candidate.problem)):
        alike = list(group)
        counted += _count(alike, evenly_grouped(alike[0].problem), alike[0].traits, target)
    return counted


def _count(candidates: Iterable[Candidate], problem: Problem, traits: Traits, target: Target) -> Iterator[Work]:
    m, n, batches, heads = problem.m, problem.n, problem.batches, problem.heads
    results = () if problem.formula.sieves else problem.results  # few of those are stored
    a_bytes, b_bytes = operand_bytes(problem)
    (a_lines, b_lines), (a_sectors, b_sectors) = (
        (_straddling_share(problem.a, unit), _straddling_share(problem.b, unit)) for unit in (LINE_BYTES, _SECTOR_BYTES)
    )
    straddling_results = max((_straddling_share(result, _SECTOR_BYTES) for result in results), default=0)
    million_elements = batches * m * n / (2e6 if problem.mirrors else 1e6)
    result_bytes = sum(result.dtype.size for result in results)

    for schedule, _, _, config in candidates:
        tiling, split_k, tile_n, loop_n = schedule.tiling, schedule.split_k, config.tile_n, config.loop_n
        a_sharers, b_sharers = schedule.sharers(Multicast.A), schedule.sharers(Multicast.B)
        rows, columns = schedule.cluster_tile(config)
        down, across = ceil_div(m, rows), ceil_div(n, columns)
        if config.ragged is Ragged.ROWS:  # a group ends anywhere in its last tile
            down = max(1, m / rows + 0.5)  # type: ignore[assignment]
        if problem.mirrors:
            height, width = folded_sizes(m, (rows, columns))
            down, across = height // rows, width // columns
        workspace_splits = split_k.splits if split_k.through_workspace else 0
        units = batches * down * across * (workspace_splits or 1)
        size, resident = schedule.cluster_size, schedule.resident_clusters(target)
        waves = ceil_div(units, resident)
        a_in, a_from_l2, a_boxes = _loads(m, tiling.m, a_box(problem, config, a_sharers), a_sharers)
        b_rows = loop_n // b_array_rows(config) * problem.b_rows
        b_in, b_from_l2, b_boxes = _loads(b_rows, loop_n, b_box(problem, config, b_sharers), b_sharers)
        lines = a_from_l2 + b_from_l2
        panelled = tile_n // PANEL_COLUMNS * PANEL_COLUMNS * config.stores.count(Store.TMA) / max(1, len(results))
        # The model's epilogue stores one result, and its tile has an accumulator for each element.
        stored = len(results) * tile_n / loop_n
        partials = partial_bytes(problem, traits.epilogue, config.part) if problem.mergings else 0
        fetched = config.fetched_bytes
        yield Work(
            tile_m=tiling.m,
            tile_n=loop_n,
            down=down,
            across=across * heads,
            filled_m=min(1, m / (down * rows)),
            filled_n=min(1, n / (across * columns)),
            waves=waves,
            last_wave=(units - (waves - 1) * resident) * size / target.sms,
            busy=units * size / waves / target.sms,
            k_blocks=tile_blocks(problem, schedule, config),
            a_k_major=traits.a_k_major,
            b_k_major=traits.b_k_major,
            shared_lines=tiling.m // GROUP_ROWS * (GROUP_ROWS + loop_n),
            lines_in=a_in + b_in,
            lines_from_l2=lines,
            lines_multicast=a_in if a_sharers > 1 else b_in if b_sharers > 1 else 0,
            straddling_lines=(a_from_l2 * a_lines + b_from_l2 * b_lines) / lines,
            straddling_sectors=(a_from_l2 * a_sectors + b_from_l2 * b_sectors) / lines,
            straddling_results=straddling_results,
            boxes=max(a_boxes, b_boxes),
            stages=schedule.stages or min(ENOUGH_STAGES, config.stages_within(target.shared_bytes)),
            a_megabytes=a_bytes / 1e6,
            b_megabytes=b_bytes / 1e6,
            reread_megabytes=(a_bytes * (1 - 2.0 ** (1 - across * heads)) + b_bytes * (1 - 2.0 ** (1 - down))) / 1e6,
            result_megabytes=million_elements * (result_bytes + fetched) + 2 * partials / 1e6,
            partial_megabytes=million_elements * result_bytes * workspace_splits,
            instructions=traits.epilogue.cost * tile_n / loop_n + _STORE_INSTRUCTIONS * max(0, stored - 1),
            direct_share=(1 - panelled / tile_n) * stored,
            fetch_waits=fetched and fetched * (1 - config.fetch_slots / tiling.fetches(config.products, config.heads)),
            one_group=tiling.ping_pong or tiling.consumers == 1,
            ping_pong=tiling.ping_pong,
            multicasts_a=a_sharers > 1,
            multicasts_b=b_sharers > 1,
            cluster_splits=split_k.splits if split_k.in_cluster else 0,
        )


@lru_cache(maxsize=1024)
def _loads(rows: int, tile_rows: int, box_rows: int, sharers: int) -> tuple[int, float, int]:
    """One operand's part of a k-block: the lines that arrive, those that the block asks L2 for, and its boxes."""
    count = ceil_div(min(rows, tile_rows), box_rows)
    return count * box_rows, rows / ceil_div(rows, tile_rows) / sharers, ceil_div(count, sharers)


def _straddling_share(tensor: Tensor, unit: int) -> float:
    """The share of its contiguous runs that do not start on a multiple of `unit` bytes."""
    pitch = max(tensor.strides[2:]) * tensor.dtype.size if min(tensor.strides[2:]) else 0
    return 1 - math.gcd(pitch, unit) / unit
