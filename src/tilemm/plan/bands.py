"""Finds a mask of positions around a formula's result, such as a causal one, which lets a kernel skip whole blocks."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilemm.ir.dtypes import BOOL, INT32, INT64
from tilemm.plan.problem import Problem

_FAR = 2**32  # further than any column is from any row
# Each comparison of integers as `sign * (left - right) >= gap`.
_COMPARISONS = {"greater_equal": (1, 0), "greater": (1, 1), "less_equal": (-1, 0), "less": (-1, 1)}


class Diagonals(NamedTuple):
    """The places whose column less their row is within these bounds."""

    lowest: int = -_FAR
    highest: int = _FAR

    def __and__(self, other: Diagonals) -> Diagonals:
        return Diagonals(max(self.lowest, other.lowest), min(self.highest, other.highest))


EVERYWHERE = Diagonals()


def without_band(problem: Problem, fill: float) -> tuple[Problem, Diagonals]:
    """The problem without its mask, and the diagonals outside which that mask gives `fill`."""
    formula, band = problem.formula, EVERYWHERE
    steps, (output,) = formula.steps, formula.outputs

    def is_fill(number: int) -> bool:
        return steps[number].op == "literal" and steps[number].detail == repr(fill)

    while steps[output.step].op == "where":
        condition, if_true, if_false = steps[output.step].args
        if is_fill(if_false):
            inside, own = if_true, _where(problem, condition, holds=True)
        else:
            inside, own = if_false, _where(problem, condition, holds=False) if is_fill(if_true) else None
        if not own:
            break
        band, output = band & own, output._replace(step=inside)
    formula, inputs, scalars, products = replace(formula, outputs=(output,)).only([0], ())
    if not products:
        return problem, EVERYWHERE
    read, numbers = tuple(problem.inputs[n] for n in inputs), tuple(problem.scalars[n] for n in scalars)
    return replace(problem, formula=formula, inputs=read, scalars=numbers), band


def _where(problem: Problem, number: int, holds: bool) -> Diagonals | None:
    """Where this step is true, or else where it is false. None if that is no band."""
    op, args, dtype, _ = problem.formula.steps[number]
    if op == "invert" and dtype is BOOL:
        return _where(problem, args[0], not holds)
    if op == ("bitwise_and" if holds else "bitwise_or") and dtype is BOOL:
        first, second = (_where(problem, arg, holds) for arg in args)
        return first and second and first & second
    if op == "convert" and dtype is BOOL:
        return _where(problem, args[0], holds)
    if op in ("equal", "not_equal") and _constant(problem, args[1]) == 0:
        return _where(problem, args[0], holds == (op == "not_equal"))
    if op == "where":  # as in a triangle of ones
        chosen, other = (_constant(problem, arg) for arg in args[1:])
        is_mask = chosen is not None and other is not None and bool(chosen) != bool(other)
        return _where(problem, args[0], holds == bool(chosen)) if is_mask else None
    if op not in _COMPARISONS or not (difference := _combined(problem, args, -1)):
        return None
    sign, gap = _COMPARISONS[op]
    sign, gap = (sign, gap) if holds else (-sign, 1 - gap)
    row, column, start = (sign * part for part in difference)
    if (row, column) == (-1, 1):
        return Diagonals(lowest=min(max(gap - start, -_FAR), _FAR))
    return Diagonals(highest=min(max(start - gap, -_FAR), _FAR)) if (row, column) == (1, -1) else None


def _constant(problem: Problem, number: int) -> float | None:
    op, args, _, detail = problem.formula.steps[number]
    if op == "convert":
        return value if (value := _constant(problem, args[0])) in (0, 1) else None
    return float({"True": "1", "False": "0"}.get(str(detail), detail)) if op == "literal" else None


def _linear(problem: Problem, number: int) -> tuple[int, ...] | None:
    """An integer step as so many times the row, so many times the column, and a constant."""
    op, args, dtype, detail = problem.formula.steps[number]
    if dtype not in (INT32, INT64):
        return None
    if op == "literal":
        return (0, 0, int(detail)) if abs(int(detail)) < 2**30 else None
    if op == "input":
        tensor = problem.inputs[int(detail)]
        return (*tensor.strides[2:], tensor.offset) if tensor.buffer is None and not any(tensor.strides[:2]) else None
    if op == "convert":
        return _linear(problem, args[0])
    return _combined(problem, args, 1 if op == "add" else -1) if op in ("add", "subtract") else None


def _combined(problem: Problem, args: tuple[int, ...], sign: int) -> tuple[int, ...] | None:
    first, second = (_linear(problem, arg) for arg in args)
    return first and second and tuple(one + sign * other for one, other in zip(first, second, strict=True))
