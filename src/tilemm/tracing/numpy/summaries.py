"""NumPy's statistics, and its other functions that combine the elements along an axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, FLOAT64, Kind, promote
from tilemm.ir.reductions import REDUCTIONS
from tilemm.ir.values import apply, multiply_matrices
from tilemm.tracing import arranging, functions, making, reducing, scanning, statistics
from tilemm.tracing.arranging import axis_of
from tilemm.tracing.numpy import elementwise, shapes
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    along,
    as_floats,
    as_tuple,
    check_axes,
    in_double_precision,
    in_type,
    is_number,
    named,
    part,
    type_of,
)

# ---- Reductions


@named("count_nonzero")
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reducing.sum(a != 0, axis, keepdims)


@named("any", ".any")
def any_of(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return count_nonzero(a, axis, keepdims=keepdims) != 0


@named("all", ".all")
def all_of(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reducing.sum(a == 0, axis, keepdims) == 0


@named("ptp", ".ptp")
def ptp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reducing.max(a, axis, keepdims) - reducing.min(a, axis, keepdims)


def _widened(x: Any, dtype: Any) -> Any:
    """In the type of its sum."""
    return x.converted(type_of(dtype, x.type_ if x.type_.is_inexact else REDUCTIONS["sum"].result_type(x.type_)))


@named("prod", ".prod")
def prod(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return in_type(scanning.product(_widened(a, dtype), axis, keepdims), dtype)


def _running(combine: Callable[..., Any], a: Array, axis: Any = None, dtype: Any = None) -> Any:
    return scanning.running(combine, *along(_widened(a, dtype), axis))


for _name, _combine in (("cumsum", operator.add), ("cumprod", operator.mul)):
    named(_name, f".{_name}")(partial(_running, _combine))


def _masked(
    kind: str,
    a: Array,
    axis: Any = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Array = None,
) -> Any:
    """A reduction with `where` or `initial`."""
    x = in_type(a, dtype)
    start = making.full(x.scope, (), 0 if initial is None else initial, x.type_)
    if kind in ("max", "min"):
        if initial is None and where is not None:
            raise TraceError(f"{user_place()}: {kind} with `where` needs `initial`, for where it leaves nothing.")
        if initial is not None and not all(x.shape[number] for number in reducing.checked_axes(x, axis)):
            return functions.like(start, reducing.sum(x, axis, keepdims)).converted(x.type_)
        best = getattr(reducing, kind)(x if where is None else functions.where(where, x, start), axis, keepdims)
        return best if initial is None else getattr(functions, f"{kind}imum")(best, start)
    mask = making.full(x.scope, (), True, BOOL) if where is None else where
    total = reducing.sum(functions.where(mask, x, x.scope.zeros((), x.type_)), axis, keepdims)
    if kind == "mean":
        return in_type(total / reducing.sum(arranging.expand(mask, x.shape), axis, keepdims), dtype)
    return in_type(total if initial is None else total + initial, dtype)


MASKED = {name: partial(_masked, name.removeprefix("a")) for name in ("sum", "mean", "max", "min", "amax", "amin")}


def _reduce(function: Callable[..., Any], array: Array, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
    return in_type(function(in_type(array, dtype), axis, **options), dtype)


def _accumulate(combine: Callable[..., Any], array: Array, axis: Any = 0, dtype: Any = None) -> Any:
    return scanning.running(combine, in_type(array, dtype), axis_of(array, axis))


_REDUCERS: dict[str, Callable[..., Any]] = {
    **{"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min},
    **{"logical_and": np.all, "logical_or": np.any, "logaddexp": reducing.logsumexp},
}
NAMES.update({f"{name}.reduce": partial(_reduce, function) for name, function in _REDUCERS.items()})
NAMES.update(
    {
        "add.accumulate": partial(_running, operator.add, axis=0),
        "multiply.accumulate": partial(_running, operator.mul, axis=0),
        "maximum.accumulate": partial(_accumulate, functions.maximum),
        "minimum.accumulate": partial(_accumulate, functions.minimum),
        "logaddexp.accumulate": partial(_accumulate, elementwise.logaddexp),
    }
)


# ---- Statistics


def _spread(
    function: Callable[..., Any],
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    correction: Any = None,
) -> Any:
    return in_type(
        function(as_floats(in_type(a, dtype)), axis, keepdims, ddof if correction is None else correction), dtype
    )


def _nan_mean(x: Any, axis: Any, keepdims: bool) -> Any:
    return _masked("mean", x, axis, keepdims=keepdims, where=x == x)


def _nan_var(x: Any, axis: Any, keepdims: bool, ddof: Any) -> Any:
    squares = _masked(
        "sum", functions.squared_size(x - _nan_mean(x, axis, True)), axis, keepdims=keepdims, where=x == x
    )
    freedom = reducing.sum(x == x, axis, keepdims).converted(squares.type_) - ddof
    return functions.where(freedom > 0, squares / freedom, math.nan)


named("var", ".var")(partial(_spread, statistics.var))
named("std", ".std")(partial(_spread, statistics.std))
NAMES.update(nanvar=partial(_spread, _nan_var), nanstd=partial(_spread, lambda *args: functions.sqrt(_nan_var(*args))))


@named("nansum")
def nansum(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _masked("sum", a, axis, dtype=dtype, keepdims=keepdims, where=a == a)


@named("nancumsum")
def nancumsum(a: Array, axis: Any = None, dtype: Any = None) -> Any:
    return _running(operator.add, functions.where(a == a, a, False), axis, dtype)


@named("nanmean")
def nanmean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return in_type(_nan_mean(as_floats(in_type(a, dtype)), axis, keepdims), dtype)


def _nan_extreme(
    function: Callable[..., Any], worst: float, a: Array, axis: Any = None, *, keepdims: bool = False
) -> Any:
    if a.type_.kind is not Kind.FLOAT:
        return function(a, axis, keepdims)
    best = function(functions.where(a == a, a, worst), axis, keepdims)
    return functions.where(any_of(a == a, axis, keepdims=keepdims), best, math.nan)


NAMES.update(
    nanmax=partial(_nan_extreme, reducing.max, -math.inf), nanmin=partial(_nan_extreme, reducing.min, math.inf)
)


@named("average")
def average(
    a: Array, axis: Any = None, weights: Array = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        a = as_floats(a)
        mean = reducing.mean(a, axis, keepdims)
        total = math.prod(a.shape[number] for number in reducing.checked_axes(a, axis))
    else:
        if not (a.type_.is_inexact and weights.type_.is_inexact):
            a, weights = in_double_precision(a), in_double_precision(weights)
        if weights.shape != a.shape:
            if axis is None or isinstance(axis, tuple) or weights.shape != (a.shape[axis],):
                raise ShapeError(
                    f"{user_place()}: {a.label} is {a.sizes} and its weights are {weights.sizes}. "
                    "Give them its shape, or one for each position along one axis."
                )
            weights = weights[(slice(None),) + (None,) * (a.ndim - 1 - axis_of(a, axis))]
            weights = weights[(None,) * (a.ndim - weights.ndim)]
        total = reducing.sum(weights, axis, keepdims)
        mean = reducing.sum(a * weights, axis, keepdims) / total
    return (mean, making.full(a.scope, mean.shape, total, mean.type_)) if returned else mean


@named("cov")
def cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [x for x in (m, y) if x is not None]
    wanted = type_of(dtype, promote([(FLOAT64, 1), *((x.type_, 1) for x in given)]))
    for x in given:
        check_axes("cov", x, 0, 2)
    rows = [x.T if x.ndim == 2 and not rowvar else shapes.at_least(2, x) for x in given]
    x = (rows[0] if y is None else arranging.concatenate(rows)).converted(wanted)
    ddof = int(not bias) if ddof is None else ddof
    factors = [factor.converted(wanted.real) for factor in (fweights, aweights) if factor is not None]
    if factors:
        weights = math.prod(factors)
        total, centred = reducing.sum(weights), x - average(x, 1, weights, keepdims=True)
        freedom = total - (ddof if aweights is None else ddof * reducing.sum(weights * factors[-1]) / total)
    else:
        centred, freedom = x - reducing.mean(x, 1, True), x.shape[1] - ddof
    product = multiply_matrices(centred, functions.conj(centred * weights if factors else centred).T)
    covariance = arranging.retyped(product / functions.maximum(freedom, 0), wanted)
    return covariance[0, 0] if x.shape[0] == 1 else covariance


@named("corrcoef")
def corrcoef(x: Array, y: Array = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = functions.sqrt(np.diagonal(covariance).real)
    scaled = covariance / deviations[:, None] / deviations
    if not functions.is_complex(scaled):
        return functions.clip(scaled, -1, 1)
    return apply("complex", functions.clip(scaled.real, -1, 1), functions.clip(scaled.imag, -1, 1))


# ---- Differences


@named("diff")
def diff(a: Array, n: Any = 1, axis: Any = -1, prepend: Array = None, append: Array = None) -> Any:
    axis = axis_of(a, axis)
    if n < 0:
        raise ShapeError(f"{user_place()}: np.diff's order is {n}. It cannot be negative.")
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        pieces = [x if x.ndim else arranging.expand(x, edge) for x in (prepend, a, append) if x is not None]
        a = arranging.concatenate(pieces, axis)
    for _ in range(n):
        a = (operator.ne if a.type_ is BOOL else operator.sub)(part(a, axis, 1), part(a, axis, None, -1))
    return a


@named("gradient")
def gradient(f: Array, *varargs: Any, axis: Any = None) -> Any:
    x = as_floats(f)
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
        slopes.append(arranging.concatenate([first, central, last], number) / step)
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@named("trapezoid", "trapz")
def trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y, number = as_floats(y), axis_of(y, axis)
    if x is not None:
        dx = diff(x, axis=axis) if x.ndim > 1 else diff(x)[(slice(None),) + (None,) * (y.ndim - 1 - number)]
    return reducing.sum((part(y, number, 1) + part(y, number, None, -1)) * dx / 2, number)
