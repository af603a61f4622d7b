"""Ranks the Hopper schedules of a problem by the cost model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from tilemm.fusion.chain import Joined
from tilemm.kernels.kernel import VECTOR_BYTES, round_up
from tilemm.kernels.sm90.tiling import GROUP_ROWS, N_STEP
from tilemm.options import Config
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.sm90 import cost
from tilemm.plan.sm90.candidates import Shortlist, candidates
from tilemm.plan.sm90.menus import menu_of, with_m
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor


class Ranking(Sequence[Schedule]):
    """The fastest first. The first is from the menu, if one applies.

    Only tuning looks beyond the first, so the schedules that are not on the menu are listed only then.
    """

    def __init__(self, problem: Problem, target: Target, pinned: Config, batch_invariant: bool, early: bool) -> None:
        self._target, self._listed = target, partial(candidates, problem, target, pinned, batch_invariant)
        menu = menu_of(problem, target, pinned, batch_invariant)
        on_menu = self._listed(Shortlist(menu, skips_small_tiles=True, starts_early=early))
        times = cost.predict(on_menu, target)
        self._first, self.microseconds = on_menu[times.argmin()].schedule, float(times.min())

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, place: Any) -> Any:
        return self._first if place == 0 else self._all[place]

    @cached_property
    def _all(self) -> list[Schedule]:
        listed = self._listed()
        order = np.argsort(cost.predict(listed, self._target), kind="stable").tolist()
        return list(dict.fromkeys([self._first, *(listed[number].schedule for number in order)]))


_ranking = lru_cache(maxsize=1024)(Ranking)


def ranked(problem: Problem, target: Target, pinned: Config, batch_invariant: bool, early: bool = False) -> Ranking:
    """With `early`, the first is one that starts early. The cost model cannot see what it gains beside another."""
    return _ranking(_with_rounded_m(_placeless(problem)), target, pinned, batch_invariant, early)


def _placeless(problem: Problem) -> Problem:
    """For ranking only: it leaves out the tensors of the finishing launches."""
    # Operands that differ must still differ, or two products would seem to share one, in either orientation.
    numbers = {x: number for number, x in enumerate(x for a, b, _ in problem.products for x in (a, b))}
    products = tuple(Operands(_anywhere(a, numbers[a]), _anywhere(b, numbers[b]), k) for a, b, k in problem.products)
    mergings = tuple(replace(merging, inputs=(), results=(), scalars=()) for merging in problem.mergings)
    joined = problem.joined and Joined(None if problem.joined.scale is None else 0)
    groups = problem.groups and problem.groups.changed(_anywhere)
    return problem.with_tensors(
        _anywhere, products=products, mergings=mergings, groups=groups, scalars=(), joined=joined
    )


def _anywhere(tensor: Tensor, buffer: int = 0) -> Tensor:
    """Only the alignment of its place matters, so the chunks and the layers of a chain share one ranking."""
    buffer_or_none = None if tensor.buffer is None else buffer
    coding = tensor.coding and tensor.coding._replace(parts=tuple(map(_anywhere, tensor.coding.parts)))
    return tensor._replace(buffer=buffer_or_none, offset=tensor.offset % VECTOR_BYTES, coding=coding)


def _with_rounded_m(problem: Problem) -> Problem:
    """Heights that need the same tiles share a ranking, which is most of the time that a new M takes."""
    # Few rows may be swapped, and the kernel then depends on M's alignment. A square may be symmetric.
    if problem.m <= 2 * GROUP_ROWS or problem.m == problem.n:
        return problem
    rounded = round_up(problem.m, N_STEP)
    return problem if rounded == problem.n else with_m(problem, rounded)
