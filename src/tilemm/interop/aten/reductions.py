"""Sums, extremes, scans, variances and norms."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tilemm.interop.aten.table import TABLE, axes_of, entry, in_type
from tilemm.ir.dtypes import BOOL, INT64, UINT8, DType, Kind
from tilemm.ir.values import Value
from tilemm.tracing import arranging, functions, gathering, reducing, scanning, statistics
from tilemm.tracing.arranging import along
from tilemm.tracing.functions import where

_LONGEST_DIRECT_SCAN = 2**10  # one kernel, whose time grows with the square of the length


def _like(result: Any, x: Any) -> Any:
    """torch keeps a short float's type."""
    return in_type(result, x.type_) if x.type_.kind is Kind.FLOAT else result


@entry("sum")
def sum_of(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Any:
    x = in_type(x, dtype)
    return in_type(_like(reducing.sum(x, axes_of(x, dim), keepdim), x), dtype)


@entry("mean")
def mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Any:
    x = in_type(x, dtype)
    return _like(reducing.mean(x, axes_of(x, dim), keepdim), x)


@entry("nansum")
def sum_without_nan(x: Any, dim: Any, keepdim: bool, *, dtype: DType | None) -> Any:
    return sum_of(where(x != x, False, x), dim, keepdim, dtype=dtype)


@entry("logsumexp")
def log_sum_exp(x: Any, dim: Any, keepdim: bool) -> Any:
    return _like(reducing.logsumexp(x, axes_of(x, dim), keepdim), x)


def _extreme(kind: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return in_type(getattr(reducing, kind)(x, axes_of(x, dim), keepdim), x.type_)


def _position(kind: str, x: Any, dim: Any, keepdim: bool) -> Any:
    return getattr(reducing, f"arg{kind}")(x, dim if x.ndim else None, keepdim)


def _extreme_and_position(kind: str, x: Any, dim: Any, keepdim: bool) -> Any:
    values, indices = reducing.extreme(kind, x if x.ndim else x[None], dim, keepdim and x.ndim > 0)
    return in_type(values, x.type_), indices


for _kind in ("max", "min"):
    TABLE[f"{_kind}.default"] = TABLE[f"a{_kind}"] = partial(_extreme, _kind)
    TABLE[f"{_kind}.dim"] = partial(_extreme_and_position, _kind)
    TABLE[f"arg{_kind}"] = partial(_position, _kind)


@entry("aminmax")
def both_extremes(x: Any, *, dim: Any, keepdim: bool) -> Any:
    return _extreme("min", x, dim, keepdim), _extreme("max", x, dim, keepdim)


def _count(chosen: Any, dim: Any, keepdim: bool) -> Any:
    return reducing.sum(chosen, () if dim in ([], ()) else axes_of(chosen, dim), keepdim)


@entry("any")
def any_true(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return in_type(_count(x != 0, dim, keepdim) > 0, UINT8 if x.type_ is UINT8 else BOOL)


@entry("all")
def all_true(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return in_type(_count(x == 0, dim, keepdim) == 0, UINT8 if x.type_ is UINT8 else BOOL)


@entry("count_nonzero")
def count_nonzero(x: Any, dim: Any) -> Any:
    return sum_of(x != 0, dim)


# ---- Products and scans


def _accumulated_in(x: Any, dtype: DType | None) -> Any:
    return in_type(x, dtype or (x.type_ if x.type_.is_inexact else INT64))


@entry("prod")
def product(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Any:
    return scanning.product(_accumulated_in(x, dtype), axes_of(x, dim), keepdim)


def _prefixes(x: Any, dim: Any, filler: Any) -> Any:
    """With a new last axis, which has the elements up to each one along `dim`, and then the filler."""
    axis = arranging.axis_of(x, dim)
    size, spread = x.shape[axis], arranging.move_axis(along(x, axis, None), axis + 1, -1)
    return where(x.scope.positions(size) <= x.scope.positions(size, axis, x.ndim + 1), spread, filler)


@entry("cumsum")
def running_sum(x: Any, dim: Any, *, dtype: DType | None) -> Any:
    x = _accumulated_in(x, dtype)
    if x.ndim and x.shape[arranging.axis_of(x, dim)] <= _LONGEST_DIRECT_SCAN:
        return sum_of(_prefixes(x, dim, False), -1, dtype=x.type_)
    return _scan(operator.add, x, dim)


@entry("cumprod")
def running_product(x: Any, dim: Any, *, dtype: DType | None) -> Any:
    return _scan(operator.mul, _accumulated_in(x, dtype), dim)


def _scan(combine: Callable[[Any, Any], Any], x: Any, dim: Any) -> Any:
    """Steps that are stored must not round to a short float."""
    return in_type(scanning.scan(combine, in_type(x, x.type_.compute), dim), x.type_) if x.ndim else x


@entry("logcumsumexp")
def running_log_sum_exp(x: Any, dim: Any) -> Any:
    return log_sum_exp(_prefixes(x, dim, -math.inf), -1, False) if x.ndim else x


def _running_extreme(kind: str, x: Any, dim: Any) -> Any:
    """The last of equal elements wins, and so does the last NaN."""
    if not x.ndim:
        return x, x.scope.zeros((), INT64)
    axis, best = arranging.axis_of(x, dim), getattr(functions, f"{kind}imum")
    keys = gathering.stored(functions.detach(x), axis)
    is_best = (keys == scanning.scan(best, keys, axis)) | (keys != keys)
    indices = scanning.scan(functions.maximum, where(is_best, x.position(axis), 0), axis)
    return gathering.take_along_axis(x, indices, axis), indices


TABLE["cummax"], TABLE["cummin"] = partial(_running_extreme, "max"), partial(_running_extreme, "min")


# ---- Variances and norms


@entry("var.correction")
def variance(x: Any, dim: Any, *, correction: Any, keepdim: bool) -> Any:
    return _like(statistics.var(x, axes_of(x, dim), keepdim, 1 if correction is None else correction), x)


@entry("std.correction")
def deviation(x: Any, dim: Any, *, correction: Any, keepdim: bool) -> Any:
    return _like(statistics.std(x, axes_of(x, dim), keepdim, 1 if correction is None else correction), x)


@entry("var_mean.correction")
def variance_and_mean(x: Any, dim: Any, *, correction: Any, keepdim: bool) -> Any:
    return variance(x, dim, correction=correction, keepdim=keepdim), mean(x, dim, keepdim)


@entry("std_mean.correction")
def deviation_and_mean(x: Any, dim: Any, *, correction: Any, keepdim: bool) -> Any:
    return deviation(x, dim, correction=correction, keepdim=keepdim), mean(x, dim, keepdim)


@entry("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")
def vector_norm(x: Any, order: Any, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Any:
    """Where an element is 0, so is its gradient."""
    x, axes = in_type(x, dtype), axes_of(x, dim)
    if isinstance(order, Value):
        order = x.scope.specialise(order.node)
    if order is None or order == 2:
        return _like(statistics.safe_sqrt(reducing.sum(functions.squared_abs(x), axes, keepdim)), x)
    if order in (math.inf, -math.inf):
        return _extreme("max" if order > 0 else "min", abs(x), axes, keepdim)
    if order in (0, 1):
        return sum_of(abs(x) if order else where(x != x, 1, functions.sign(abs(x))), axes, keepdim, dtype=x.type_.real)
    powers = reducing.sum(where(x == 0, 0 if order > 0 else math.inf, where(x == 0, 1, abs(x)) ** order), axes, keepdim)
    return _like(where(powers == 0, 0 if order > 0 else math.inf, where(powers == 0, 1, powers) ** (1 / order)), x)


@entry("dist")
def distance(x: Any, other: Any, order: Any) -> Any:
    return vector_norm(x - other, order)


@entry("trace")
def trace(x: Any) -> Any:
    return sum_of(where(functions.row_index(x) == functions.col_index(x), x, False))
