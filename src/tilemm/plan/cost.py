"""Predicts the time of a Hopper schedule."""

from __future__ import annotations

from tilemm.kernels.kernel import ceil_div
from tilemm.plan.candidates import Candidate
from tilemm.plan.hopper import Cluster
from tilemm.plan.target import Target


def predict(candidate: Candidate, target: Target) -> float:
    choice, problem, tiling = candidate.choice, candidate.problem, candidate.choice.tiling
    rows, columns = choice.cluster_tile
    units = problem.batches * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    units *= choice.slices if choice.through_workspace else 1
    waves = ceil_div(units, max(1, target.sms // choice.cluster_size))
    blocks = ceil_div(ceil_div(problem.k, 64), choice.slices)
    lines = tiling.m / (1 + (choice.cluster is Cluster.SHARE_A)) + tiling.n / (1 + (choice.cluster is Cluster.SHARE_B))
    block = max(tiling.m * tiling.n / 32, lines * 128 / 35) + lines * 0.2
    finish = tiling.m * tiling.n * (4 + candidate.traits.epilogue.cost) / 128
    tiles = waves * max(blocks * block, finish) + 2 * finish if tiling.ping_pong else waves * (blocks * block + finish)
    return 2 + tiles / 1700 + 2.5 * choice.through_workspace + 0.7 * (choice.cluster_size > 1)
