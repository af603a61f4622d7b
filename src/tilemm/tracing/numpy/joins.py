"""NumPy's functions that join, split, shift and pad."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.tracing import arranging, functions, indexing, joining
from tilemm.tracing.arranging import axis_of, copied, part
from tilemm.tracing.numpy.shapes import at_least
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    Arrays,
    Scope,
    as_array,
    as_tuple,
    check_axes,
    check_choice,
    flattened,
    has_axes,
    in_type,
    named,
    with_axis,
)

# ---- Joins and splits


@named("concatenate")
def concatenate(arrays: Arrays, axis: Any = 0, *, dtype: Any = None) -> Any:
    return joining.concatenate([with_axis(in_type(x, dtype), axis)[0] for x in arrays], 0 if axis is None else axis)


@named("stack")
def stack(arrays: Arrays, axis: Any = 0, *, dtype: Any = None) -> Any:
    return joining.stack([in_type(x, dtype) for x in arrays], axis)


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
        return joining.concatenate([joined(item) for item in nest], -depth(nest))

    ndim = max(depth(arrays), most_axes(arrays))
    return joined(arrays)


@named("insert")
def insert(arr: Array, obj: Any, values: Array, axis: Any = None) -> Any:
    x, axis = with_axis(arr, axis)
    place = _one_place("insert", x, axis, obj, 1)
    values = arranging.move_axis(values[(None,) * (x.ndim - values.ndim)] if values.ndim < x.ndim else values, 0, axis)
    sizes = (*x.shape[:axis], values.shape[axis], *x.shape[axis + 1 :])
    added = arranging.fitted(values, sizes, x.type_, x.scope)
    return joining.concatenate([part(x, axis, None, place), added, part(x, axis, place)], axis)


@named("delete")
def delete(arr: Array, obj: Any, axis: Any = None) -> Any:
    x, axis = with_axis(arr, axis)
    place = _one_place("delete", x, axis, obj, 0)
    if place == -1:
        return copied(part(x, axis, None, -1))
    return joining.concatenate([part(x, axis, None, place), part(x, axis, place + 1)], axis)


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
    return list(joining.pieces(ary, axis, cuts))


@named("split")
def split(ary: Array, indices_or_sections: Any, axis: Any = 0) -> Any:
    axis, cuts = axis_of(ary, axis), indices_or_sections
    if not has_axes(cuts):
        joining.check_at_least("the number of parts", cuts, 1)
        if (size := ary.shape[axis]) % cuts:
            raise ShapeError(f"{user_place()}: {ary.label}'s size of {size} does not split into {cuts} equal parts.")
        cuts = [size // cuts * number for number in range(1, cuts)]
    return list(joining.pieces(ary, axis, cuts))


NAMES.update(
    hsplit=lambda ary, indices_or_sections: split(ary, indices_or_sections, min(1, ary.ndim - 1)),
    vsplit=lambda ary, indices_or_sections: split(ary, indices_or_sections, 0),
)


# ---- Shifts and borders


@named("roll")
def roll(a: Array, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return copied(roll(flattened(a), shift, 0).reshaped(a.shape))
    shifts, axes = as_tuple(shift), as_tuple(axis)
    count = max(len(shifts), len(axes))
    if {len(shifts), len(axes)} - {1, count}:
        raise ShapeError(f"{user_place()}: np.roll got {len(shifts)} shifts for {len(axes)} axes.")
    for number in range(count):
        a = joining.roll(a, shifts[number % len(shifts)], axes[number % len(axes)])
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
            x = joining.concatenate([first, x, last], axis)
        elif before or after:
            places = x.scope.positions(before + x.shape[axis] + after) - before
            x = indexing.take(x, _folded(places, x.shape[axis], mode), axis)
    return copied(x)
