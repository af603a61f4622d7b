"""Gives each GPC a compact zone of a single wave's tiles, since it merges their requests on the way to L2.

A launch that starts early gets its SMs as they come free, in any order. On an idle device each GPC gets a run of
consecutive blocks, unless they are in clusters. So a launch in zones waits until the one before it has ended, and
its band makes such runs as square as it can. Only the speed depends on where the blocks land.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.clusters import is_one_busy_wave
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.target import Target
from tilemm.plan.tiles import tiles_each_way

_RUN = 8  # blocks. A GPC has up to 18, but the bands that suit this many were measured to be the fastest.


class Zone(NamedTuple):
    band: int  # rows of tiles
    distinct: float  # the share of a run's lines, in the worst band


def suits_zones(problem: Problem, schedule: Schedule, config: WgmmaConfig, target: Target) -> bool:
    if schedule.cluster_size > 1 or schedule.shares_last_wave:
        return False
    down, across = tiles_each_way(problem, schedule.cluster_tile(config))
    filled = problem.batches * down * across * schedule.split_k.splits / target.sms
    if min(down, across) == 1 or not is_one_busy_wave(filled):
        return False
    return not (problem.groups or problem.mirrors or problem.is_coded or problem.only_if or problem.heads > 1)


def best_zone(problem: Problem, tile: tuple[int, int]) -> Zone:
    return _best_zone(*tiles_each_way(problem, tile), *tile)


@lru_cache(maxsize=4096)
def _best_zone(down: int, across: int, tile_m: int, tile_n: int) -> Zone:
    def lines(height: int) -> float:
        width = (_RUN - 1) / height + 1  # a run starts anywhere in a column
        if width <= across:
            return height * tile_m + width * tile_n
        return min(down, height * width / across) * tile_m + across * tile_n

    def in_bands_of(height: int) -> Zone:
        most = max(lines(height), lines(down % height or height))
        return Zone(height, most / (_RUN * (tile_m + tile_n)))

    return min(map(in_bands_of, range(min(down, _RUN), 0, -1)), key=lambda zone: zone.distinct)
