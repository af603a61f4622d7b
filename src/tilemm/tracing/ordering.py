"""Sorts, top-k and quantiles. NaN is the largest value, and the lowest index wins a tie."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from tilemm.errors import DTypeError, OptionError, ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import INT64, Kind
from tilemm.ir.primitives import Top
from tilemm.ir.primitives.ranks import LONGEST_SORT, MOST_SELECTED
from tilemm.ir.values import ArrayValue, array_argument
from tilemm.tracing import arranging, indexing
from tilemm.tracing.functions import ceil, floor, where
from tilemm.tracing.pytree import leaves


class TopK(NamedTuple):
    values: Any
    indices: Any


def is_before(low: Any, high: Any) -> Any:
    return (low < high) | ((low == low) & (high != high))


def ranked(x: Any, axis: Any, count: int | None = None, descends: bool = False) -> tuple[Any, Any]:
    """The values and the indices of the first so many elements in order, or of all."""
    if x.type_.kind is Kind.COMPLEX:
        raise DTypeError(f"{user_place()}: {x.label} is complex, and so has no order. Take its .real or abs() first.")
    axis = arranging.axis_of(x, axis)
    if count is not None and count > MOST_SELECTED and x.shape[axis] > LONGEST_SORT:
        raise ShapeError(
            f"{user_place()}: k is {count}, and along an axis of more than {LONGEST_SORT} elements the limit is "
            f"{MOST_SELECTED}. Lower it, or return {x.label} and select after the call."
        )
    return Top(axis, count, bool(descends)).of(x)


def topk(z: Any, k: Any, axis: Any = -1, largest: bool = True) -> TopK:
    z = array_argument("topk", z)
    try:
        count = operator.index(k)
    except TypeError:
        raise ShapeError(f"{user_place()}: k is {k!r}. Give an int.") from None
    size = z.shape[arranging.axis_of(z, axis)]
    if not 0 <= count <= size:
        raise ShapeError(
            f"{user_place()}: k is {count}, and that axis of {z.label} has {size} elements. Give 0 to {size}."
        )
    return TopK(*ranked(z, axis, count, largest))


def as_rows(x: Any, axes: tuple[int, ...]) -> Any:
    """With these axes merged into a last one."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return arranging.flatten(arranging.permuted(x, [*others, *axes]), len(others)) if axes else x[..., None]


def check_q(q: Any, most: int = 1) -> None:
    """A trace cannot know the values of an array, so those give NaN instead."""
    for one in q if isinstance(q, range) else leaves(q):
        if not isinstance(one, ArrayValue) and not 0 <= one <= most:
            raise OptionError(f"{user_place()}: q is {one}. Give a number from 0 to {most}.")


def quantiles(x: Any, fractions: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    """Interpolated linearly, with the axes of `fractions` first. A NaN makes them all NaN."""
    rows, line = as_rows(x, axes), fractions.reshaped([-1])
    ordered, ranks = ranked(rows, -1)[0], line * (rows.shape[-1] - 1)
    below, above = (indexing.take(ordered, rank.converted(INT64), -1) for rank in (floor(ranks), ceil(ranks)))
    found, largest = lerp(below, above, ranks - floor(ranks)), ordered[..., -1:]
    found = where((line < 0) | (line > 1), math.nan, where(largest != largest, largest, found))
    found = arranging.move_axis(found, -1, 0)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    return arranging.copied(found.reshaped((*fractions.shape, *kept)))


def lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that both are exact."""
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))
