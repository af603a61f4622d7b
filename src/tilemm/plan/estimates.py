"""The microseconds that a chain will take on Hopper, for whoever must choose between it and something else."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilemm.fusion.chain import Chain
from tilemm.fusion.loops import every_window
from tilemm.options import Options
from tilemm.plan.folding import fold
from tilemm.plan.planner import fitted, plan
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.ranking import Ranking
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.target import Target
from tilemm.plan.tensors import Layout

BYTES_A_MICROSECOND = 2.8e6  # that a pass over memory moves on an H100
SHORTEST_KERNEL = 2.0  # microseconds
_SAVED_BY_OVERLAP = 1.5  # of a launch's start and end
_COPIES = ("realign", "repack", "expand")


def microseconds(chain: Chain, layouts: Sequence[Layout], target: Target, options: Options) -> float | None:
    """None if a product would run on a kernel that has no cost model."""
    times = []

    def timing_the_choice(problem: Problem, ranked: Sequence[Schedule]) -> tuple[Schedule, str]:
        assert isinstance(ranked, Ranking)
        times.append(SHORTEST_KERNEL if problem.only_if else ranked.microseconds)  # which is rarely needed
        return ranked[0], ""

    planned = plan(chain, layouts, target, options, timing_the_choice, every_window)
    problems = [problem for problem, _ in fold(fitted(chain, layouts, target, options), layouts)]
    passes = [problem for problem in problems if problem.scatters or not problem.products]
    if len(times) + len(passes) < len(problems):
        return None
    moved = sum(map(_bytes_moved, passes))
    if any(launch.kernel.config.family in _COPIES for launch in planned.launches):
        moved += 2 * planned.workspace_bytes
    overlapped = sum(launch.overlaps_previous for launch in planned.launches) * _SAVED_BY_OVERLAP
    starts = (len(planned.launches) - len(times)) * SHORTEST_KERNEL - overlapped
    return sum(times) + moved / BYTES_A_MICROSECOND + starts


def _bytes_moved(problem: Problem) -> int:
    return sum(
        tensor.dtype.size * math.prod(size for size, step in zip(problem.sizes, tensor.strides, strict=True) if step)
        for tensor in (*problem.inputs, *problem.results)
        if tensor.buffer is not None
    )
