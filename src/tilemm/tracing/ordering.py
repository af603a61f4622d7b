"""Sorting a short axis, by counting the elements that come before each. NaN is the largest. It is stable."""

from __future__ import annotations

from typing import Any

from tilemm.errors import TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import INT64
from tilemm.tracing import arranging, gathering, reducing
from tilemm.tracing.functions import detach, floor, where

_LONGEST_AXIS = 2**12  # the time grows with its square


def is_before(low: Any, high: Any) -> Any:
    return (low < high) | ((low == low) & (high != high))


def ranked(x: Any, axis: Any, ranks: Any = None, descends: bool = False) -> tuple[Any, Any]:
    """The values and the indices of the elements with these ranks, which are a vector, or of all."""
    axis, scope = arranging.axis_of(x, axis), x.scope
    if x.shape[axis] > _LONGEST_AXIS:
        raise TraceError(
            f"{user_place()}: a fused function can put {_LONGEST_AXIS} elements in order, and that axis has "
            f"{x.sizes[axis]}. Sort before or after the call."
        )
    ranks = scope.positions(x.shape[axis]) if ranks is None else ranks
    rows = arranging.move_axis(x, axis, -1)
    places = scope.positions(rows.shape[-1], x.ndim - 1, x.ndim)
    keys = gathering.stored(detach(rows), x.ndim - 1)
    own, other = keys[..., None], keys[..., None, :]
    is_tied = (own == other) | ((own != own) & (other != other))
    comes_first = is_before(own, other) if descends else is_before(other, own)
    found = reducing.sum(comes_first | (is_tied & (places[..., None, :] < places[..., None])), -1)
    indices = reducing.sum(where(found[..., None, :] == ranks[:, None], places[..., None, :], 0), -1)
    return tuple(arranging.move_axis(one, -1, axis) for one in (gathering.take_along_axis(rows, indices, -1), indices))


def as_rows(x: Any, axes: tuple[int, ...]) -> Any:
    """With these axes merged into a last one."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return arranging.flatten(arranging.permuted(x, [*others, *axes]), len(others)) if axes else x[..., None]


def quantiles(x: Any, shares: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    """Interpolated linearly, with the axes of `shares` first. A NaN makes them all NaN."""
    rows = as_rows(x, axes)
    ordered, ranks = ranked(rows, -1)[0], shares.reshaped([-1]) * (rows.shape[-1] - 1)
    below, above = (gathering.take(ordered, rank.converted(INT64), -1) for rank in (floor(ranks), -floor(-ranks)))
    found, largest = lerp(below, above, ranks - floor(ranks)), ordered[..., -1:]
    found = arranging.move_axis(where(largest != largest, largest, found), -1, 0)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    return arranging.copied(found.reshaped((*shares.shape, *kept)))


def lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that both are exact."""
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))
