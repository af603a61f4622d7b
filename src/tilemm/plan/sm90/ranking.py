"""Ranks the Hopper schedules of a problem, and bounds how many kernels a changing M can compile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tilemm.errors import OptionError
from tilemm.fusion.chain import Joined
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div
from tilemm.kernels.sm90.config import GROUP_ROWS, Tiling
from tilemm.options import Config
from tilemm.plan.groups import order_of_tiles
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.sm90 import cost
from tilemm.plan.sm90.candidates import Candidate, candidates
from tilemm.plan.sm90.last_wave import shared_wave
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor
from tilemm.plan.triangles import mirrored

_MENU_KERNELS = 9  # with the one that adds splits, and two at most for M = 1, that makes 12
_MENU_ROWS = (8, 24, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096)
_CANNOT_RUN = 100.0  # as a slowdown: worse than any real one
_TIE_SHARPNESS = 8  # so that only the sizes at which a kernel is nearly the best count for it
Binary = tuple[Tiling, bool, bool]


class Ranking(Sequence[Schedule]):
    """The fastest first, by the cost model. The first is from the menu, if one applies.

    Only tuning looks beyond the first, so the schedules that are not on the menu are costed only then.
    """

    def __init__(self, listed: list[Candidate], menu: Container[Binary], target: Target) -> None:
        self._listed, self._menu, self._target = listed, menu, target
        on_menu = [candidate for candidate in listed if _binary(candidate.schedule) in menu]
        times = cost.predict_some(on_menu, target) if on_menu else None
        self._first = self._all[0] if times is None else on_menu[times.argmin()].schedule

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, place: Any) -> Any:
        return self._first if place == 0 else self._all[place]

    @cached_property
    def _all(self) -> list[Schedule]:
        order = np.argsort(cost.predict(self._listed, self._target), kind="stable")
        schedules = [self._listed[number].schedule for number in order.tolist()]
        first = next((i for i, schedule in enumerate(schedules) if _binary(schedule) in self._menu), 0)
        return [schedules.pop(first), *schedules]


def ranked(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> Sequence[Schedule]:
    return _ranked(_with_rounded_m(_placeless(problem)), target, pinned, batch_invariant)


@lru_cache(maxsize=1024)
def _ranked(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> Ranking:
    listed = candidates(problem, target, pinned, batch_invariant)
    has_menu = 1 < problem.m <= _MENU_ROWS[-1] and not (pinned.tile or problem.groups or mirrored(problem))
    return Ranking(listed, _menu(_with_any_m(problem), target, pinned, batch_invariant) if has_menu else (), target)


def sharing_the_last_wave(
    problem: Problem, target: Target, pinned: Config, batch_invariant: bool
) -> Sequence[Schedule]:
    """The most promising first. The cost model is not fitted to these, so only tuning chooses them."""
    return () if batch_invariant else _sharing_the_last_wave(_placeless(problem), target, pinned)


@lru_cache(maxsize=1024)
def _sharing_the_last_wave(problem: Problem, target: Target, pinned: Config) -> Sequence[Schedule]:
    listed, times = candidates(problem, target, pinned, False), {}
    for (schedule, seen, _, config), time in zip(listed, cost.predict(listed, target).tolist(), strict=True):
        _, tiles = order_of_tiles(seen, schedule.cluster_tile(config))
        if wave := shared_wave(seen, schedule, config, tiles, target):
            times[schedule._replace(shares_last_wave=True)] = time * (1 - wave.saved_share)
    return tuple(sorted(times, key=times.__getitem__))


def _binary(schedule: Schedule) -> Binary:
    """What needs a kernel of its own. The rest of a schedule is made at launch."""
    return schedule.tiling, schedule.swap, schedule.split_k.through_workspace


@lru_cache(maxsize=256)
def _menu(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> set[Binary]:
    """The few kernels that together serve every M best. A model's weights stay, while its M changes at each call."""
    slowdowns: dict[Binary, list[float]] = defaultdict(lambda: [_CANNOT_RUN] * len(_MENU_ROWS))
    for column, m in enumerate(_MENU_ROWS):
        try:
            listed = candidates(_with_m(problem, m), target, pinned, batch_invariant)
        except OptionError:  # the pinned stages fit only the tiles of another M
            continue
        predicted = cost.predict(listed, target)
        for candidate, slowdown in zip(listed, (predicted / predicted.min()).tolist(), strict=True):
            row = slowdowns[_binary(candidate.schedule)]
            row[column] = min(row[column], slowdown)
    binaries, table = list(slowdowns), np.array(list(slowdowns.values()))
    while len(binaries) > _MENU_KERNELS:  # drop the one that is missed least; of equals, the one that is worst overall
        best, second = np.sort(table, axis=0)[:2]
        without_each = np.sum(np.where(table == best, second, best), axis=1)
        dropped = np.lexsort(((table**-_TIE_SHARPNESS).sum(axis=1), without_each))[0]
        del binaries[dropped]
        table = np.delete(table, dropped, axis=0)
    return set(binaries)


