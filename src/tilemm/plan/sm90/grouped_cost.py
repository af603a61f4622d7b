"""Adapts the cost model, whose rates were fitted to dense products, to grouped ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.fusion.chain import Ragged
from tilemm.kernels.sm90.tiling import GROUP_ROWS
from tilemm.plan.sm90.candidates import Candidate
from tilemm.plan.sm90.schedules import Multicast
from tilemm.plan.sm90.work import Work

# For tall groups, from races of 30 products with sizes typical of mixtures.
_DRIFTING, _DRIFTS_FROM = 1.02, 24  # ping-pong, with at least so many k-blocks
_TWO_TILES_HIGH = 1.02  # a cluster that shares B wastes more at a group's end
# For the others, so that the schedules win that were measured in suite `experts`.
_MULTICAST = 1.06  # it saves less where tiles end unevenly
_EXPOSED_SEARCH = 1.06  # only ping-pong hides the search for the next group
_STARVED_GATHER = 1.25  # with the fewest registers, a loader waits for each copy's address in turn


def adapted(work: Work, candidates: Sequence[Candidate]) -> tuple[Work, NDArray[Any]]:
    """The work as groups do it, and a factor for each schedule's time."""
    if not _has_tall_groups(candidates[0]):
        return work, np.array(list(map(_factor, candidates)))
    shares_b = np.array([candidate.schedule.multicast is Multicast.B for candidate in candidates])
    drifts = work.ping_pong * (work.k_blocks >= _DRIFTS_FROM)
    # Neighbours are soon out of step, so only multicast merges their requests.
    return work._replace(neighbours_lines=0, next_clusters_lines=0), _DRIFTING**drifts * _TWO_TILES_HIGH**shares_b


def _has_tall_groups(candidate: Candidate) -> bool:
    """Of rows that TMA loads."""
    problem, config = candidate.problem, candidate.config
    is_tall = problem.m > GROUP_ROWS * problem.group_count
    return config.ragged is Ragged.ROWS and config.gathered_side is None and is_tall


def _factor(candidate: Candidate) -> float:
    config = candidate.config
    factor = 1 if candidate.schedule.multicast is Multicast.NONE else _MULTICAST
    if config.gathered_side is None:
        return factor if config.tiling.ping_pong else factor * _EXPOSED_SEARCH
    return factor * _STARVED_GATHER if config.producers_have_the_least else factor
