"""Gathers, scatters and dynamic slices: windows of an array, at starts that other arrays hold.

Each mode treats a start that is out of range as it does in XLA.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from tilemm.interop.jaxpr.table import Equation, Lowering, entry
from tilemm.ir.dtypes import INT64
from tilemm.ir.primitives import Assemble, Transpose
from tilemm.tracing import arranging, functions, gathering


class _Windows:
    """All the windows together are "the values". They are taken along the first axis of the array as a table.

    Each of the table's other axes is one of the values' too. The values' remaining axes, the free ones, are merged.
    """

    def __init__(
        self, x: Any, sizes: Sequence[int], starts: Mapping[int, Any], shape: Sequence[int], places: Mapping[int, int]
    ) -> None:
        """`sizes` are one window's, and `starts` broadcast against the values, which have this `shape`.

        `places` gives, for each of x's axes that the values have, which of theirs it is.
        """
        scope, self._x, self._shape = x.scope, x, shape
        kept = [axis for axis, place in places.items() if shape[place] == x.sizes[axis]]
        self._indexed = [axis for axis in range(x.ndim) if axis not in kept]
        self._free = [place for place in range(len(shape)) if place not in map(places.get, kept)]
        self._table_order = Transpose((*self._indexed, *kept))
        self._values_order = Transpose((*self._free, *(places[axis] for axis in kept)))

        self._flat = scope.zeros([1] * len(shape), INT64)
        self.inside = self._flat == 0
        for axis in range(x.ndim):
            index = scope.positions(sizes[axis], places[axis], len(shape)) if axis in places else 0
            if axis in starts:
                start, last = starts[axis].converted(INT64), x.sizes[axis] - sizes[axis]
                self.inside &= (start >= 0) & (start <= last)
                index = index + functions.clip(start, 0, last)
            if axis in self._indexed:
                self._flat = self._flat * x.sizes[axis] + index

    def read(self) -> Any:
        found = gathering.take_along_axis(self._table(), self._merged(self._flat), 0)
        return _restored(found, self._shape, self._values_order)

    def written(self, values: Any, adds: bool, clips: bool) -> Any:
        flat = self._flat if clips else functions.where(self.inside, self._flat, gathering.OUTSIDE)
        write = gathering.add_along_axis if adds else gathering.put_along_axis
        changed = write(self._table(), self._merged(flat), self._merged(values), 0)
        return _restored(changed, self._x.sizes, self._table_order)

    def _table(self) -> Any:
        return _with_first_merged(arranging.permuted(self._x, self._table_order.axes), len(self._indexed))

    def _merged(self, values: Any) -> Any:
        sizes = [self._shape[place] if place in self._free else own for place, own in enumerate(values.sizes)]
        turned = arranging.permuted(arranging.expand(values, sizes), self._values_order.axes)
        return _with_first_merged(turned, len(self._free))


def _with_first_merged(x: Any, count: int) -> Any:
    return x if count == 1 else x.reshaped((math.prod(x.sizes[:count]), *x.sizes[count:]))


def _restored(merged: Any, shape: Sequence[int], order: Transpose) -> Any:
    sizes = tuple(shape[axis] for axis in order.axes)
    return arranging.permuted(merged if merged.sizes == sizes else merged.reshaped(sizes), order.inverse.axes)


def _components(indices: Any) -> list[Any]:
    """Along the last axis. JAX has joined them for the primitive's sake, and nothing needs to."""
    node, count = indices.scope.nodes[indices.node], indices.sizes[-1]
    if isinstance(node.op, Assemble) and len(node.op.places) == count:
        pieces = [*map(indices.scope.wrap, node.args[1:])]
        if all(piece.sizes == (*indices.sizes[:-1], 1) for piece in pieces):
            return [piece[..., 0] for piece in pieces]
    return [indices[..., number] for number in range(count)]


