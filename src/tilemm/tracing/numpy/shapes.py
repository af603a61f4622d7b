"""NumPy's functions that reshape, repeat, join, split and pad."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.values import ArrayValue
from tilemm.tracing import arranging, functions, gathering, reducing
from tilemm.tracing.arranging import axis_of, copied
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    Arrays,
    Scope,
    along,
    as_array,
    as_tuple,
    check_axes,
    check_choice,
    has_axes,
    in_type,
    is_listed,
    like_number,
    named,
    part,
)

NAMES.update(shape=lambda a: getattr(a, "shape", ()), ndim=lambda a: getattr(a, "ndim", 0))


@named("size")
def size(a: Array, axis: Any = None) -> Any:
    return math.prod(a.shape[number] for number in reducing.checked_axes(a, axis))


@named("result_type")
def result_type(*arrays_and_dtypes: Any) -> Any:
    return np.result_type(*(x.type_.numpy if isinstance(x, ArrayValue) else like_number(x) for x in arrays_and_dtypes))


# ---- Views


def _reversed(x: Any) -> Any:
    return arranging.permuted(x, range(x.ndim)[::-1])


@named("reshape")
def reshape(a: Array, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: bool | None = None) -> Any:
    check_choice("order", order, ["C", "F"])
    sizes = as_tuple(newshape if shape is None else shape)
    view = arranging.reshape(a, sizes) if order == "C" else _reversed(arranging.reshape(_reversed(a), sizes[::-1]))
    return copied(view) if copy else view


@named(".reshape")
def reshape_method(x: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
    return reshape(x, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@named("ravel", ".ravel")
def ravel(a: Array, order: str = "C") -> Any:
    check_choice("order", order, ["C", "F"])
    return reshape(arranging.contiguous(a if order == "C" else _reversed(a)), math.prod(a.shape))


@named(".flatten")
def flatten(x: Any, order: str = "C") -> Any:
    return copied(ravel(copied(x), order))


@named(".copy")
def copy_method(x: Any, order: str = "C") -> Any:
    check_choice("order", order, ["C", "K"])
    return arranging.row_major_copy(x) if order == "C" else copied(x)


class Flat:
    """`x.flat`, for subscripts."""

    def __init__(self, x: Any) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Any:
        return flatten(self._x)[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        line = flatten(self._x)
        line[key] = values
        self._x.assign(line.reshaped(self._x.shape))

    def __iter__(self) -> Iterator[Any]:
        yield from flatten(self._x)


@named("moveaxis")
def moveaxis(a: Array, source: Any, destination: Any) -> Any:
    sources, places = ([axis_of(a, axis) for axis in as_tuple(axes)] for axes in (source, destination))
    if not len(set(sources)) == len(sources) == len(places) == len(set(places)):
        raise ShapeError(f"{user_place()}: cannot move axes {source} to {destination}. Give each one its own place.")
    moved, rest = dict(zip(places, sources, strict=True)), (axis for axis in range(a.ndim) if axis not in sources)
    return arranging.permuted(a, [moved[place] if place in moved else next(rest) for place in range(a.ndim)])


@named("swapaxes", ".swapaxes")
def swapaxes(a: Array, axis1: Any, axis2: Any) -> Any:
    swapped = {axis_of(a, axis1): axis_of(a, axis2), axis_of(a, axis2): axis_of(a, axis1)}
    return arranging.permuted(a, [swapped.get(axis, axis) for axis in range(a.ndim)])


@named("matrix_transpose", "linalg.matrix_transpose")
def matrix_transpose(x: Array) -> Any:
    return x.mT


@named("expand_dims")
def expand_dims(a: Array, axis: Any) -> Any:
    added = as_tuple(axis)
    axes = reducing.checked_axes(a[(None,) * len(added)], added)
    return a[tuple(None if number in axes else slice(None) for number in range(a.ndim + len(added)))]


def at_least(ndim: int, x: Any) -> Any:
    if x.ndim >= ndim:
        return x
    return at_least(2, x)[..., None] if ndim == 3 else x[(None,) * (ndim - x.ndim)]


def _each_at_least(ndim: int, *arys: Arrays) -> Any:
    found = tuple(at_least(ndim, x) for x in arys)
    return found[0] if len(found) == 1 else found


NAMES.update({f"atleast_{ndim}d": partial(_each_at_least, ndim) for ndim in (1, 2, 3)})


@named("flip")
def flip(m: Array, axis: Any = None) -> Any:
    axes = reducing.checked_axes(m, axis)
    return m[tuple(slice(None, None, -1 if number in axes else None) for number in range(m.ndim))]


NAMES.update(flipud=partial(flip, axis=0), fliplr=partial(flip, axis=1))


@named("rot90")
def rot90(m: Array, k: Any = 1, axes: Any = (0, 1)) -> Any:
    reducing.checked_axes(m, tuple(axes))
    for _ in range(operator.index(k) % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return m


# ---- Broadcasts and repeats


@named("broadcast_to")
def broadcast_to(array: Array, shape: Any) -> Any:
    sizes = as_tuple(shape)
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{user_place()}: cannot broadcast {array.label} to {sizes}, which has a negative size.")
    return arranging.expand(array, sizes)


@named("broadcast_arrays")
def broadcast_arrays(*args: Arrays) -> Any:
    whole = args[0]
    for x in args[1:]:
        whole = functions.like(whole, x)
    return tuple(arranging.expand(x, whole.shape) for x in args)


@named("meshgrid")
def meshgrid(scope: Scope, *xi: Arrays, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    check_choice("indexing", indexing, ["xy", "ij"])
    axes = [1 - n if n < 2 <= len(xi) and indexing == "xy" else n for n in range(len(xi))]
    lines = [reshape(x, [-1 if n == axis else 1 for n in range(len(xi))]) for x, axis in zip(xi, axes, strict=True)]
    grids = lines if sparse else broadcast_arrays(*lines)
    return tuple(map(scope.made.marked, grids) if copy else grids)


@named("ix_")
def ix(*args: Arrays) -> Any:
    return tuple(reshape(x, [-1 if n == axis else 1 for n in range(len(args))]) for axis, x in enumerate(args))


@named("tile")
def tile(scope: Scope, A: Array, reps: Any) -> Any:
    return scope.made.marked(arranging.tile(A, as_tuple(reps)))


@named("repeat", ".repeat")
def repeat(scope: Scope, a: Array, repeats: Any, axis: Any = None) -> Any:
    if not is_listed(repeats):
        return scope.made.marked(arranging.repeat(a, repeats, axis))
    if len(repeats) == 1:
        return repeat(scope, a, repeats[0], axis)
    x, axis = along(a, axis)
    if x.shape[axis] != len(repeats):
        raise ShapeError(f"{user_place()}: there are {len(repeats)} repeats for an axis of size {x.sizes[axis]}.")
    pieces = [arranging.repeat(part(x, axis, n, n + 1), count, axis) for n, count in enumerate(repeats)]
    return scope.made.marked(arranging.concatenate(pieces, axis))


@named("sliding_window_view")
def sliding_window_view(x: Array, window_shape: Any, axis: Any = None) -> Any:
    widths, windows = as_tuple(window_shape), x
    axes = range(x.ndim) if axis is None else [axis_of(x, one) for one in as_tuple(axis)]
    if len(axes) != len(widths):
        raise ShapeError(f"{user_place()}: the window {widths} needs a size for each of {len(axes)} axes.")
    for number, width in zip(axes, widths, strict=True):
        if not 0 <= width <= windows.shape[number]:
            raise ShapeError(f"{user_place()}: the window {widths} does not fit {x.label}, which is {x.sizes}.")
        places = x.scope.positions(windows.shape[number] - width + 1, 0, 2) + x.scope.positions(width)
        windows = arranging.move_axis(gathering.take(windows, places, number), number + 1, -1)
    return arranging.perhaps_a_view(windows, x, "a sliding window")


# ---- Joins and splits


@named("concatenate")
def concatenate(arrays: Arrays, axis: Any = 0, *, dtype: Any = None) -> Any:
    return arranging.concatenate([along(in_type(x, dtype), axis)[0] for x in arrays], 0 if axis is None else axis)


@named("stack")
def stack(arrays: Arrays, axis: Any = 0, *, dtype: Any = None) -> Any:
    return arranging.stack([in_type(x, dtype) for x in arrays], axis)


@named("hstack")
def hstack(tup: Arrays, *, dtype: Any = None) -> Any:
    return concatenate([at_least(1, x) for x in tup], 1 if tup[0].ndim > 1 else 0, dtype=dtype)


@named("vstack")
def vstack(tup: Arrays, *, dtype: Any = None) -> Any:
    return concatenate([at_least(2, x) for x in tup], 0, dtype=dtype)


@named("dstack")
def dstack(tup: Arrays) -> Any:
    return concatenate([at_least(3, x) for x in tup], 2)


@named("column_stack")
def column_stack(tup: Arrays) -> Any:
    return concatenate([x if x.ndim > 1 else at_least(2, x).T for x in tup], 1)


@named("append")
def append(arr: Array, values: Array, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


@named("block")
def block(scope: Scope, arrays: Any) -> Any:
    def depth(nest: Any) -> int:
        return 1 + depth(nest[0]) if isinstance(nest, list) else 0

    def most_axes(nest: Any) -> int:
        return max(map(most_axes, nest)) if isinstance(nest, list) else getattr(nest, "ndim", 0)

    def joined(nest: Any) -> Any:
        if not isinstance(nest, list):
            x = as_array(scope, nest)
            return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else copied(x)
        return arranging.concatenate([joined(item) for item in nest], -depth(nest))

    ndim = max(depth(arrays), most_axes(arrays))
    return joined(arrays)


@named("insert")
def insert(arr: Array, obj: Any, values: Array, axis: Any = None) -> Any:
    x, axis = along(arr, axis)
    place = _one_place("insert", x, axis, obj, 1)
    values = arranging.move_axis(values[(None,) * (x.ndim - values.ndim)] if values.ndim < x.ndim else values, 0, axis)
    sizes = (*x.shape[:axis], values.shape[axis], *x.shape[axis + 1 :])
    added = arranging.fitted(values, sizes, x.type_, x.scope)
    return arranging.concatenate([part(x, axis, None, place), added, part(x, axis, place)], axis)


@named("delete")
def delete(arr: Array, obj: Any, axis: Any = None) -> Any:
    x, axis = along(arr, axis)
    place = _one_place("delete", x, axis, obj, 0)
    if place == -1:
        return copied(part(x, axis, None, -1))
    return arranging.concatenate([part(x, axis, None, place), part(x, axis, place + 1)], axis)


def _one_place(what: str, x: Any, axis: int, place: Any, beyond: int) -> int:
    if has_axes(place) or isinstance(place, slice):
        raise TraceError(f"{user_place()}: np.{what} is supported at one int. For more, join slices.")
    if not -x.shape[axis] <= place < x.shape[axis] + beyond:
        raise ShapeError(f"{user_place()}: index {place} is outside an axis of size {x.sizes[axis]}.")
    return operator.index(place)


@named("unstack")
def unstack(x: Array, *, axis: Any = 0) -> Any:
    return tuple(arranging.move_axis(x, axis, 0))


@named("array_split")
def array_split(ary: Array, indices_or_sections: Any, axis: Any = 0) -> Any:
    axis, cuts = axis_of(ary, axis), indices_or_sections
    if not has_axes(cuts):
        if cuts < 1:
            raise ShapeError(f"{user_place()}: cannot split {ary.label} into {cuts} parts.")
        length, longer = divmod(operator.index(ary.shape[axis]), operator.index(cuts))
        cuts = [length * number + min(number, longer) for number in range(1, cuts)]
    return [part(ary, axis, start, stop) for start, stop in itertools.pairwise((0, *cuts, None))]


NAMES.update(
    hsplit=lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(1, ary.ndim - 1)),
    vsplit=lambda ary, indices_or_sections: np.split(ary, indices_or_sections, 0),
)


# ---- Shifts and borders


@named("roll")
def roll(a: Array, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return copied(roll(along(a, None)[0], shift, 0).reshaped(a.shape))
    shifts, axes = as_tuple(shift), as_tuple(axis)
    count = max(len(shifts), len(axes))
    if {len(shifts), len(axes)} - {1, count}:
        raise ShapeError(f"{user_place()}: np.roll got {len(shifts)} shifts for {len(axes)} axes.")
    for number in range(count):
        a = arranging.roll(a, shifts[number % len(shifts)], axes[number % len(axes)])
    return a


def _pairs(what: str, given: Any, ndim: int) -> Sequence[tuple[Any, Any]]:
    """One (before, after) for each axis, from any form that broadcasts to that."""
    items = as_tuple(given)
    rows = [as_tuple(row) for row in items] if any(map(has_axes, items)) else [items]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(f"{user_place()}: {what} is {given}. Give a number, a pair, or a pair for each axis.")
    return [(rows[axis % len(rows)][0], rows[axis % len(rows)][-1]) for axis in range(ndim)]


def _folded(places: Any, length: Any, mode: str) -> Any:
    """Where each place, which may lie outside, takes its value from."""
    if mode == "edge" or length == 1:
        return functions.clip(places, 0, length - 1)
    if mode == "wrap":
        return places % length
    period = 2 * length - 2 if mode == "reflect" else 2 * length
    return functions.minimum(places % period, (period if mode == "reflect" else period - 1) - places % period)


@named("pad")
def pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    check_choice("pad's mode", mode, ["constant", "edge", "reflect", "symmetric", "wrap"])
    check_axes("pad", array, 1)
    x, values = array, _pairs("constant_values", constant_values, array.ndim)
    for axis, (before, after) in enumerate(_pairs("pad_width", pad_width, x.ndim)):
        if before < 0 or after < 0 or (mode != "constant" and x.shape[axis] == 0 and before + after):
            raise ShapeError(f"{user_place()}: cannot pad an axis of size {x.sizes[axis]} by {before} and {after}.")
        if mode == "constant":
            edges = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in (before, after)]
            first, last = (arranging.fitted(values[axis][n], edges[n], x.type_, x.scope) for n in range(2))
            x = arranging.concatenate([first, x, last], axis)
        elif before or after:
            places = x.scope.positions(before + x.shape[axis] + after) - before
            x = gathering.take(x, _folded(places, x.shape[axis], mode), axis)
    return copied(x)
