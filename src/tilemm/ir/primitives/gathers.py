"""Elements in places that an array of indices decides. A negative index counts from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir import subscripts
from tilemm.ir.dtypes import INT64, Kind
from tilemm.ir.primitives.places import Transpose
from tilemm.ir.primitives.table import are_arrays, are_sizes, check_agreement, primitive
from tilemm.ir.rules import Argument, AxisMap, Primitive, Typed, aligned_axes, all_below, broadcast_shapes
from tilemm.ir.subscripts import Shape


def is_inside(indices: Any, size: Any) -> Any:
    return (indices < size) & (indices >= -size)


def is_chosen(positions: Any, indices: Any, size: Any) -> Any:
    """Whether each traced position is the one that its index names. Only the comparison is done for each pair."""
    indices = indices.converted(INT64)
    return positions == indices.ops.where(indices < 0, indices + size, indices)


@primitive
@dataclass(frozen=True)
class Take(Primitive):
    """`numpy.take_along_axis`, with the other axes broadcast. An index out of range gives NaN, or 0 for integers."""

    name, arity, sums = "take", (2,), True
    axis: int

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        table, indices = args
        typed = node.dtype is table.dtype and indices.dtype.kind is Kind.INTEGER
        return (
            are_arrays(*args)
            and typed
            and node.ndim == table.ndim == indices.ndim
            and all_below((self.axis,), node.ndim)
        )

    def shape(self, *args: Argument) -> Shape:
        table, indices = args
        common = broadcast_shapes((*table.shape[: self.axis], 1, *table.shape[self.axis + 1 :]), indices.shape)
        if common is None:
            raise ShapeError(
                f"{table.name} is {table.shape} and its indices are {indices.shape}. "
                f"Apart from axis {self.axis}, each size must be equal in both, or 1 in one."
            )
        return common

    def numpy(self, *args: Any) -> Any:
        table, indices = args[0], args[1].astype(np.int64)
        inside = is_inside(indices, table.shape[self.axis])
        if table.size:
            found = np.take_along_axis(table, np.where(inside, indices, 0), self.axis)
        else:  # nothing can be read, and only the shape counts
            found = table.sum(self.axis, keepdims=True)
        missing = np.nan if table.dtype.kind in "fc" else 0
        return np.where(inside, found, table.dtype.type(missing))

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        table, indices = args
        if all(indices.sizes[axis] == 1 for axis in self._summed(table)):  # no two meet, so it is a mask
            positions = table.scope.positions(table.shape[self.axis], self.axis, table.ndim)
            return g.ops.where(is_chosen(positions, indices, table.shape[self.axis]), g, 0)
        return self.scattered(g.converted(out.type_), indices, table)

    def scattered(self, values: Any, indices: Any, table: Any, rounded: bool = False) -> Any:
        """The transpose of this gather, on traced values. `table` lends its shape."""
        summed = self._summed(table)
        columns = [axis for axis in range(table.ndim) if axis not in summed and indices.sizes[axis] == 1]
        batch = [axis for axis in range(table.ndim) if axis not in (*summed, *columns)]
        order, shape = Transpose((*batch, *summed, *columns)), values.shape
        depth, width = (math.prod(shape[axis] for axis in axes) for axes in (summed, columns))
        outer = [shape[axis] for axis in batch]
        values = values.derived(order).reshaped((*outer, depth, width))
        indices = indices.derived(order).reshaped((*outer, depth))
        sums = values.sibling(Scatter(), values, indices, table.shape[self.axis])
        sums = sums.converted(sums.type_) if rounded else sums
        return sums.reshaped([table.shape[axis] for axis in order.axes]).derived(order.inverse)

    def _summed(self, table: Any) -> list[int]:
        return [axis for axis, size in enumerate(table.sizes) if axis == self.axis or size == 1]

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        table, indices = (aligned_axes(shape, arg) for arg in args)
        return [{own: axis for own, axis in table.items() if axis != self.axis}, indices]


@primitive
@dataclass(frozen=True)
class Scatter(Primitive):
    """From rows (..., J, N), indices (..., J) and a size V: (..., V, N), with each row added where its index says.

    They are added in their order. An index out of range adds nothing.
    """

    name, arity, sums, takes_sizes = "scatter", (3,), True, True

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:2]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        rows, indices, size = args
        typed = node.dtype is rows.dtype and rows.dtype.kind is not Kind.BOOL and indices.dtype.kind is Kind.INTEGER
        return (
            are_arrays(rows, indices) and are_sizes(size) and typed and node.ndim == rows.ndim == indices.ndim + 1 > 1
        )

    def shape(self, *args: Argument) -> Shape:
        rows, indices, size = args
        check_agreement(rows.shape[:-1] == indices.shape)
        return subscripts.checked_sizes((*rows.shape[:-2], size.size, rows.shape[-1]))

    def numpy(self, *args: Any) -> Any:
        rows, indices, size = args
        sums = np.zeros((*rows.shape[:-2], size, rows.shape[-1]), rows.dtype)
        chosen = np.nonzero(is_inside(indices, size))
        np.add.at(sums, (*chosen[:-1], indices[chosen]), rows[chosen])
        return sums

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        indices = args[1][..., None]
        return g.ops.where(is_inside(indices, args[2]), g.sibling(Take(g.ndim - 2), g, indices), 0)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        rows = {axis: axis for axis in range(len(shape) - 2)} | {-1: len(shape) - 2}
        return [rows | {len(shape) - 1: len(shape) - 1}, rows, {}]
