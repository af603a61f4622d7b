"""Sorting a short axis, by counting the elements that come before each. NaN is the largest. It is stable."""

from __future__ import annotations

from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.pointwise import lerp
from tilemm.interop.aten.table import Unsupported, along, axes_of, entry, in_type, with_gradients
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import INT64
from tilemm.ir.values import ArrayValue
from tilemm.tracing import arranging, gathering, making, reducing
from tilemm.tracing.functions import detach, floor, where

_LONGEST_AXIS = 2**12  # the time grows with its square


def _ranked(x: Any, dim: Any, ranks: Any, descends: bool) -> tuple[Any, Any]:
    """The values and the indices of the elements with these ranks, which are a vector."""
    axis, scope = arranging.axis_of(x, dim), x.scope
    if x.shape[axis] > _LONGEST_AXIS:
        raise Unsupported(f"it can put {_LONGEST_AXIS} elements in order, and that axis has {x.sizes[axis]}")
    rows = arranging.move_axis(x, axis, -1)
    places = scope.positions(rows.shape[-1], x.ndim - 1, x.ndim)
    keys = gathering.stored(detach(rows), x.ndim - 1)
    own, other = keys[..., None], keys[..., None, :]
    low, high = (own, other) if descends else (other, own)
    is_before = (low < high) | ((low == low) & (high != high))
    is_tied = (own == other) | ((own != own) & (other != other))
    found = reducing.sum(is_before | (is_tied & (places[..., None, :] < places[..., None])), -1)
    indices = reducing.sum(where(found[..., None, :] == ranks[:, None], places[..., None, :], 0), -1)
    return tuple(arranging.move_axis(one, -1, axis) for one in (gathering.take_along_axis(rows, indices, -1), indices))


def _size(x: Any, dim: Any, needed: Any = 0) -> Any:
    size = x.shape[arranging.axis_of(x, dim)]
    if not 0 <= needed <= size:
        raise ShapeError(f"{user_place()}: k is {needed}, and that axis of {x.label} has {size} elements. Lower it.")
    return size


@entry("sort.default", "sort.stable")
def sort(x: Any, dim: Any, descending: bool, *, stable: bool | None = None) -> Any:
    return _ranked(x, dim, x.scope.positions(_size(x, dim)), descending)


@entry("topk.default")
def top(x: Any, count: Any, dim: Any, largest: bool, is_sorted: bool) -> Any:
    _size(x, dim, count)
    return _ranked(x, dim, x.scope.positions(count), largest)


@entry("kthvalue.default")
def kth_smallest(x: Any, k: Any, dim: Any, keepdim: bool) -> Any:
    _size(x, dim, k if k > 0 else -1)
    found = _ranked(x, dim, x.scope.positions(1) + (k - 1), descends=False)
    return found if keepdim else tuple(along(one, dim, 0) for one in found)


@entry("quantile.default", "quantile.scalar")
def quantile(x: Any, shares: Any, dim: Any, keepdim: bool, *, interpolation: str) -> Any:
    if interpolation != "linear":
        raise Unsupported("its interpolation must be linear")
    axes = axes_of(x, dim)
    rows = x.reshaped([-1]) if dim is None or not x.ndim else arranging.move_axis(x, dim, -1)
    shares = shares if isinstance(shares, ArrayValue) else making.full(x.scope, (), shares, x.type_.compute)
    ordered, ranks = sort(rows, -1, False)[0], shares.reshaped([-1]) * (rows.shape[-1] - 1)
    below, above = (gathering.take(ordered, rank.converted(INT64), -1) for rank in (floor(ranks), -floor(-ranks)))
    found = in_type(lerp(below, above, ranks - floor(ranks)), x.type_)
    largest = ordered[..., -1:]
    found = arranging.move_axis(where(largest != largest, largest, found), -1, 0)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    return arranging.copied(found.reshaped((*shares.shape, *kept)))


@entry("median.default")
def median_of_all(x: Any) -> Any:
    """Equal elements share its gradient."""
    keys = gathering.stored(detach(x).reshaped([-1]), 0)
    middle = median(keys, 0, False)[0]
    is_middle = ((keys == middle) | (keys != keys)).reshaped(x.shape)
    return with_gradients(middle, (x, lambda g: where(is_middle, g / reducing.sum(is_middle), 0)))


@entry("median.dim")
def median(x: Any, dim: Any, keepdim: bool) -> Any:
    """The lower of two in the middle, or the first NaN."""
    values, indices = kth_smallest(x, (_size(x, dim) + 1) // 2, dim, keepdim)
    largest, where_largest = reducing.extreme("max", x, dim, keepdim)
    has_nan = largest != largest
    return where(has_nan, arranging.retyped(largest, x.type_), values), where(has_nan, where_largest, indices)
