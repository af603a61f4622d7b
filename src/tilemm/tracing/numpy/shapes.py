"""NumPy's functions that reshape, transpose, broadcast and repeat."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.values import ArrayValue
from tilemm.tracing import arranging, functions, indexing, joining, reducing
from tilemm.tracing.arranging import axis_of, copied, part
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    Arrays,
    Scope,
    as_tuple,
    check_choice,
    is_listed,
    is_number,
    like_number,
    named,
    with_axis,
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


@named("transpose")
def transpose(a: Array, axes: Any = None) -> Any:
    return arranging.transposed(a, axes)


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
    if len(reducing.checked_axes(m, tuple(axes))) != 2:
        raise ShapeError(f"{user_place()}: the axes are {axes}. Give the two that span the plane of the rotation.")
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
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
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
    x, axis = with_axis(a, axis)
    if x.shape[axis] != len(repeats):
        raise ShapeError(f"{user_place()}: there are {len(repeats)} repeats for an axis of size {x.sizes[axis]}.")
    if any(count < 0 for count in filter(is_number, repeats)):
        raise ShapeError(f"{user_place()}: the repeats are {repeats}. Give none below 0.")
    pieces = [arranging.repeat(part(x, axis, n, n + 1), count, axis) for n, count in enumerate(repeats)]
    return scope.made.marked(joining.concatenate(pieces, axis))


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
        windows = arranging.move_axis(indexing.take(windows, places, number), number + 1, -1)
    return arranging.perhaps_a_view(windows, x, "a sliding window")
