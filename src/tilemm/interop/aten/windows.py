"""Convolutions and pools, as sums over windows that are gathered first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import TABLE, Unsupported, entry, in_type, with_gradients
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import Kind
from tilemm.tracing import arranging, functions, gathering, joining, reducing
from tilemm.tracing.arranging import along
from tilemm.tracing.windows import Sweep, convolve, sliding, split


def _sweeps(rank: int, *settings: Any) -> list[Sweep]:
    """torch takes one number for all axes."""
    lists = [list(one) if isinstance(one, tuple | list) else [one] for one in settings]
    return [Sweep(*own) for own in zip(*(one * rank if len(one) == 1 else one for one in lists), strict=True)]


@entry("unfold")
def unfold(x: Any, dim: Any, size: Any, step: Any) -> Any:
    return split(x, arranging.axis_of(x, dim), Sweep(size, step)) if x.ndim else x[None][:size]


@entry("convolution")
def convolution(
    x: Any,
    weight: Any,
    bias: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    extra: Any,
    groups: Any,
) -> Any:
    if is_transposed:
        return _transposed_convolution(x, weight, bias, strides, padding, dilation, extra, groups)
    if x.ndim != weight.ndim or x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes} and {weight.label} is {weight.sizes}. "
            f"With groups={groups}, the weight must be (outputs, channels / groups, *window)."
        )
    rank = x.ndim - 2
    if autocast := x.scope.dialect.autocast():  # before the gather, which copies each element many times
        x, weight = (x.scope.wrap(x.scope.autocast_operand(one.node, autocast)) for one in (x, weight))
    result = convolve(x, weight, _sweeps(rank, weight.shape[2:], strides, padding, dilation), groups)
    return result if bias is None else result + bias[(slice(None),) + (None,) * rank]


def _transposed_convolution(
    x: Any, weight: Any, bias: Any, strides: Any, padding: Any, dilation: Any, extra: Any, groups: Any
) -> Any:
    """An ordinary one, with the filters reversed and zeros between x's elements."""
    rank = x.ndim - 2
    sweeps = _sweeps(rank, weight.shape[2:], strides, padding, dilation)
    for axis, (sweep, added) in enumerate(zip(sweeps, extra * rank, strict=False), start=2):
        spread = joining.pad(along(x, axis, None), [(0, 0)] * axis + [(0, sweep.stride - 1)])
        x = arranging.flatten(arranging.move_axis(spread, axis, axis + 1), axis, axis + 1)
        edge = sweep.extent - 1 - sweep.padding
        x = joining.pad(x, [(0, 0)] * axis + [(edge, edge + added - (sweep.stride - 1))])
    grouped = arranging.unflatten(weight[(..., *[slice(None, None, -1)] * rank)], 0, (groups, -1))
    filters = arranging.flatten(arranging.move_axis(grouped, 2, 1), 0, 1)
    return convolution(x, filters, bias, 1, 0, dilation, False, 0, groups)


def average_pool(
    rank: int, x: Any, sizes: Any, strides: Any, padding: Any, ceil_mode: bool, counts_padding: bool, divisor: Any
) -> Any:
    sweeps = _sweeps(rank, sizes, strides or sizes, padding)
    axes = list(enumerate(sweeps, start=x.ndim - rank))
    _check_last_windows(x, sweeps, ceil_mode)
    if divisor is None:
        divisor = math.prod(one.size if counts_padding else _count_inside(x, axis, one) for axis, one in axes)
    return in_type(reducing.sum(sliding(x, sweeps), tuple(range(-rank, 0))) / divisor, x.type_)


def _count_inside(x: Any, axis: int, sweep: Sweep) -> Any:
    count = (x.shape[axis] + 2 * sweep.padding - sweep.size) // sweep.stride + 1
    starts = x.scope.positions(count, axis, x.ndim) * sweep.stride - sweep.padding
    return functions.minimum(starts + sweep.size, x.shape[axis]) - functions.maximum(starts, 0)


def max_pool(rank: int, x: Any, sizes: Any, strides: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    sweeps = _sweeps(rank, sizes, strides or sizes, padding, dilation)
    _check_last_windows(x, sweeps, ceil_mode)
    lowest = -math.inf if x.type_.kind is Kind.FLOAT else int(np.iinfo(x.type_.numpy).min)
    windows = arranging.flatten(sliding(x, sweeps, lowest), -rank, -1)
    return in_type(reducing.extreme("max", windows, -1, False).values, x.type_)


def _check_last_windows(x: Any, sweeps: Sequence[Sweep], ceil_mode: bool) -> None:
    pairs = zip(x.shape[-len(sweeps) :], sweeps, strict=True)
    if ceil_mode and any((size + 2 * one.padding - one.extent) % one.stride for size, one in pairs):
        raise Unsupported("ceil_mode leaves it a last window that is cut short")


@entry("max_unpool2d", "max_unpool3d")
def unpooled(x: Any, places: Any, sizes: Sequence[Any], *_: Any) -> Any:
    """Overlapping windows can name one place, and each of them gets its gradient."""
    values, places = (arranging.flatten(one, -len(sizes), -1) for one in (x, places))
    blank = x.scope.zeros((*values.shape[:-1], math.prod(sizes)), x.type_)
    spread = gathering.put_along_axis(blank, places, values, -1)
    spread = with_gradients(spread, (values, lambda g: gathering.take_along_axis(g, places, -1)))
    return arranging.copied(arranging.unflatten(spread, -1, sizes))


TABLE.update({f"avg_pool{rank}d": partial(average_pool, rank) for rank in (2, 3)})
TABLE.update({f"max_pool{rank}d": partial(max_pool, rank) for rank in (1, 2, 3)})
