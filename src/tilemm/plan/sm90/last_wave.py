"""Decides how a short last wave shares its K with the idle SMs: see kernels/sm90/last_wave.cuh."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tilemm.kernels.common.methods import Form
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.tiling import LARGE_AREA
from tilemm.plan.problem import NO_SPLIT, Problem
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.split_k import MAX_PARTIALS_BYTES
from tilemm.plan.target import Target
from tilemm.plan.tiles import dense_tile_count

_MOST_PIECES = 7
_LEAST_SHARED_BLOCKS = 32  # of a tile, for sharing to pay
_LEAST_SAVED = 0.05  # of the time, for the same. Blocks that start late fall out of step, and share less in L2.
# Estimates, in k-blocks of the same tile. Its partial sums and its k-blocks both grow with its area.
_STORING_A_PIECE, _ADDING_A_PIECE, _SECOND_LAUNCH = 2, 3, 3


class SharedWave(NamedTuple):
    tiles: int  # a cluster's, as all counts here
    pieces: int  # of each tile, that helpers take
    piece_blocks: int
    helpers: int
    partial_sums: int
    k_blocks: int  # for which it lasts
    saved_share: float  # of the time of all waves

    def __str__(self) -> str:
        return f"{self.pieces} x {self.piece_blocks} k-blocks of the last {self.tiles} tiles"


def sharing_pays(problem: Problem, schedule: Schedule, config: WgmmaConfig, target: Target) -> bool:
    tiling = schedule.tiling
    if tiling.ping_pong or tiling.m * tiling.n < LARGE_AREA or problem.k < _LEAST_SHARED_BLOCKS * config.block_k:
        return False
    if config.method.form in (Form.HALVES, Form.BYTES):  # the operands' copies are all the workspace they may take
        return False
    wave = shared_wave(problem, schedule, config, target)
    return wave is not None and wave.saved_share > _LEAST_SAVED


def _can_share(problem: Problem, schedule: Schedule, config: WgmmaConfig) -> bool:
    has_one_plain_loop = config.products.loops == 1 and not (problem.joined or problem.groups or problem.is_coded)
    is_plain = schedule.split_k == NO_SPLIT and schedule.cluster_size <= 2 and not schedule.width
    return has_one_plain_loop and is_plain and not (problem.fixed_order or problem.only_if)


def shared_wave(problem: Problem, schedule: Schedule, config: WgmmaConfig, target: Target) -> SharedWave | None:
    """None where the last wave is too full, or K too short, for a gain."""
    if not _can_share(problem, schedule, config):
        return None
    resident, k_blocks = schedule.resident_clusters(target), ceil_div(problem.k, config.block_k)
    tiles = dense_tile_count(problem, schedule.cluster_tile(config))
    area = schedule.cluster_size * schedule.tiling.m * schedule.tiling.n
    return _best_sharing(tiles, resident, k_blocks, area, MAX_PARTIALS_BYTES // config.method.accumulator_type.size)


@lru_cache(maxsize=4096)
def _best_sharing(tiles: int, resident: int, k_blocks: int, area: int, most_sums: int) -> SharedWave | None:
    if not (last := tiles % resident):
        return None

    def in_pieces(pieces: int) -> SharedWave:
        rounds = ceil_div(last * pieces, resident - last)
        blocks = k_blocks // (pieces + rounds)  # so the owners and the helpers end together
        taken = max(k_blocks - pieces * blocks, rounds * (blocks + _STORING_A_PIECE))
        saved = k_blocks - taken - pieces * _ADDING_A_PIECE - _SECOND_LAUNCH
        sums, helpers = last * pieces * area, ceil_div(last * pieces, rounds)
        return SharedWave(last, pieces, blocks, helpers, sums, taken, saved / (k_blocks * ceil_div(tiles, resident)))

    ways = map(in_pieces, range(1, _MOST_PIECES + 1))
    gaining = [way for way in ways if way.saved_share > 0 and way.partial_sums <= most_sums]
    return max(gaining, key=lambda way: way.saved_share, default=None)
