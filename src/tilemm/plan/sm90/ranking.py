"""Ranks the Hopper schedules of a problem, and bounds how many kernels a changing M can compile."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from tilemm.errors import OptionError
from tilemm.fusion.chain import Joined
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.kernels.sm90.config import Tiling
from tilemm.options import Config
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.sm90 import cost
from tilemm.plan.sm90.candidates import candidates
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor

_MENU_KERNELS = 9  # with the one that adds splits, and two at most for M = 1, that makes 12
_MENU_ROWS = (8, 24, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096)
_CANNOT_RUN = 100.0  # as a slowdown: worse than any real one
_TIE_SHARPNESS = 8  # so that only the sizes at which a kernel is nearly the best count for it
Binary = tuple[Tiling, bool, bool]


def ranked(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> list[Schedule]:
    """The fastest first, by the cost model. The first is from the menu, if one applies."""
    return list(_ranked(_placeless(problem), target, pinned, batch_invariant))


@lru_cache(maxsize=256)
def _ranked(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> list[Schedule]:
    listed = candidates(problem, target, pinned, batch_invariant)
    schedules = [listed[number].schedule for number in np.argsort(cost.predict(listed, target), kind="stable")]
    if 1 < problem.m <= _MENU_ROWS[-1] and not pinned.tile:
        menu = _menu(_with_any_m(problem), target, pinned, batch_invariant)
        schedules.insert(
            0, schedules.pop(next((i for i, schedule in enumerate(schedules) if _binary(schedule) in menu), 0))
        )
    return schedules


def _binary(schedule: Schedule) -> Binary:
    """What needs a kernel of its own. The rest of a schedule is made at launch."""
    return schedule.tiling, schedule.swap, schedule.split_k.through_workspace


@lru_cache(maxsize=256)
def _menu(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> set[Binary]:
    """The few kernels that together serve every M best. A model's weights stay, while its M changes at each call."""
    times: dict[Binary, np.ndarray] = {}
    for column, m in enumerate(_MENU_ROWS):
        try:
            listed = candidates(_with_m(problem, m), target, pinned, batch_invariant)
        except OptionError:  # the pinned stages fit only the tiles of another M
            continue
        predicted = cost.predict(listed, target)
        for candidate, slowdown in zip(listed, predicted / predicted.min(), strict=True):
            row = times.setdefault(_binary(candidate.schedule), np.full(len(_MENU_ROWS), _CANNOT_RUN))
            row[column] = min(row[column], slowdown)
    binaries, table = list(times), np.array(list(times.values()))
    kept = list(range(len(binaries)))
    while len(kept) > _MENU_KERNELS:  # drop the one that is missed least; of equals, the one that is worst overall
        kept.remove(
            min(
                kept,
                key=lambda i: (
                    table[[j for j in kept if j != i]].min(axis=0).sum(),
                    np.sum(table[i] ** -_TIE_SHARPNESS),
                ),
            )
        )
    return {binaries[i] for i in kept}


def _placeless(problem: Problem) -> Problem:
    """For ranking only: it leaves out the tensors of the finishing launches."""
    # Operands that differ must still differ, or two products would seem to share one, in either orientation.
    numbers = {x: number for number, x in enumerate(x for a, b, _ in problem.products for x in (a, b))}
    products = tuple(Operands(_anywhere(a, numbers[a]), _anywhere(b, numbers[b]), k) for a, b, k in problem.products)
    mergings = tuple(replace(merging, inputs=(), results=(), scalars=()) for merging in problem.mergings)
    joined = problem.joined and Joined(problem.joined.scale and 0)
    return replace(problem.with_tensors(_anywhere), products=products, mergings=mergings, scalars=(), joined=joined)


def _anywhere(tensor: Tensor, buffer: int = 0) -> Tensor:
    """Only the alignment of its place matters, so the chunks and the layers of a chain share one ranking."""
    return replace(tensor, buffer=None if tensor.buffer is None else buffer, offset=tensor.offset % VECTOR_BYTES)


def _with_m(problem: Problem, m: int) -> Problem:
    mergings = tuple(merging if merging.reduced[2] else replace(merging, m=m) for merging in problem.mergings)
    return replace(problem, m=m, mergings=mergings)


def _with_any_m(problem: Problem) -> Problem:
    """The problem without what depends on its M, so that the menu does not depend on which M came first."""

    def plain(tensor: Tensor) -> Tensor:
        outer, inner, row, column = tensor.strides
        long = _MENU_ROWS[-1] ** 2
        column = long + column % VECTOR_BYTES if row == 1 and column > 1 else column
        outer, inner = (stride and long + stride % VECTOR_BYTES for stride in (outer, inner))
        return replace(tensor, strides=(outer, inner, row, column))

    products = tuple(Operands(plain(a), b, k) for a, b, k in problem.products)
    return _with_m(replace(problem.with_tensors(plain), products=products), 0)
