"""The reductions that a fused function can call, as `tm.sum` and so on. `axis` and `keepdims` are NumPy's."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import Kind
from tilemm.ir.primitives import Broadcast, Index
from tilemm.ir.reductions import axes_at_once
from tilemm.ir.subscripts import WHOLE
from tilemm.ir.values import ArrayValue, array_argument
from tilemm.tracing import functions
from tilemm.tracing.dialect import Library, library_of

Axis = int | tuple[int, ...] | None


def sum(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    """The sum. Short floats give float32, and integers and bools int64."""
    return _reduce("sum", x, axis, keepdims)


def mean(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    """The sum over the number of its terms."""
    x = array_argument("mean", x)
    return sum(x, axis, keepdims) / math.prod(x.shape[number] for number in reduced_axes(x, axis))


def max(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    """The largest value; NaN if any is."""
    return _reduce("max", x, axis, keepdims)


def min(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    """The smallest value; NaN if any is."""
    return _reduce("min", x, axis, keepdims)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """The position of the first largest value, or of the first NaN, as int64. With no axis it counts through all."""
    return _position("max", x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """The position of the first smallest value, or of the first NaN, as int64. With no axis it counts through all."""
    return _position("min", x, axis, keepdims)


def logsumexp(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    """log(sum(exp(x))), in one pass and without overflow."""
    x = array_argument("logsumexp", x)
    if library_of(x) not in (Library.JAX, Library.TENSORFLOW) or not all(x.shape):
        return _reduce("logsumexp", x, axis, keepdims)
    # Their gradient is a softmax that adds up to 1 however large the values are. torch's is exp(x - result).
    axes = left = reduced_axes(x, axis)
    while left:
        now = left[-axes_at_once(left, x.ndim) :]
        largest = x.reduced("max", now)
        x, left = x.reduced("logsumexp", now, largest, x.reduced("exp_sum", now, largest)), left[: -len(now)]
    return _dropped(x, axes, keepdims) if axes else x.reduced("logsumexp", ())


def softmax(x: Any, axis: Axis = -1) -> Any:
    """exp(x) over its sum along the axis, in x's type."""
    shifted, total = _shifted("softmax", x, axis)
    return _in_type_of(functions.exp(shifted) * (1 / total), x)


def log_softmax(x: Any, axis: Axis = -1) -> Any:
    """x less its logsumexp along the axis, in x's type."""
    shifted, total = _shifted("log_softmax", x, axis)
    return _in_type_of(shifted - functions.log(total), x)


class Extreme(NamedTuple):
    """What torch's `max(dim=...)` and `min(dim=...)` return."""

    values: Any
    indices: Any


def extreme(kind: str, x: Any, axis: int, keepdims: bool) -> Extreme:
    """As in torch, the gradient goes to the one element that `indices` names."""
    x = array_argument(kind, x)
    axes = reduced_axes(x, operator.index(axis))
    indices = x.reduced(f"arg{kind}", axes)
    return Extreme(_dropped(x.reduced(kind, axes, indices), axes, keepdims), _dropped(indices, axes, keepdims))


def reduced_axes(x: ArrayValue, axis: Any) -> tuple[int, ...]:
    """torch lets a scalar have the axis that a vector of one element has."""
    if x.ndim or axis is None or library_of(x) is not Library.TORCH:
        return checked_axes(x, axis)
    checked_axes(x[None], axis)
    return ()


def checked_axes(x: ArrayValue, axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    try:
        given = [operator.index(entry) for entry in (axis if isinstance(axis, tuple | list) else (axis,))]
    except TypeError:
        raise ShapeError(f"{user_place()}: the axis is {axis!r}. Give an int, a tuple of ints, or None.") from None
    if any(not -x.ndim <= entry < x.ndim for entry in given) or len({entry % x.ndim for entry in given}) < len(given):
        remedy = (
            f"Name each at most once, by a number from {-x.ndim} to {x.ndim - 1}." if x.ndim else "Add one with [None]."
        )
        raise ShapeError(f"{user_place()}: the axis is {axis!r}, but {x.label} has {x.ndim} axes. {remedy}")
    return tuple(sorted(entry % x.ndim for entry in given))


def _reduce(kind: str, x: Any, axis: Axis, keepdims: bool) -> Any:
    x = array_argument(kind, x)
    axes = reduced_axes(x, axis)
    return _dropped(x.reduced(kind, axes), axes, keepdims)


def _dropped(x: ArrayValue, axes: tuple[int, ...], keepdims: bool) -> Any:
    if keepdims or not axes:
        return x
    subscripts = tuple(0 if axis in axes else WHOLE for axis in range(x.ndim))
    return x.derived(Index(subscripts))


def _position(kind: str, x: Any, axis: int | None, keepdims: bool) -> Any:
    x = array_argument(f"arg{kind}", x)
    if isinstance(axis, tuple | list):
        raise ShapeError(f"{user_place()}: arg{kind}'s axis is {axis!r}. Give one int, or None for all of them.")
    axes = reduced_axes(x, axis)
    if len(axes) < 2:
        return _dropped(x.reduced(f"arg{kind}", axes), axes, keepdims)
    # Each row's best, and then the first of the best rows: the large array is read once.
    last = x.ndim - 1
    values, flat = x.reduced(kind, (last,)), x.reduced(f"arg{kind}", (last,))
    for number in range(last):
        flat = flat + values.position(number) * math.prod(x.shape[number + 1 :])
    is_best = (values == _reduce(kind, values, None, True)) | (values != values)
    return _reduce("min", functions.where(is_best, flat, 2**63 - 1), None, keepdims)  # int64's largest


def _shifted(what: str, x: Any, axis: Axis) -> tuple[Any, Any]:
    """x less its maximum, and the sum of that's exponentials. The maximum cancels, so it needs no gradient."""
    x = array_argument(what, x)
    axes = reduced_axes(x, axis)
    x = functions.as_float(x)
    if not all(x.shape[number] for number in axes):  # empty, and so is the result
        return x, 1
    largest = _reduce("max", x, axes, True)
    shifted = x - functions.detach(largest)
    if len(axes) > axes_at_once(axes, x.ndim):
        return shifted, sum(functions.exp(shifted), axes, True)
    return shifted, x.reduced("exp_sum", axes, largest)


def _in_type_of(value: ArrayValue, x: ArrayValue) -> Any:
    return x.sibling(Broadcast(), value, x, name="the softmax") if x.type_.kind is Kind.FLOAT else value
