"""NumPy's functions that choose elements by position, look values up, or fill an array."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import INT64
from tilemm.tracing import arranging, functions, gathering, indexing, joining, making, reducing
from tilemm.tracing.functions import where
from tilemm.tracing.numpy import shapes
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    Scope,
    as_array,
    as_tuple,
    check_axes,
    check_choice,
    flattened,
    in_double_precision,
    in_type,
    is_listed,
    is_number,
    named,
    type_of,
    with_axis,
)


@named("take", ".take")
def take(scope: Scope, a: Array, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    check_choice("take's mode", mode, ["raise", "wrap", "clip"])
    x, axis = with_axis(a, axis)
    if mode != "raise":
        given, size = as_array(scope, indices).converted(INT64), x.shape[axis]
        indices = given % size if mode == "wrap" else functions.clip(given, 0, size - 1)
    return arranging.copied(arranging.along(x, axis, indices))


@named("take_along_axis")
def take_along_axis(arr: Array, indices: Array, axis: Any = -1) -> Any:
    x, axis = with_axis(arr, axis)
    return gathering.take_along_axis(x, indices, axis)


@named("put_along_axis")
def put_along_axis(arr: Array, indices: Array, values: Any, axis: Any) -> None:
    x, axis = with_axis(arr, axis)
    arr.assign(gathering.put_along_axis(x, indices, values, axis).reshaped(arr.shape))


@named("add.at")
def add_at(a: Array, indices: Any, b: Any) -> None:
    a.assign(At(a, indices).add(b))


@named("subtract.at")
def subtract_at(a: Array, indices: Any, b: Any) -> None:
    add_at(a, indices, -b)


class At:
    """JAX's `x.at[key]`."""

    def __init__(self, x: Any, key: Any = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> At:
        return At(self._x, key)

    def get(self) -> Any:
        return self._x[self._key]

    def _changed(self, accumulate: bool, values: Any) -> Any:
        x, key = self._x, self._key
        if indexing.selects_by_value(key):
            return indexing.with_items(x, key, values, accumulate)
        whole = arranging.copied(x[None])  # so that even one element is a view
        view = whole[(slice(None), *(key if isinstance(key, tuple) else (key,)))]
        x.scope.write(view, arranging.fitted(view + values if accumulate else values, view.shape, x.type_, x.scope))
        return arranging.copied(whole[0])

    set = partialmethod(_changed, False)
    add = partialmethod(_changed, True)


# ---- Diagonals and triangles


@named("diagonal", ".diagonal")
def diagonal(a: Array, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    check_axes("diagonal", a, 2)
    return gathering.diagonal(shapes.moveaxis(a, (axis1, axis2), (-2, -1)), offset)


@named("trace", ".trace")
def trace(a: Array, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return in_type(reducing.sum(in_type(diagonal(a, offset, axis1, axis2), dtype), -1), dtype)


NAMES["linalg.diagonal"] = lambda x, *, offset=0: diagonal(x, offset, -2, -1)
NAMES["linalg.trace"] = lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype)


@named("diag")
def diag(v: Array, k: Any = 0) -> Any:
    check_axes("diag", v, 1, 2)
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@named("diagflat")
def diagflat(v: Array, k: Any = 0) -> Any:
    line, scope = flattened(v), v.scope
    line = line if k == 0 else joining.pad(line, [(k, 0) if k > 0 else (0, -k)])  # a value for each column
    on_it = scope.positions(line.shape[0], 0, 2) + k == scope.positions(line.shape[0])
    return scope.made.marked(where(on_it, line, scope.zeros((), line.type_)))


def _triangle(lower: bool, m: Array, k: Any = 0) -> Any:
    return making.triangle(arranging.expand(m, m.shape * 2) if m.ndim == 1 else m, k, lower)


NAMES.update(tril=partial(_triangle, True), triu=partial(_triangle, False))


@named("fill_diagonal")
def fill_diagonal(scope: Scope, a: Array, val: Any) -> None:
    check_axes("fill_diagonal", a, 2, 2)
    rows, columns = scope.positions(a.shape[0], 0, 2), scope.positions(a.shape[1])
    if not is_number(val) and (val := as_array(scope, val)).ndim:  # they repeat if they are too few
        values = flattened(val)
        val = values if values.shape[0] == a.shape[1] else indexing.take(values, columns % values.shape[0])
    a.assign(where(rows == columns, arranging.fitted(val, a.shape, a.type_, scope), a))


# ---- Filling


@named("full_like")
def full_like(scope: Scope, a: Array, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    value = as_array(scope, fill_value) if is_listed(fill_value) else fill_value
    filled = making.full(scope, a.shape if shape is None else as_tuple(shape), value, type_of(dtype, a.type_))
    return arranging.laid_out_like(filled, a)


def _constant_like(value: int, scope: Scope, a: Array, dtype: Any = None, *, shape: Any = None) -> Any:
    return full_like(scope, a, value, dtype, shape=shape)


NAMES.update({f"{name}_like": partial(_constant_like, n) for name, n in (("zeros", 0), ("empty", 0), ("ones", 1))})


@named(".fill")
def fill(x: Any, value: Any) -> None:
    x.assign(value)


@named("copyto")
def copyto(dst: Array, src: Any, *, where: Array = None) -> None:
    values = arranging.fitted(src, dst.shape, dst.type_, dst.scope)
    dst.assign(values if where is None else functions.where(where, values, dst))


# ---- Look-ups, which compare each value with every entry


@named("searchsorted", ".searchsorted")
def searchsorted(a: Array, v: Array, side: str = "left") -> Any:
    check_choice("side", side, ["left", "right"])
    check_axes("searchsorted", a, 1, 1)
    v = v[..., None]
    return reducing.sum((a < v) | ((v != v) & (a == a)) if side == "left" else (a <= v) | (v != v), -1)


@named("unravel_index")
def unravel_index(indices: Array, shape: Any) -> Any:
    sizes = as_tuple(shape)
    return tuple(indices // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


@named("digitize")
def digitize(x: Array, bins: Array, right: bool = False) -> Any:
    below = searchsorted(bins, x, "left" if right else "right")
    return where(bins[0] <= bins[-1], below, bins.shape[0] - below)


@named("isin")
def isin(element: Array, test_elements: Array, assume_unique: bool = False, invert: bool = False) -> Any:
    compare: Callable[..., Any] = operator.eq if invert else operator.ne
    return compare(reducing.sum(element[..., None] == flattened(test_elements), -1), 0)


@named("interp")
def interp(x: Array, xp: Array, fp: Array, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = map(in_double_precision, (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape:
        raise ShapeError(f"{user_place()}: xp is {xp.sizes} and fp is {fp.sizes}. Give two vectors of one length.")
    after = functions.minimum(searchsorted(xp, x, "right"), xp.shape[0] - 1)
    x0, x1, y0, y1 = (indexing.take(line, place) for line in (xp, fp) for place in (after - 1, after))
    between = where(x == x1, y1, where(x == x0, y0, (y1 - y0) / (x1 - x0) * (x - x0) + y0))
    between = where(x < xp[0], fp[0] if left is None else left, between)
    return where(x > xp[-1], fp[-1] if right is None else right, between)
