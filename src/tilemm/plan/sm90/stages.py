"""Lays out a launch's stages in shared memory. The more k-blocks are in flight, the more of L2's latency they hide."""

from __future__ import annotations

from typing import NamedTuple

from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.kernels.kernel import WARP_SIZE, round_up
from tilemm.kernels.sm90.config import BARRIER_BYTES, WgmmaConfig
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.target import Target

_ENOUGH_STAGES = 12  # to cover the latency of memory
_ENOUGH_IN_LARGE_CLUSTERS = 16
_FEW_BYTES = 160 << 10  # of stages. With more, another gains less than a second slot of panels does.
_CODES_IN_FLIGHT = 48 << 10  # bytes. More only delay the first k-block, and keep the next launch off the SM.


class Stages(NamedTuple):
    number: int
    bytes_each: int
    start: int
    shared_bytes: int  # of the whole block


def stages_of(schedule: Schedule, config: WgmmaConfig, target: Target, k_blocks: int, waves: int) -> Stages:
    """For a block that loads `k_blocks` for each of its tiles."""
    size, start = config.stage_bytes, config.fixed_bytes
    if schedule.width and config.b_k_major:  # a trimmed tile's stage ends with its last row of B
        size -= (config.loop_n - schedule.width) * LINE_BYTES
    wanted = schedule.stages or min(_enough(schedule, config), max(2, k_blocks * waves))
    # The panels of a block's only tile are idle until its main loop ends, unless inputs are fetched into them.
    has_idle_panels = config.suits_one_wave and waves == 1 and not (config.fetch_slots or schedule.split_k.in_cluster)
    fitting, spare = divmod(target.shared_bytes - start, size)
    half_of_panels = (start - BARRIER_BYTES) // 2
    if has_idle_panels and fitting < wanted:
        start = BARRIER_BYTES
    elif schedule.width and fitting < wanted and fitting * size <= _FEW_BYTES and spare + half_of_panels >= size:
        start -= half_of_panels  # other kernels make this choice when they are compiled
    number = min(wanted, (target.shared_bytes - start) // size)
    return Stages(number, size, start, start + max(number * size, inbox_bytes(schedule.split_k, config)))


def _enough(schedule: Schedule, config: WgmmaConfig) -> int:
    if coding := config.decoded:
        return _CODES_IN_FLIGHT // (config.tiling.m * coding.code_bytes(config.block_k))
    return _ENOUGH_IN_LARGE_CLUSTERS if schedule.multicast.size > 2 else _ENOUGH_STAGES


def inbox_bytes(split_k: SplitK, config: WgmmaConfig) -> int:
    """The stages must hold the partial sums that a block receives: see kernels/sm90/cluster_split_k.cuh."""
    if not split_k.in_cluster:
        return 0
    warps = round_up(config.tiling.warps, split_k.splits)
    return warps * WARP_SIZE * config.accumulator_registers * 4
