"""NumPy's reductions and scans. spellings.py has the plain forms of those that torch spells alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, Kind
from tilemm.ir.reductions import REDUCTIONS
from tilemm.tracing import arranging, functions, making, reducing, scanning
from tilemm.tracing.arranging import axis_of
from tilemm.tracing.numpy import elementwise
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    as_inexact,
    in_type,
    named,
    type_of,
    with_axis,
)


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


def _scan(combine: Callable[..., Any], a: Array, axis: Any = None, dtype: Any = None) -> Any:
    return scanning.scan(combine, *with_axis(_widened(a, dtype), axis))


for _name, _combine in (("cumsum", operator.add), ("cumprod", operator.mul)):
    named(_name, f".{_name}")(partial(_scan, _combine))


def masked(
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


MASKED = {name: partial(masked, name.removeprefix("a")) for name in ("sum", "mean", "max", "min", "amax", "amin")}


def _reduce(function: Callable[..., Any], array: Array, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
    return in_type(function(in_type(array, dtype), axis, **options), dtype)


def _accumulate(combine: Callable[..., Any], array: Array, axis: Any = 0, dtype: Any = None) -> Any:
    return scanning.scan(combine, in_type(array, dtype), axis_of(array, axis))


_REDUCERS: dict[str, Callable[..., Any]] = {
    **{"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min},
    **{"logical_and": np.all, "logical_or": np.any, "logaddexp": reducing.logsumexp},
}
NAMES.update({f"{name}.reduce": partial(_reduce, function) for name, function in _REDUCERS.items()})
NAMES.update(
    {
        "add.accumulate": partial(_scan, operator.add, axis=0),
        "multiply.accumulate": partial(_scan, operator.mul, axis=0),
        "maximum.accumulate": partial(_accumulate, functions.maximum),
        "minimum.accumulate": partial(_accumulate, functions.minimum),
        "logaddexp.accumulate": partial(_accumulate, elementwise.logaddexp),
    }
)


# ---- Those that leave NaN out


def mean_without_nan(x: Any, axis: Any, keepdims: bool) -> Any:
    return masked("mean", x, axis, keepdims=keepdims, where=x == x)


@named("nansum")
def nansum(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return masked("sum", a, axis, dtype=dtype, keepdims=keepdims, where=a == a)


@named("nancumsum")
def nancumsum(a: Array, axis: Any = None, dtype: Any = None) -> Any:
    return _scan(operator.add, functions.where(a == a, a, False), axis, dtype)


@named("nanmean")
def nanmean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return in_type(mean_without_nan(as_inexact(in_type(a, dtype)), axis, keepdims), dtype)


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
