"""NumPy's variances, weighted means and covariances."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT64, promote
from tilemm.ir.values import apply, multiply_matrices
from tilemm.tracing import functions, joining, making, reducing, statistics
from tilemm.tracing.arranging import axis_of
from tilemm.tracing.numpy import shapes
from tilemm.tracing.numpy.reductions import masked, mean_without_nan
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    as_inexact,
    check_axes,
    in_double_precision,
    in_type,
    named,
    type_of,
)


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
        function(as_inexact(in_type(a, dtype)), axis, keepdims, ddof if correction is None else correction), dtype
    )


def _nan_var(x: Any, axis: Any, keepdims: bool, ddof: Any) -> Any:
    squares = masked(
        "sum", functions.squared_abs(x - mean_without_nan(x, axis, True)), axis, keepdims=keepdims, where=x == x
    )
    freedom = reducing.sum(x == x, axis, keepdims).converted(squares.type_) - ddof
    return functions.where(freedom > 0, squares / freedom, math.nan)


named("var", ".var")(partial(_spread, statistics.var))
named("std", ".std")(partial(_spread, statistics.std))
NAMES.update(nanvar=partial(_spread, _nan_var), nanstd=partial(_spread, lambda *args: functions.sqrt(_nan_var(*args))))


@named("average")
def average(
    a: Array, axis: Any = None, weights: Array = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        a = as_inexact(a)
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
    x = (rows[0] if y is None else joining.concatenate(rows)).converted(wanted)
    ddof = int(not bias) if ddof is None else ddof
    factors = [factor.converted(wanted.real) for factor in (fweights, aweights) if factor is not None]
    if factors:
        weights = math.prod(factors)
        total, centred = reducing.sum(weights), x - average(x, 1, weights, keepdims=True)
        freedom = total - (ddof if aweights is None else ddof * reducing.sum(weights * factors[-1]) / total)
    else:
        centred, freedom = x - reducing.mean(x, 1, True), x.shape[1] - ddof
    product = multiply_matrices(centred, functions.conj(centred * weights if factors else centred).T)
    covariance = (product / functions.maximum(freedom, 0)).retyped(wanted)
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