def _windows_of(
    lowering: Lowering, x: Any, indices: Any, shape: Sequence[int], numbers: Sequence[Sequence[int]]
) -> _Windows:
    """A gather's dimension numbers and a scatter's have the same five fields, under other names."""
    window_places, collapsed, started, batch_axes, index_batch_axes = numbers
    index_places = [place for place in range(len(shape)) if place not in window_places]
    window_axes = [axis for axis in range(x.ndim) if axis not in (*collapsed, *batch_axes)]
    places = dict(zip(window_axes, window_places, strict=True))
    places |= {axis: index_places[own] for axis, own in zip(batch_axes, index_batch_axes, strict=True)}
    starts = {}
    for axis, start in zip(started, _components(indices), strict=True):
        is_a_row_each = axis in collapsed and start.sizes == (x.sizes[axis],) and index_places[0] not in places.values()
        if is_a_row_each and np.array_equal(lowering.known(start), np.arange(x.sizes[axis])):
            places[axis] = index_places[0]  # `z[arange(len(z)), labels]`, which needs no merging of z's axes
        else:
            starts[axis] = start[tuple(None if place in window_places else slice(None) for place in range(len(shape)))]
    sizes = [shape[places[axis]] if axis in places else 1 for axis in range(x.ndim)]
    return _Windows(x, sizes, starts, shape, dict(sorted(places.items())))


@entry("gather")
def _gather(equation: Equation, x: Any, indices: Any, dimension_numbers: Any, mode: Any, fill_value: Any) -> Any:
    windows = _windows_of(equation.lowering, x, indices, equation.shape, dimension_numbers)
    found = windows.read()
    if mode == GatherScatterMode.FILL_OR_DROP:
        fill = equation.lowering.array(np.asarray(fill_value).astype(x.type_.numpy))
        return functions.where(windows.inside, found, fill)
    if mode == GatherScatterMode.CLIP or not x.type_.is_inexact:
        return found
    return functions.where(windows.inside, found, functions.detach(found))  # XLA clips it, and drops its gradient


@entry("scatter", "scatter-add", "scatter-sub")
def _scatter(equation: Equation, x: Any, indices: Any, values: Any, dimension_numbers: Any, mode: Any) -> Any:
    lowering, name, clips = equation.lowering, equation.own.primitive.name, mode == GatherScatterMode.CLIP
    if name == "scatter" and equation.own.params["update_jaxpr"] is not None:
        raise equation.refusal("`.at[...].apply`", "Use `.at[...].set`.")
    values, adds = -values if name == "scatter-sub" else values, name != "scatter"
    _, collapsed, started, _, _ = dimension_numbers
    if indices.ndim == 1 and (known := lowering.known(indices)) is not None:
        window = values[tuple(None if axis in collapsed else slice(None) for axis in range(x.ndim))]
        starts = [dict(zip(started, known.tolist(), strict=True)).get(axis, 0) for axis in range(x.ndim)]
        key = _slices(x, starts, window.sizes)
        is_inside = all((own.start or 0) == start for own, start in zip(key, starts, strict=True))
        return _with_window(x, key, x[key] + window if adds else window) if clips or is_inside else x
    return _windows_of(lowering, x, indices, values.sizes, dimension_numbers).written(values, adds, clips)


@entry("dynamic_slice")
def _dynamic_slice(equation: Equation, x: Any, *starts: Any) -> Any:
    if None not in (known := _known(equation.lowering, starts)):
        return x[_slices(x, known, equation.shape)]
    return _one_window(x, starts, equation.shape).read()


@entry("dynamic_update_slice")
def _dynamic_update_slice(equation: Equation, x: Any, window: Any, *starts: Any) -> Any:
    if None not in (known := _known(equation.lowering, starts)):
        return _with_window(x, _slices(x, known, window.sizes), window)
    return _one_window(x, starts, window.sizes).written(window, adds=False, clips=True)


def _known(lowering: Lowering, starts: Sequence[Any]) -> list[Any]:
    return [None if (known := lowering.known(start)) is None else int(known) for start in starts]


def _one_window(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> _Windows:
    moving = {axis: start for axis, start in enumerate(starts) if sizes[axis] < x.sizes[axis]}
    return _Windows(x, sizes, moving, sizes, {axis: axis for axis in range(x.ndim)})


def _slices(x: Any, starts: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    """The window is moved to lie inside x."""
    firsts = (min(max(start, 0), own - size) for start, size, own in zip(starts, sizes, x.sizes, strict=True))
    bounds = zip(firsts, sizes, x.sizes, strict=True)
    return tuple(slice(None) if size == own else slice(first, first + size) for first, size, own in bounds)


def _with_window(x: Any, key: tuple[slice, ...], window: Any) -> Any:
    whole = arranging.copied(x)
    x.scope.write(whole[key], window)
    return arranging.copied(whole)
