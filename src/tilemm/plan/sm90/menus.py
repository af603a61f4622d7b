"""The few kernels that serve a problem at every M up to 4096. The weights stay, while M changes at each call."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tilemm.errors import OptionError
from tilemm.kernels.kernel import VECTOR_BYTES, round_up
from tilemm.kernels.sm90.tiling import N_STEP
from tilemm.options import Config
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.sm90 import cost
from tilemm.plan.sm90.candidates import Candidate, Shortlist, candidates
from tilemm.plan.sm90.schedules import Binary
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor
from tilemm.plan.triangles import mirrored

_KERNELS = 13  # with the one that adds splits, and two at most for M = 1, that makes 16
_MOST_ROWS = 4096
# From where the kernels differ the most, four for each doubling.
_PROBED_ROWS = (8, 24, 48, 80, *(round_up(int(128 * 2 ** (step / 4)), N_STEP) for step in range(21)))
# Zones gain only at the few heights that fill one wave, and would push out kernels that serve many.
_PROBED = Shortlist(skips_small_tiles=True, starts_early=True)
_CANNOT_RUN = 100.0  # as a slowdown: worse than any real one
_TIE_SHARPNESS = 8  # so that only the sizes at which a kernel is nearly the best count for it


def menu_of(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> frozenset[Binary] | None:
    """None where any kernel may be chosen."""
    if not 1 < problem.m <= _MOST_ROWS or pinned.tile or problem.groups or problem.method.decodes or mirrored(problem):
        return None
    return _menu(_with_any_m(problem), target, pinned, batch_invariant)


@lru_cache(maxsize=256)
def _menu(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> frozenset[Binary]:
    slowdowns: dict[Binary, list[float]] = defaultdict(lambda: [_CANNOT_RUN] * len(_PROBED_ROWS))
    probes: list[tuple[int, Candidate]] = []
    for column, m in enumerate(_PROBED_ROWS):
        with suppress(OptionError):  # the pinned stages fit only the tiles of another M
            listed = candidates(with_m(problem, m), target, pinned, batch_invariant, _PROBED)
            probes += [(column, candidate) for candidate in listed]
    times = cost.predict([candidate for _, candidate in probes], target).tolist() if probes else []
    fastest = [math.inf] * len(_PROBED_ROWS)
    for time, (column, _) in zip(times, probes, strict=True):
        fastest[column] = min(fastest[column], time)
    for time, (column, candidate) in zip(times, probes, strict=True):
        row = slowdowns[candidate.schedule.binary]
        row[column] = min(row[column], time / fastest[column])
    return _best_few(slowdowns)


def _best_few(slowdowns: dict[Binary, list[float]]) -> frozenset[Binary]:
    """Each kernel has its time over the fastest one's, at each probed M."""
    binaries, table = list(slowdowns), np.array(list(slowdowns.values()))
    while len(binaries) > _KERNELS:  # drop the one that is missed least; of equals, the one that is worst overall
        best, second = np.sort(table, axis=0)[:2]
        without_each = np.sum(np.where(table == best, second, best), axis=1)
        dropped = np.lexsort(((table**-_TIE_SHARPNESS).sum(axis=1), without_each))[0]
        del binaries[dropped]
        table = np.delete(table, dropped, axis=0)
    return frozenset(binaries)


def with_m(problem: Problem, m: int) -> Problem:
    mergings = tuple(merging if merging.reduced[2] else replace(merging, m=m) for merging in problem.mergings)
    return replace(problem, m=m, mergings=mergings)


def _with_any_m(problem: Problem) -> Problem:
    """The problem without what depends on its M, so that the menu does not depend on which M came first."""

    def plain(tensor: Tensor) -> Tensor:
        """Strides that can grow with M keep only their alignment."""
        outer, inner, row, column = tensor.strides
        long = _MOST_ROWS**2
        column = long + column % VECTOR_BYTES if row == 1 and column > 1 else column
        outer, inner = (stride and long + stride % VECTOR_BYTES for stride in (outer, inner))
        return tensor._replace(strides=(outer, inner, row, column))

    products = tuple(Operands(plain(a), b, k) for a, b, k in problem.products)
    return with_m(problem.with_tensors(plain, products=products), 0)
