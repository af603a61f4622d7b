"""Interprets formulas by the NumPy meanings of the op table and of the reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.backends.cpu.blocks import Block, view_of
from tilemm.fusion.formula import Formula
from tilemm.fusion.pairings import Pairing
from tilemm.ir.dtypes import BOOL, DType, Kind
from tilemm.ir.ops import OPS
from tilemm.ir.primitives.gathers import is_inside
from tilemm.ir.reductions import REDUCTIONS, State
from tilemm.ir.rounding import convert
from tilemm.plan.problem import Elementwise, Merging
from tilemm.plan.tensors import Tensor


class BoundFormula:
    """A formula, on the memory of one call."""

    def __init__(self, problem: Elementwise, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        self._formula, self._scalars = problem.formula, [scalars[number] for number in problem.scalars]
        self._inputs = [(tensor, view_of(tensor, problem.sizes, addresses)) for tensor in problem.inputs]
        self._results = [view_of(tensor, problem.sizes, addresses) for tensor in problem.results]

    def run(self, part: Block, accumulators: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Stores this part of the results, and returns the values that are to be reduced."""
        formula = self._formula
        values = evaluate(
            formula, accumulators, [_read(tensor, view, part) for tensor, view in self._inputs], self._scalars
        )
        for result, output in zip(self._results, formula.outputs, strict=True):
            result[part] = convert(values[output.step], output.dtype)
        return [values[reduction.step] for reduction in formula.reductions]


class RunningReduction:
    """One reduction's states so far. Parts must come in the order of their positions."""

    def __init__(self, kind: str, merging: Merging) -> None:
        self._kind, self._sizes = REDUCTIONS[kind], merging.sizes
        self._axes = tuple(axis for axis in range(4) if merging.reduced[axis])
        self._states: State = ()

    def add(self, part: Block, values: NDArray[Any]) -> None:
        # NumPy's order of summing follows the layout.
        values = np.ascontiguousarray(np.broadcast_to(values, [cut.stop - cut.start for cut in part]))
        first = sum(part[axis].start for axis in self._axes)
        state = self._kind.of(values, self._axes, first)
        kept = tuple(slice(None) if axis in self._axes else cut for axis, cut in enumerate(part))
        self._states = self._states or tuple(np.empty(self._sizes, array.dtype) for array in state)
        if first:
            state = self._kind.merge(tuple(array[kept] for array in self._states), state)
        for array, merged in zip(self._states, state, strict=True):
            array[kept] = merged

    def finish(self) -> Any:
        return self._kind.finish(self._states)


def evaluate(
    formula: Formula, accumulators: Sequence[Any], inputs: Sequence[NDArray[Any]], scalars: Sequence[Any]
) -> dict[int, NDArray[Any]]:
    last_use = {arg: position for position, step in enumerate(formula.steps) for arg in step.args}
    last_use |= {step: len(formula.steps) for step, _ in (*formula.outputs, *formula.reductions)}
    given = {"product": accumulators, "reduced": accumulators, "input": inputs, "scalar": scalars}
    values: dict[int, Any] = {}
    for position, step in enumerate(formula.steps):
        args = [values[arg] for arg in step.args]
        value: Any
        if step.op in given:
            value = given[step.op][int(step.detail)]
        elif step.op == "gather":
            value = _gathered(inputs[int(step.detail)], args[0], step.dtype)
        elif step.op == "literal":
            value = step.detail == "True" if step.dtype is BOOL else step.dtype.numpy.type(step.detail)
        else:
            value = convert(args[0], step.dtype) if step.op == "convert" else OPS[step.op].numpy(*args)
        values[position] = np.atleast_1d(np.asarray(value, step.dtype.compute.numpy))
        for arg in set(step.args):
            if last_use[arg] == position:
                del values[arg]
    return values


def _gathered(table: NDArray[Any], indices: NDArray[Any], dtype: DType) -> Any:
    """The table's last axis is the indexed one."""
    missing, inside = np.nan if dtype.kind is Kind.FLOAT else 0, is_inside(indices, table.shape[-1])
    if not table.shape[-1]:
        return missing
    if inside.all():
        return _taken(table, indices).astype(dtype.numpy, copy=False)
    return np.where(inside, _taken(table, np.where(inside, indices, 0)).astype(dtype.numpy), dtype.numpy.type(missing))


def _taken(table: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """`take` is far quicker than `take_along_axis`. It serves if all share the table, or all rows the indices."""
    if table.size == table.shape[-1]:
        return table.reshape(-1)[indices]  # type: ignore[no-any-return]
    if indices.size == indices.shape[-1] and table.shape[-2] == 1:
        return np.take(table[..., 0, :], indices.reshape(-1), -1)
    return np.take_along_axis(table, indices.reshape((1,) * (4 - indices.ndim) + (*indices.shape, 1)), -1)[..., 0]


def _read(tensor: Tensor, view: NDArray[Any], part: Block) -> NDArray[Any]:
    """An input's values, with size 1 along the axes where they repeat, so that no work repeats."""
    part = tuple(cut if stride else slice(0, 1) for cut, stride in zip(part, tensor.strides, strict=True))
    if tensor.buffer is not None:
        return view[part]
    steps = zip(np.ogrid[part], tensor.strides, strict=True)
    return np.asarray(tensor.offset + sum(index * stride for index, stride in steps))


def paired(a: NDArray[Any], b: NDArray[Any], pairing: Pairing) -> NDArray[Any]:
    """The terms join in their order, as in the kernel."""
    so_far: list[NDArray[Any]] = []
    for k in range(a.shape[3]):
        formula = pairing.inner_step if k else pairing.term
        values = evaluate(formula, [a[..., k, None], b[..., None, :, k]], so_far, ())
        so_far = [values[formula.outputs[0].step]]
    return so_far[0]
