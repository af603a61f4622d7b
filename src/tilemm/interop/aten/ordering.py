"""Sorts, and elements of a given rank."""

from __future__ import annotations

from typing import Any

from tilemm.errors import DTypeError, OptionError, ShapeError
from tilemm.interop.aten.table import Unsupported, axes_of, entry, in_type, with_gradients
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import INT32
from tilemm.ir.values import ArrayValue
from tilemm.tracing import arranging, gathering, making, reducing
from tilemm.tracing.arranging import along
from tilemm.tracing.functions import detach, where
from tilemm.tracing.ordering import check_q, is_before, quantiles, ranked, topk


def _size(x: Any, dim: Any, needed: Any = 0) -> Any:
    size = x.shape[arranging.axis_of(x, dim)]
    if not 0 <= needed <= size:
        raise ShapeError(f"{user_place()}: k is {needed}, and that axis of {x.label} has {size} elements. Lower it.")
    return size


@entry("sort.default", "sort.stable")
def sort(x: Any, dim: Any, descending: bool, *, stable: bool | None = None) -> Any:
    return ranked(x, dim, descends=descending)


@entry("topk.default")
def top(x: Any, count: Any, dim: Any, largest: bool, is_sorted: bool) -> Any:
    return tuple(topk(x, count, dim, largest))


@entry("kthvalue.default")
def kth_smallest(x: Any, k: Any, dim: Any, keepdim: bool) -> Any:
    _size(x, dim, k if k > 0 else -1)
    rank = (x.scope.positions(1) + (k - 1)).reshaped([1] * x.ndim)
    found = tuple(gathering.take_along_axis(one, rank, dim) for one in ranked(x, dim))
    return found if keepdim else tuple(along(one, dim, 0) for one in found)


@entry("quantile.default", "quantile.scalar")
def quantile(x: Any, fractions: Any, dim: Any, keepdim: bool, *, interpolation: str) -> Any:
    if interpolation != "linear":
        raise Unsupported("its interpolation must be linear")
    if not x.type_.is_inexact:
        raise DTypeError(f"{user_place()}: quantile needs floats, and {x.label} is {x.type_}. Use .float() first.")
    check_q(fractions)
    fractions = fractions if isinstance(fractions, ArrayValue) else making.full(x.scope, (), fractions, x.type_.compute)
    return in_type(quantiles(x, fractions, axes_of(x, dim), keepdim), x.type_)


@entry("searchsorted.Tensor")
def places_among(edges: Any, x: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Any) -> Any:
    """It counts the edges that come first, so their order does not matter."""
    if side not in (None, "left", "right"):
        raise OptionError(f"{user_place()}: side is {side!r}. Use 'left' or 'right'.")
    edges, x = edges if edges.ndim == 1 else edges[..., None, :], x[..., None]
    counts = reducing.sum(~is_before(x, edges) if right or side == "right" else is_before(edges, x), -1)
    return counts.converted(INT32) if out_int32 else counts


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
    return where(has_nan, largest.retyped(x.type_), values), where(has_nan, where_largest, indices)
