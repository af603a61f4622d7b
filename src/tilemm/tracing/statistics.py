"""Variances, and the norms of neural networks."""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.values import ArrayValue, array_argument
from tilemm.tracing import functions, reducing
from tilemm.tracing.reducing import Axis


def var(x: Any, axis: Axis = None, keepdims: bool = False, ddof: Any = 0) -> Any:
    """The sum of the squared distances from the mean, over their number less `ddof`."""
    x = array_argument("var", x)
    count = math.prod(x.shape[number] for number in reducing.reduced_axes(x, axis))
    deviations = x - reducing.mean(x, axis, True)  # the mean square less the squared mean would cancel
    return reducing.sum(functions.squared_abs(deviations), axis, keepdims) / functions.maximum(count - ddof, 0)


def std(x: Any, axis: Axis = None, keepdims: bool = False, ddof: Any = 0) -> Any:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return safe_sqrt(var(array_argument("std", x), axis, keepdims, ddof))


def safe_sqrt(squares: Any) -> Any:
    """The square root, with the slope 0 at 0, as torch has it for lengths and deviations."""
    is_zero = squares == 0
    return functions.where(is_zero, 0, functions.sqrt(functions.where(is_zero, 1, squares)))


def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-6) -> Any:
    """x over the root of its mean square along the last axis, times `weight`."""
    x = _rows("rms_norm", x)
    return _affine(x * functions.rsqrt(reducing.mean(functions.squared_abs(x), -1, True) + eps), weight, None, x)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    """x with mean 0 and variance 1 along the last axis, times `weight`, plus `bias`."""
    x = _rows("layer_norm", x)
    centred = x - reducing.mean(x, -1, True)
    return _affine(
        centred * functions.rsqrt(reducing.mean(functions.squared_abs(centred), -1, True) + eps), weight, bias, x
    )


def _rows(what: str, x: Any) -> Any:
    x = array_argument(what, x)
    if not x.ndim:
        raise ShapeError(f"{user_place()}: {what} works along the last axis, and {x.label} has none.")
    return functions.as_float(x)


def _affine(normalised: Any, weight: Any, bias: Any, x: ArrayValue) -> Any:
    scaled = normalised if weight is None else normalised * weight
    return (scaled if bias is None else scaled + bias).retyped(x.type_)
