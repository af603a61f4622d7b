"""Cuts a problem whose reductions would have too many partials into pieces, along axes that they do not reduce."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tilemm.fusion.loops import Loop, every_window
from tilemm.fusion.windows import halved
from tilemm.ir.reductions import REDUCTIONS
from tilemm.kernels.kernel import ceil_div
from tilemm.plan.problem import Merging, Problem, Problemlike
from tilemm.plan.tensors import Tensor

PARTIAL_BYTES = 160 << 20  # with the chunks of fusion/squares.py, 256 MiB
_OPERAND_MULTIPLE = 2  # partials within so many times the operands stay whole, as do a language model's loss's
_SMALLEST_PART = (1, 1, 4, 32)  # that any kernel reduces to one partial
_ROWS, _COLUMNS = 2, 3


def in_pieces(problem: Problem, workspace_of: Callable[[Problem], int], loop: Loop) -> Iterator[Problem]:
    """The kernel decides how many partials there are, so `workspace_of` plans a problem, and gives its bytes."""
    most = _most_bytes(problem)
    if most <= PARTIAL_BYTES or problem.groups or problem.scatters or problem.is_coded or problem.stream:
        yield problem
        return
    free = [axis for axis in range(4) if problem.sizes[axis] > 1 and not any(m.reduced[axis] for m in problem.mergings)]
    room = max(PARTIAL_BYTES, _OPERAND_MULTIPLE * _operand_bytes(problem))
    if most <= room or workspace_of(problem) <= room or not (free or len(problem.mergings) > 1):
        yield problem
    elif len(problem.mergings) > 1:
        for number in range(len(problem.mergings)):
            yield from in_pieces(_with_one_merging(problem, number), workspace_of, loop)
    else:
        yield from _cut(problem, max(free, key=problem.sizes.__getitem__), workspace_of, loop)


def _cut(problem: Problem, axis: int, workspace_of: Callable[[Problem], int], loop: Loop) -> Iterator[Problem]:
    size = step = problem.sizes[axis]
    needed = workspace_of(problem)
    while step > 1 and needed > PARTIAL_BYTES:
        step = halved(step)
        piece = _piece(problem, axis, 0, step)
        needed = min(_most_bytes(piece), workspace_of(piece))
    if problem.iteration is not None:  # samples do not nest
        loop = every_window
    for (window,), iteration in loop((size,), (step,)):
        piece = replace(_piece(problem, axis, window.start, len(window)), iteration=iteration or problem.iteration)
        yield from in_pieces(piece, workspace_of, loop) if needed > PARTIAL_BYTES else (piece,)


def _operand_bytes(problem: Problem) -> int:
    sides = ((x, rows, p.k) for p in problem.products for x, rows in ((p.a, problem.m), (p.b, problem.n)))
    return sum(math.prod(x.own_batch(problem.batch)) * rows * k * x.dtype.size for x, rows, k in sides)


def _most_bytes(problem: Problem) -> int:
    total, formula = 0, problem.formula
    for merging in problem.mergings:
        parts = zip(problem.sizes, _SMALLEST_PART, merging.reduced, strict=True)
        states = math.prod(ceil_div(size, part) if reduced else size for size, part, reduced in parts)
        for step, kind in (formula.reductions[number] for number in merging.reductions):
            total += states * REDUCTIONS[kind].state_bytes(formula.steps[step].dtype.compute)
    return total


def _with_one_merging(problem: Problem, number: int) -> Problem:
    """The first takes the problem's own results along."""
    merging, outputs = problem.mergings[number], range(0 if number else len(problem.results))
    formula, inputs, scalars, used = problem.formula.only(outputs, merging.reductions)
    return replace(
        problem,
        formula=formula,
        inputs=tuple(problem.inputs[n] for n in inputs),
        results=problem.results[: len(outputs)],
        scalars=tuple(problem.scalars[n] for n in scalars),
        products=problem.products if problem.joined and used else tuple(problem.products[n] for n in used),
        joined=problem.joined if used else None,
        pairing=problem.pairing if used else None,
        mergings=(replace(merging, reductions=tuple(range(len(merging.reductions)))),),
        symmetry=(),
    )


def _piece(problem: Problem, axis: int, start: int, size: int) -> Problem:
    def moved(tensor: Tensor, along: int = axis) -> Tensor:
        strides = tuple(0 if size == 1 and own == along else stride for own, stride in enumerate(tensor.strides))
        return tensor._replace(offset=tensor.offset + start * tensor.strides[along], strides=strides, padded=False)

    def cut(whole: Problemlike, **fields: Any) -> Problemlike:
        outer, inner, m, n = (size if own == axis else length for own, length in enumerate(whole.sizes))
        return whole.with_tensors(moved, batch=(outer, inner), m=m, n=n, **fields)

    products = tuple(
        p._replace(a=p.a if axis == _COLUMNS else moved(p.a), b=p.b if axis == _ROWS else moved(p.b, min(axis, _ROWS)))
        for p in problem.products
    )
    mergings: tuple[Merging, ...] = tuple(map(cut, problem.mergings))
    return cut(problem, products=products, mergings=mergings, symmetry=())
