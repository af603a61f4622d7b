"""Windows that slide over an array, and convolutions as products of those."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.tracing import arranging, contracting, indexing, joining, reducing


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    size: Any
    stride: Any
    padding: Any = 0
    dilation: Any = 1

    @property
    def extent(self) -> Any:
        return (self.size - 1) * self.dilation + 1


def split(x: Any, axis: int, sweep: Sweep) -> Any:
    """The axis counts windows, and a new last one runs through each."""
    if sweep.extent > x.shape[axis] or sweep.stride < 1:
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes}, and axis {axis} has no windows of {sweep.extent} "
            f"with a step of {sweep.stride}."
        )
    count, positions = (x.shape[axis] - sweep.extent) // sweep.stride + 1, x.scope.positions
    if sweep.size == sweep.extent == sweep.stride:  # they are side by side, and so a view
        whole = x if count * sweep.size == x.shape[axis] else arranging.part(x, axis, None, count * sweep.size)
        return arranging.move_axis(arranging.unflatten(whole, axis, (count, sweep.size)), axis + 1, -1)
    found = indexing.take(x, positions(count, 0, 2) * sweep.stride + positions(sweep.size) * sweep.dilation, axis)
    return arranging.perhaps_a_view(arranging.move_axis(found, axis + 1, -1), x, "a window")


def sliding(x: Any, sweeps: Sequence[Sweep], filler: Any = 0) -> Any:
    """Over the last axes."""
    first = x.ndim - len(sweeps)
    x = joining.pad(x, [(0, 0)] * first + [(sweep.padding, sweep.padding) for sweep in sweeps], filler)
    for axis, sweep in enumerate(sweeps, start=first):
        x = split(x, axis, sweep)
    return x


def convolve(x: Any, weight: Any, sweeps: Sequence[Sweep], groups: Any) -> Any:
    """Of (batch, channels, *places) with (outputs, channels / groups, *window). The window is not flipped."""
    rank = len(sweeps)
    patches = sliding(x, sweeps)
    if weight.shape[0] == groups == x.shape[1]:  # each channel has its own filter, so there is no matrix
        terms = patches * weight[(slice(None), 0) + (None,) * rank]
        total = reducing.sum(terms, tuple(range(-rank, 0)))
        return total.retyped(terms.type_) if terms.type_.is_inexact else total.converted(terms.type_)
    places, taps = string.ascii_uppercase[:rank], string.ascii_uppercase[rank : 2 * rank]
    patches = arranging.unflatten(patches, 1, (groups, weight.shape[1]))
    filters = arranging.unflatten(weight, 0, (groups, weight.shape[0] // groups))
    sums = contracting.einsum(f"ngc{places}{taps},goc{taps}->ngo{places}", patches, filters)
    return arranging.flatten(sums, 1, 2)
