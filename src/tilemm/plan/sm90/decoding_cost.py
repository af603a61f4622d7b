"""Predicts the microseconds of a Hopper schedule that decodes its operand, from the limits of the hardware."""

from __future__ import annotations

from tilemm.kernels.common.codings import Way
from tilemm.kernels.kernel import ceil_div
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.sm90.candidates import Candidate
from tilemm.plan.sm90.schedules import Multicast
from tilemm.plan.sm90.traffic import tile_blocks
from tilemm.plan.target import Target

_CLOCK_UNDER_LOAD, _USABLE_BANDWIDTH = 0.86, 0.835  # as shares of the card's highest
_STEP_DEPTH = 16
# Clocks of an SM for one step of a warpgroup: decoding it, and for each column multiplying it.
_DECODING = {Way.ARITHMETIC: 37, Way.SHORT_TABLE: 41, Way.TABLE: 58, Way.CONVERSION: 58}
_A_COLUMN, _SHARPNESS = 0.54, 1.8
_LONE_GROUP = 1.25  # its latencies are not hidden by a second one
_SM_BYTES = 60e3  # a microsecond, into one SM
_LAUNCH, _CLUSTER_SUM, _A_RESULT = 2.5, 1.5, 1.2e-4  # microseconds
_MULTICAST = 0.98  # of the time without it
_MEMORY_SHARPNESS = 8  # of the rounded maximum of computing and reading


def microseconds(candidate: Candidate, target: Target) -> float:
    schedule, config, problem = candidate.schedule, candidate.config, evenly_grouped(candidate.problem)
    tiling, splits, coding = schedule.tiling, schedule.split_k.splits, config.decoded
    assert coding
    rows, columns = schedule.cluster_tile(config)
    across = max(1, problem.n / columns + 0.5) if candidate.problem.groups else ceil_div(problem.n, columns)
    tiles = round(problem.batches * ceil_div(problem.m, rows) * across)
    waves = ceil_div(tiles, schedule.resident_clusters(target))

    step = (_DECODING[coding.way] ** _SHARPNESS + (_A_COLUMN * config.loop_n) ** _SHARPNESS) ** (1 / _SHARPNESS)
    step = step * 2 if tiling.consumers == 2 else step * _LONE_GROUP
    row_bytes = coding.code_bytes(config.block_k) + coding.part_bytes(config.block_k)
    arriving = tiling.m * row_bytes + min(problem.n, config.loop_n) * config.block_k * config.method.size
    megahertz = _CLOCK_UNDER_LOAD * target.megahertz
    k_block = max(config.block_k / _STEP_DEPTH * step / megahertz, arriving / _SM_BYTES)
    epilogue = tiling.m * min(problem.n, config.tile_n) * _A_RESULT * max(1, len(problem.results))
    computing = waves * (tile_blocks(problem, schedule, config) * k_block + epilogue)

    weights = problem.batches * problem.m * sum(k for _, _, k in problem.products) * row_bytes / config.block_k
    reading = weights / (1e3 * _USABLE_BANDWIDTH * target.gigabytes_a_second)
    slowest = (computing**_MEMORY_SHARPNESS + reading**_MEMORY_SHARPNESS) ** (1 / _MEMORY_SHARPNESS)
    time = _LAUNCH + slowest + (_CLUSTER_SUM if splits > 1 else 0)
    return float(time * (1 if schedule.multicast is Multicast.NONE else _MULTICAST))
