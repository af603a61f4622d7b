"""NumPy's norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.tracing import functions, reducing, statistics
from tilemm.tracing.arranging import axis_of
from tilemm.tracing.numpy.table import (
    Array,
    as_inexact,
    as_tuple,
    check_choice,
    named,
)


@named("linalg.vector_norm")
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = as_inexact(x)
    if isinstance(ord, str):
        raise ShapeError(f"{user_place()}: {ord!r} is no norm of vectors. Give a number.")
    if ord == 2:
        return statistics.safe_sqrt(reducing.sum(functions.squared_abs(x), axis, keepdims))
    if ord == 0:
        return reducing.sum(x != 0, axis, keepdims).converted(x.type_.real.compute)
    if ord in (math.inf, -math.inf):
        return (reducing.max if ord > 0 else reducing.min)(abs(x), axis, keepdims)
    if ord == 1:
        return reducing.sum(abs(x), axis, keepdims)
    return reducing.sum(abs(x) ** ord, axis, keepdims) ** (1 / ord)


@named("linalg.norm")
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if axis is None and ord is None:
        return vector_norm(x, keepdims=keepdims)
    axes = range(x.ndim) if axis is None else [axis_of(x, one) for one in as_tuple(axis)]
    if len(axes) not in (1, 2):
        raise ShapeError(f"{user_place()}: this norm is of vectors or matrices, and would be over {len(axes)} axes.")
    if len(axes) == 1:
        return vector_norm(x, axis=axes[0], keepdims=keepdims, ord=2 if ord is None else ord)
    if ord is None or ord in ("fro", "f"):
        return vector_norm(x, axis=tuple(axes), keepdims=keepdims)
    # The others need singular values.
    check_choice("the matrix norm", ord, ["fro", 1, -1, math.inf, -math.inf])
    sums = reducing.sum(abs(as_inexact(x)), axes[0] if abs(ord) == 1 else axes[1], True)
    return (reducing.max if ord > 0 else reducing.min)(sums, tuple(axes), keepdims)


@named("linalg.matrix_norm")
def matrix_norm(x: Array, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)
