"""Sorting a short axis, by counting the elements that come before each. NaN is the largest. It is stable."""

from __future__ import annotations

from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import Unsupported, along, entry
from tilemm.ir.builder import user_place
from tilemm.tracing import arranging, gathering, reducing
from tilemm.tracing.functions import detach, where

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


@entry("median.dim")
def median(x: Any, dim: Any, keepdim: bool) -> Any:
    """The lower of two in the middle, or the first NaN."""
    values, indices = kth_smallest(x, (_size(x, dim) + 1) // 2, dim, keepdim)
    largest, where_largest = reducing.extreme("max", x, dim, keepdim)
    has_nan = largest != largest
    return where(has_nan, arranging.retyped(largest, x.type_), values), where(has_nan, where_largest, indices)
