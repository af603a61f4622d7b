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

_LEAST_K_BLOCKS_IN_CLUSTER, _LEAST_K_BLOCKS_IN_WORKSPACE = 2, 4  # of one split, to pay for adding it
_LEAST_FILLED = 0.5  # of the device. With fewer blocks L2 is no limit, and large clusters gain nothing.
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

    if workspace_splits:
        splits = min(int(room), k_blocks // _LEAST_K_BLOCKS_IN_WORKSPACE, workspace_splits)
        return [(multicast, SplitK(splits)) for multicast in multicasts] if splits > 1 and not tiling.ping_pong else []
    if config.suits_one_wave:
        tile_sizes = tiling.m, config.tile_n
        multicasts += [one for one in Multicast if one.size > 2 and suits_multicast(one, problem, tile_sizes, target)]
    found = [(multicast, NO_SPLIT) for multicast in multicasts]
    for split_k in cluster_splits:
        splits = split_k.splits
        if target.sms <= room * resident_clusters(splits, target) and splits <= k_blocks // _LEAST_K_BLOCKS_IN_CLUSTER:
            found.append((Multicast.NONE, split_k))
    return found


def suits_multicast(multicast: Multicast, problem: Problem, tile: tuple[int, int], target: Target) -> bool:
    """Large clusters leave some SMs unused, and so serve only where all of them run at once."""
    down, across = ceil_div(problem.m, tile[0]), ceil_div(problem.n, tile[1])
    if down < _LEAST_BUSY * multicast.b_sharers or across < _LEAST_BUSY * multicast.a_sharers:
        return False
    clusters = problem.batches * ceil_div(down, multicast.b_sharers) * ceil_div(across, multicast.a_sharers)
    return multicast.size <= 2 or _LEAST_FILLED < clusters / resident_clusters(multicast.size, target) <= 1
