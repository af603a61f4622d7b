"""Arithmetic on values that come with the error that they may have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilemm.ir.dtypes import BOOL, DType, Kind
from tilemm.ir.primitives import Reduce, Scatter, Take, Top
from tilemm.ir.reductions import REDUCTIONS
from tilemm.ir.rounding import convert
from tilemm.testing import accuracy

STEP_ULPS = 4  # of the compute type, for one op


class Bounded(NamedTuple):
    value: Any
    error: Any = 0.0


def saturated(values: Any, dtype: DType) -> Any:
    if dtype.kind is not Kind.FLOAT or dtype.size > 1:
        return values
    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    return np.clip(values, -largest, largest)


def converted(given: Bounded, dtype: DType, rounds: bool = True) -> Bounded:
    value = np.asarray(given.value)
    if dtype.kind is not Kind.FLOAT:
        return carried(lambda x: convert(x, dtype), [Bounded(value, given.error)])
    value = saturated(value.astype(np.float64), dtype)
    exact = (given.error == 0) & (convert(value, dtype) == value)
    rounding = np.where(exact, 0, accuracy.ulp(np.abs(value) + given.error, dtype.numpy) / 2)
    return Bounded(value, given.error + rounding if rounds else given.error)


def overflowed(given: Bounded, dtype: DType) -> Bounded:
    """Beyond the type's range a value is infinite, and near the edge it may be. float8 saturates instead."""
    if dtype.size == 1:
        return given
    size, largest = np.abs(given.value), float(ml_dtypes.finfo(dtype.numpy).max)
    surely = (size - given.error > largest) | np.isinf(size)
    error = np.where(surely, 0, np.where(size + given.error > largest, np.inf, given.error))
    return Bounded(np.where(surely, np.copysign(np.inf, given.value), given.value), error)


def distance(x: Any, y: Any) -> Any:
    return np.abs(np.asarray(x, np.float64) - np.asarray(y, np.float64))


def _extremes(given: Bounded) -> list[Any]:
    value = np.asarray(given.value)
    if not np.any(given.error):
        return [value]
    if value.dtype == BOOL.numpy:
        return [value, value ^ (given.error > 0)]
    error = given.error if value.dtype.kind == "f" else np.minimum(np.ceil(given.error), 127).astype(value.dtype)
    return [value - error, value + error]


def carried(function: Callable[..., Any], args: Sequence[Bounded]) -> Bounded:
    """The function's value, and how far it moves when each argument is at either end of its error."""
    value = np.asarray(function(*(np.asarray(arg.value) for arg in args)))
    corners = itertools.product(*map(_extremes, args))
    moves = (distance(function(*corner), value) for corner in corners)
    return Bounded(value, np.nan_to_num(reduce(np.fmax, moves), posinf=np.inf))


def between_the_ends(function: str, operands: Sequence[Bounded], distinct: bool) -> Any:
    """How far an op that turns or jumps can move, where the ends of its arguments' errors do not show it."""
    x, y = operands[0], operands[-1]
    match function:
        case "sin" | "cos":
            return np.minimum(x.error, 2)
        case "remainder":
            return np.where(carried(np.floor_divide, operands).error, np.abs(y.value) + y.error, 0)
        case "fmod":
            return np.where(carried(lambda x, y: np.trunc(x / y), operands).error, np.abs(y.value) + y.error, 0)
        case "tan":
            return np.where(np.abs(np.cos(x.value)) <= x.error, np.inf, 0)
        case "divide" | "floor_divide":
            return np.where(np.abs(y.value) < y.error, np.inf, 0)
        case "equal" | "not_equal" if distinct:
            return distance(x.value, y.value) < x.error + y.error
    return 0


def reduced(op: Reduce, dtype: DType, given: Bounded) -> Bounded:
    name, axes, kind = op.kind, op.axes, REDUCTIONS[op.kind]
    if not given.value.size:
        return Bounded(op.numpy(given.value))
    error = np.broadcast_to(given.error, given.value.shape)
    value, moved = carried(op.numpy, [given])
    if kind.gives_position and axes:
        best, margin = (np.take_along_axis(part, value, axes[0]) for part in (given.value, error))
        rivals = distance(given.value, best) <= np.where(error + margin > 0, error + margin, -1)
        away = np.abs(np.indices(given.value.shape, sparse=True)[axes[0]] - value)
        return Bounded(value, np.where(rivals, away, 0).max(axes, keepdims=True))
    if dtype.kind is not Kind.FLOAT or name in ("max", "min"):
        return Bounded(value, moved)
    terms = math.prod(given.value.shape[axis] for axis in axes)
    share = _share_of_sum(terms, dtype)
    if name == "sum":
        return Bounded(value, moved + share * np.abs(given.value).sum(axes, keepdims=True))
    if name == "exp_sum":  # moving all its terms alike would not move it
        moved = value * np.expm1(2 * error.max(axes, keepdims=True))
    return Bounded(value, moved + share * (1 + np.abs(value)))


def _share_of_sum(terms: int, dtype: DType) -> float:
    return float((2 * math.sqrt(terms) + 8 * STEP_ULPS) * np.finfo(dtype.compute.numpy).eps)


def taken(op: Take, table: Bounded, indices: Bounded) -> Bounded:
    """An index that is in doubt, such as an argmax with a rival, may read anything."""
    error = op.numpy(np.broadcast_to(np.asarray(table.error, np.float64), table.value.shape), indices.value)
    return Bounded(
        op.numpy(table.value, indices.value), np.where(indices.error, np.inf, np.nan_to_num(error, posinf=np.inf))
    )


def ranked(op: Top, given: Bounded, gives_values: bool) -> Bounded:
    """No rank's value moves further than any element does. Unless none moves, any index may take its place."""
    error = np.broadcast_to(given.error, given.value.shape).max(op.axis, keepdims=True, initial=0)
    found = op.numpy(given.value, None) if gives_values else op.numpy(given.value)
    return Bounded(found, np.broadcast_to(error if gives_values else np.where(error, np.inf, 0), found.shape))


def scattered(op: Scatter, dtype: DType, rows: Bounded, indices: Bounded, size: int) -> Bounded:
    error = np.broadcast_to(np.asarray(rows.error, np.float64), rows.value.shape)
    if dtype.kind is Kind.FLOAT:
        error = error + _share_of_sum(rows.value.shape[-2], dtype) * np.abs(rows.value)
    in_doubt = np.broadcast_to(indices.error, indices.value.shape)[..., None].any(-2, keepdims=True)
    value, error = (op.numpy(part, indices.value, size) for part in (rows.value, error))
    return Bounded(value, np.where(in_doubt, np.inf, error))