def _placeless(problem: Problem) -> Problem:
    """For ranking only: it leaves out the tensors of the finishing launches."""
    # Operands that differ must still differ, or two products would seem to share one, in either orientation.
    numbers = {x: number for number, x in enumerate(x for a, b, _ in problem.products for x in (a, b))}
    products = tuple(Operands(_anywhere(a, numbers[a]), _anywhere(b, numbers[b]), k) for a, b, k in problem.products)
    mergings = tuple(replace(merging, inputs=(), results=(), scalars=()) for merging in problem.mergings)
    joined = problem.joined and Joined(problem.joined.scale and 0)
    fields = {
        "products": products,
        "mergings": mergings,
        "groups": problem.groups and problem.groups.changed(_anywhere),
    }
    return problem.with_tensors(_anywhere, **fields, scalars=(), joined=joined)


def _anywhere(tensor: Tensor, buffer: int = 0) -> Tensor:
    """Only the alignment of its place matters, so the chunks and the layers of a chain share one ranking."""
    buffer_or_none = None if tensor.buffer is None else buffer
    coding = tensor.coding and tensor.coding._replace(parts=tuple(map(_anywhere, tensor.coding.parts)))
    return tensor._replace(buffer=buffer_or_none, offset=tensor.offset % VECTOR_BYTES, coding=coding)


def _with_m(problem: Problem, m: int) -> Problem:
    mergings = tuple(merging if merging.reduced[2] else replace(merging, m=m) for merging in problem.mergings)
    return replace(problem, m=m, mergings=mergings)


def _with_rounded_m(problem: Problem) -> Problem:
    """Heights that need the same tiles share a ranking, which is most of the time that a new M takes."""
    # Few rows may be swapped, and the kernel then depends on M's alignment. A square may be symmetric.
    if problem.m <= 2 * GROUP_ROWS or problem.m == problem.n:
        return problem
    rounded = ceil_div(problem.m, GROUP_ROWS) * GROUP_ROWS
    return problem if rounded == problem.n else _with_m(problem, rounded)


def _with_any_m(problem: Problem) -> Problem:
    """The problem without what depends on its M, so that the menu does not depend on which M came first."""

    def plain(tensor: Tensor) -> Tensor:
        outer, inner, row, column = tensor.strides
        long = _MENU_ROWS[-1] ** 2
        column = long + column % VECTOR_BYTES if row == 1 and column > 1 else column
        outer, inner = (stride and long + stride % VECTOR_BYTES for stride in (outer, inner))
        return tensor._replace(strides=(outer, inner, row, column))

    products = tuple(Operands(plain(a), b, k) for a, b, k in problem.products)
    return _with_m(problem.with_tensors(plain, products=products), 0)
