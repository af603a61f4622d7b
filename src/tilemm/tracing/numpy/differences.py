"""NumPy's functions of neighbours along an axis."""

from __future__ import annotations

import math
import operator
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL
from tilemm.tracing import arranging, functions, joining, reducing
from tilemm.tracing.arranging import axis_of, part
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    as_inexact,
    as_tuple,
    is_number,
    named,
)


@named("diff")
def diff(a: Array, n: Any = 1, axis: Any = -1, prepend: Array = None, append: Array = None) -> Any:
    axis = axis_of(a, axis)
    if n < 0:
        raise ShapeError(f"{user_place()}: np.diff's order is {n}. It cannot be negative.")
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        pieces = [x if x.ndim else arranging.expand(x, edge) for x in (prepend, a, append) if x is not None]
        a = joining.concatenate(pieces, axis)
    for _ in range(n):
        a = (operator.ne if a.type_ is BOOL else operator.sub)(part(a, axis, 1), part(a, axis, None, -1))
    return a


@named("gradient")
def gradient(f: Array, *varargs: Any, axis: Any = None) -> Any:
    x = as_inexact(f)
    axes = range(x.ndim) if axis is None else [axis_of(x, one) for one in as_tuple(axis)]
    steps = varargs * len(axes) if len(varargs) == 1 else varargs or (1.0,) * len(axes)
    if len(steps) != len(axes) or any(not is_number(step) and getattr(step, "ndim", 1) for step in steps):
        raise TraceError(f"{user_place()}: np.gradient is supported with one number as each axis's spacing.")
    slopes = []
    for number, step in zip(axes, steps, strict=True):
        if x.shape[number] < 2:
            raise ShapeError(f"{user_place()}: a gradient needs two elements along each axis, and got {x.sizes}.")
        central = (part(x, number, 2) - part(x, number, None, -2)) / 2
        first, last = (diff(part(x, number, *ends), axis=number) for ends in ((None, 2), (-2, None)))
        slopes.append(joining.concatenate([first, central, last], number) / step)
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@named("trapezoid", "trapz")
def trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y, number = as_inexact(y), axis_of(y, axis)
    if x is not None:
        dx = diff(x, axis=axis) if x.ndim > 1 else diff(x)[(slice(None),) + (None,) * (y.ndim - 1 - number)]
    return reducing.sum((part(y, number, 1) + part(y, number, None, -1)) * dx / 2, number)


@named("unwrap")
def unwrap(p: Array, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Any:
    p, axis, half = as_inexact(p), arranging.axis_of(p, axis), period / 2
    steps = diff(p, axis=axis)
    shortest = (steps + half) % period - half
    shortest = functions.where((shortest == -half) & (steps > 0), half, shortest)
    changes = functions.where(abs(steps) < (half if discont is None else discont), 0, shortest - steps)
    return joining.concatenate([part(p, axis, None, 1), part(p, axis, 1) + NAMES["cumsum"](changes, axis)], axis)
