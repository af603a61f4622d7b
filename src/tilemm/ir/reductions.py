"""The kinds of reduction: their types, their meaning in NumPy, and their struct in kernels/epilogue/reductions.cuh.

A reduction turns each block of values into a state, which is a tuple of arrays, and merges the states in order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.ir.dtypes import FLOAT32, INT64, UINT64, DType, Kind

State = tuple[Any, ...]
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Reduction:
    cuda: str
    of: Callable[[Any, Axes, int], State]  # a block, the reduced axes, and the position of its first element
    merge: Callable[[State, State], State]  # the earlier state comes first
    finish: Callable[[State], Any] = lambda state: state[0]
    value_type: Callable[[DType], DType] = lambda dtype: dtype.compute
    empty: float | None = None  # the result over no elements, if there is one
    gives_position: bool = False
    state_values: int = 1
    cost: int = 1  # roughly the instructions for one element

    def result_type(self, dtype: DType) -> DType:
        return INT64 if self.gives_position else self.value_type(dtype)

    def state_bytes(self, value_type: DType) -> int:
        return self.state_values * max(4, value_type.size)


def axes_at_once(axes: Axes, ndim: int) -> int:
    """How many of the last of these axes one kernel can reduce: two, and the innermost one beside them."""
    return 3 if ndim - 1 in axes else 2


def _sum_type(dtype: DType) -> DType:
    return dtype.compute if dtype.is_inexact or dtype is UINT64 else INT64


def _float_type(dtype: DType) -> DType:
    return dtype.compute if dtype.kind is Kind.FLOAT else FLOAT32


def _sum(values: Any, axes: Axes) -> Any:
    return values.sum(axes, np.float64 if values.dtype.kind == "f" else values.dtype, keepdims=True)


def _extreme(cuda: str, better: np.ufunc) -> Reduction:
    return Reduction(
        cuda,
        lambda values, axes, _: (better.reduce(values, axes, keepdims=True),),
        lambda a, b: (better(a[0], b[0]),),
    )


def _arg_extreme(cuda: str, find: Callable[..., Any], beats: np.ufunc) -> Reduction:
    def of(values: Any, axes: Axes, first: int) -> State:
        if not axes:
            return values, np.zeros(values.shape, np.int64)
        (axis,) = axes
        position = find(values, axis, keepdims=True)
        return np.take_along_axis(values, position, axis), position + first

    def merge(a: State, b: State) -> State:
        later = beats(b[0], a[0]) | ((b[0] != b[0]) & (a[0] == a[0]))
        return np.where(later, b[0], a[0]), np.where(later, b[1], a[1])

    return Reduction(cuda, of, merge, lambda state: state[1], gives_position=True, state_values=2, cost=5)


def _shift(largest: Any) -> Any:
    return np.where(np.isfinite(largest), largest, 0)  # inf - inf is NaN


def _exponentials(cuda: str, finish: Callable[[State], Any], empty: float) -> Reduction:
    def of(values: Any, axes: Axes, _: int) -> State:
        largest = values.max(axes, keepdims=True)
        return largest, _sum(np.exp(values - _shift(largest)), axes)

    def merge(a: State, b: State) -> State:
        largest = np.maximum(a[0], b[0])
        by = _shift(largest).astype(np.float64)
        return largest, a[1] * np.exp(a[0] - by) + b[1] * np.exp(b[0] - by)

    return Reduction(cuda, of, merge, finish, _float_type, empty, state_values=2, cost=7)


def _spread() -> Reduction:
    def of(values: Any, axes: Axes, _: int) -> State:
        count = _sum(np.ones(values.shape), axes)
        mean = _sum(values, axes) / count
        return count, mean, _sum((values - mean) ** 2, axes)

    def merge(a: State, b: State) -> State:
        count, gap = a[0] + b[0], b[1] - a[1]
        return count, a[1] + gap * (b[0] / count), a[2] + b[2] + gap * gap * (a[0] * b[0] / count)

    return Reduction("Spread", of, merge, lambda state: state[2], _float_type, 0, state_values=4, cost=7)


REDUCTIONS = {
    "sum": Reduction(
        "Sum",
        lambda values, axes, _: (_sum(values, axes),),
        lambda a, b: (a[0] + b[0],),
        value_type=_sum_type,
        empty=0,
    ),
    "max": _extreme("Max", np.maximum),
    "min": _extreme("Min", np.minimum),
    "argmax": _arg_extreme("Argmax", np.argmax, np.greater),
    "argmin": _arg_extreme("Argmin", np.argmin, np.less),
    "logsumexp": _exponentials("LogSumExp", lambda state: _shift(state[0]) + np.log(state[1]), -np.inf),
    # Softmax's divisor, the sum of exp(x - max x), in the same pass as that maximum.
    "exp_sum": _exponentials("SumExp", lambda state: state[1] + (state[0] - state[0]), 0),
    # The sum of the squared distances from the mean, in one pass.
    "spread": _spread(),
}
