"""Lists the ways in which blocks can work together on a tiling: by multicast, or by splitting K."""

from __future__ import annotations

from collections.abc import Sequence

from tilemm.fusion.chain import Ragged
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.plan.problem import NO_SPLIT, Problem, SplitK
from tilemm.plan.sm90.schedules import Multicast, resident_clusters
from tilemm.plan.sm90.traffic import operand_bytes
from tilemm.plan.target import Target
from tilemm.plan.tiles import dense_tile_count, tiles_each_way

_LEAST_K_BLOCKS_IN_CLUSTER, _LEAST_K_BLOCKS_IN_WORKSPACE = 2, 4  # of one split, to pay for adding it
_LARGE_MULTICASTS = tuple(multicast for multicast in Multicast if multicast.size > 2)
_LEAST_FILLED = 0.5  # of the device. With fewer blocks L2 is no limit, and large clusters and zones gain nothing.
_MANY_WAVES = 0.5  # as the splits that there is room for
_LEAST_BUSY = 0.75  # the share of a cluster's blocks, each way, that must have a tile


def clusters(
    problem: Problem,
    config: WgmmaConfig,
    target: Target,
    workspace_splits: int,
    cluster_splits: Sequence[SplitK],
) -> list[tuple[Multicast, SplitK]]:
    """`workspace_splits` is the most that fit, or 0 if the problem does not go through the workspace."""
    tiling = config.tiling
    down, across = ceil_div(problem.m, tiling.m), ceil_div(problem.n, config.tile_n)
    multicasts = [Multicast.NONE]
    is_square = problem.mirrors and tiling.m == config.tile_n  # either would do, and A is a little faster
    if down > 1 and config.gathered_side != 1 and not is_square:
        multicasts.append(Multicast.B)
    if across > 1 and config.gathered_side != 0:
        multicasts.append(Multicast.A)
    if config.method.decodes:  # the codes are small, and ragged columns have no neighbours
        shares_b = Multicast.B in multicasts and config.ragged is Ragged.NONE
        multicasts = [Multicast.NONE, Multicast.B] if shares_b else [Multicast.NONE]
    k_blocks = min(ceil_div(product.k, config.block_k) for product in problem.products)
    share = 0.5 + 0.5 / max(down, across) if problem.mirrors else 1  # a triangle's, with its diagonal
    room = target.sms / (problem.batches * down * across * share)  # how many splits would run at once

    is_a_long_triangle = problem.mirrors and operand_bytes(problem)[0] > target.l2_bytes
    if (config.method.planes > 1 or is_a_long_triangle) and room < 2 and len(multicasts) > 1:
        multicasts.remove(Multicast.NONE)  # L2 is the limit for these

    tile = tiling.m, config.tile_n
    large = large_multicasts(problem, config, target)
    if workspace_splits:
        most = 0 if tiling.ping_pong else min(k_blocks // _LEAST_K_BLOCKS_IN_WORKSPACE, workspace_splits)
        ways = [(multicast, int(room)) for multicast in multicasts]  # a stored tuned choice can name these
        for multicast in (*multicasts, *(one for one in large if _keeps_busy(one, problem, tile))):
            needed = _clusters_needed(multicast, problem, tile)
            ways.append((multicast, resident_clusters(multicast.size, target) // needed))
        limited = dict.fromkeys((multicast, min(splits, most)) for multicast, splits in ways)
        return [(multicast, SplitK(splits)) for multicast, splits in limited if splits > 1]
    multicasts += [multicast for multicast in large if suits_multicast(multicast, problem, tile, target)]
    if config.method.planes > 1 and room < _MANY_WAVES and {Multicast.A, Multicast.B} <= set(multicasts):
        multicasts.append(Multicast.A_AND_B)  # their tiles are small, so sharing both is worth the unused SMs
    found = [(multicast, NO_SPLIT) for multicast in multicasts]
    for split_k in cluster_splits:
        splits = split_k.splits
        if target.sms <= room * resident_clusters(splits, target) and splits <= k_blocks // _LEAST_K_BLOCKS_IN_CLUSTER:
            found.append((Multicast.NONE, split_k))
    return found


def large_multicasts(problem: Problem, config: WgmmaConfig, target: Target) -> tuple[Multicast, ...]:
    could_be_one_wave = problem.batches * problem.m * problem.n <= target.sms * config.tiling.m * config.tile_n
    return _LARGE_MULTICASTS if config.suits_one_wave and could_be_one_wave else ()


def suits_multicast(multicast: Multicast, problem: Problem, tile: tuple[int, int], target: Target) -> bool:
    """Large clusters leave some SMs unused, and so serve only where all of them run at once."""
    if not _keeps_busy(multicast, problem, tile):
        return False
    filled = _clusters_needed(multicast, problem, tile) / resident_clusters(multicast.size, target)
    return multicast.size <= 2 or is_one_busy_wave(filled)


def is_one_busy_wave(filled: float) -> bool:
    """For a launch that needs this share of the device."""
    return _LEAST_FILLED < filled <= 1


def _keeps_busy(multicast: Multicast, problem: Problem, tile: tuple[int, int]) -> bool:
    down, across = tiles_each_way(problem, tile)
    return down >= _LEAST_BUSY * multicast.b_sharers and across >= _LEAST_BUSY * multicast.a_sharers


def _clusters_needed(multicast: Multicast, problem: Problem, tile: tuple[int, int]) -> int:
    return dense_tile_count(problem, (tile[0] * multicast.b_sharers, tile[1] * multicast.a_sharers))
