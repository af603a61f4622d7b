"""Splits K through the workspace: a kernel stores each slice's plain sums, and a second adds them in order."""

from __future__ import annotations

from collections.abc import Callable

from tilemm.fusion.formula import Formula
from tilemm.kernels.kernel import ceil_div
from tilemm.plan.epilogues import add_pointwise
from tilemm.plan.launch import Draft
from tilemm.plan.problem import Problem
from tilemm.plan.tensors import Tensor

_MAX_PARTIALS_BYTES = 48 << 20


def most_slices(problem: Problem) -> int:
    """The slices take the outer batch axis, so that must be free."""
    if problem.batch[0] > 1 or len(problem.formula.sum_types) > 1:
        return 1
    return max(1, _MAX_PARTIALS_BYTES // (_strides(problem)[0] * problem.formula.sum_types[0].size))


def partials_problem(problem: Problem, slices: int, partials: Tensor | None = None) -> Problem:
    """The first half of a split. For ranking, its partial sums need no place."""
    partials = partials or Tensor(0, problem.formula.sum_types[0], 0, _strides(problem))
    formula, sizes = Formula.product_alone(partials.dtype), ((slices, problem.batch[1]), problem.m, problem.n)
    return Problem(*sizes, (), (partials,), formula, (), problem.products, staged_for=problem.staged_for)


def add_in_slices(draft: Draft, problem: Problem, slices: int, add_main: Callable[[Problem], None]) -> None:
    strides = _strides(problem)
    partials = draft.reserve(problem.formula.sum_types[0], slices * strides[0], strides)
    add_main(partials_problem(problem, slices, partials))
    add_pointwise(draft, problem, f"adds the {slices} slices in order, then runs the epilogue", partials, slices)


def _strides(problem: Problem) -> tuple[int, int, int, int]:
    """Row-major for the problem as the user gave it, so that the launch which adds them reads along lines."""
    pitch = ceil_div(problem.n, 4) * 4
    return problem.batch[1] * problem.m * pitch, problem.m * pitch, pitch, 1
