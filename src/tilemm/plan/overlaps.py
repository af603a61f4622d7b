"""Finds the launches that can start while the one before them still runs, as the products for Q, K and V can.

Their blocks take the SMs that its last wave leaves idle, so that together they run as one launch would.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilemm.plan.launch import PlanBuilder
from tilemm.plan.problem import Problem
from tilemm.plan.tensors import Tensor


def starts_beside_the_last(builder: PlanBuilder, problem: Problem) -> bool:
    """For the launch that is added next. It notes the answer for the one after."""
    running = _running(builder)
    overlaps = _can_overlap(problem, running, builder.workspace_buffer)
    builder.overlapping = [*running, problem] if overlaps else [problem]
    builder.overlapping_end = len(builder.launches) + 1
    return overlaps


def next_starts_beside(builder: PlanBuilder, problem: Problem) -> bool:
    """A forecast, on which only the timing depends."""
    return bool(builder.following and _can_overlap(builder.following, [problem], builder.workspace_buffer))


def has_company(builder: PlanBuilder, problem: Problem) -> bool:
    """Whether it could run beside the launch before, or the one after."""
    return _can_overlap(problem, _running(builder), builder.workspace_buffer) or next_starts_beside(builder, problem)


def _running(builder: PlanBuilder) -> Sequence[Problem]:
    return builder.overlapping if builder.overlapping_end == len(builder.launches) else []


def _can_overlap(problem: Problem, running: Sequence[Problem], workspace: int) -> bool:
    if not running or not all(_is_plain(one, workspace) for one in (problem, *running)):
        return False
    return not any(_touches_results(problem, other) or _touches_results(other, problem) for other in running)


def _is_plain(problem: Problem, workspace: int) -> bool:
    """Buffers say nothing of who shares the workspace, so none of them may write it."""
    return not (problem.mergings or problem.only_if) and all(x.buffer != workspace for x in problem.results)


def _touches_results(problem: Problem, other: Problem) -> bool:
    operands: list[Tensor] = [operand for a, b, _ in problem.products for operand in (a, b)]
    operands += [part for operand in operands if operand.coding for part in operand.coding.parts]
    operands += problem.groups.arrays if problem.groups else []
    touched = {tensor.buffer for tensor in (*operands, *problem.inputs, *problem.results)}
    # An `out` may be the very array that its epilogue reads: see runtime/overlap.py.
    in_place = [one for one in other.inputs if any(one.strides == result.strides for result in other.results)]
    return any(written.buffer in touched - {None} for written in (*other.results, *in_place))
