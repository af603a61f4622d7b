"""The first elements of an axis, in the order of their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilemm.ir import subscripts
from tilemm.ir.dtypes import INT64, Kind
from tilemm.ir.primitives.gathers import Take
from tilemm.ir.primitives.table import are_arrays, check_agreement, primitive
from tilemm.ir.rules import Argument, AxisMap, Primitive, Typed, all_below
from tilemm.ir.subscripts import WHOLE, Shape

LONGEST_SORT, MOST_SELECTED = 4096, 2048  # a kernel keeps its candidates in shared memory


@primitive
@dataclass(frozen=True)
class Top(Primitive):
    """The indices of the first `count` elements of a stable sort, or of all. NaN is the largest value.

    With a second argument, which is that node of indices, it gives the values.
    """

    name, arity, sums = "top", (1, 2), True
    axis: int
    count: int | None
    descends: bool
    last_wins: bool = False  # of equal elements, the last comes first

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:1]

    def needs(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        x, *indices = args
        typed = x.dtype.kind is not Kind.COMPLEX and node.dtype is (x.dtype if indices else INT64)
        alike = all(one.dtype is INT64 and one.ndim == x.ndim for one in indices) and node.ndim == x.ndim
        counts = self.count is None or all_below((self.count,), 2**63)
        flags = type(self.descends) is type(self.last_wins) is bool
        return are_arrays(*args) and typed and alike and counts and flags and all_below((self.axis,), node.ndim)

    def shape(self, *args: Argument) -> Shape:
        name, shape, _ = args[0]
        first = tuple((None, self.count, None) if axis == self.axis else WHOLE for axis in range(len(shape)))
        own = subscripts.subscripted_shape(first, name, shape)
        check_agreement(all(indices.shape == own for indices in args[1:]))
        return own

    def numpy(self, *args: Any) -> Any:
        rows = np.moveaxis(args[0], self.axis, -1)
        indices = np.moveaxis(first_in_order(rows, self.count, self.descends, self.last_wins), -1, self.axis)
        return np.take_along_axis(args[0], indices, self.axis) if len(args) > 1 else indices

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return Take(self.axis).derivative(number, g, out, *args) if len(args) > 1 else None

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{axis: axis for axis in range(len(shape)) if axis != self.axis} for _ in args]

    def of(self, x: Any) -> tuple[Any, Any]:
        """Applies it to a traced array, and gives the values and their indices."""
        indices = x.scope.wrap(x.scope.add(self, (x.node,), INT64, f"the order of {x.label}"))
        return x.sibling(self, x, indices, name=f"{x.label} in order"), indices

    @property
    def backwards(self) -> Top:
        """The same order from its other end."""
        return replace(self, descends=not self.descends, last_wins=not self.last_wins)


def first_in_order(rows: Any, count: int | None, descends: bool, last_wins: bool) -> Any:
    """Along the last axis."""
    keys = rows.astype(np.float32) if rows.dtype.kind not in "biu" and rows.itemsize < 4 else rows
    # NumPy's sort rises, and keeps equal elements in their order.
    is_flipped = descends != last_wins
    order = np.argsort(keys[..., ::-1] if is_flipped else keys, kind="stable")
    order = (order[..., ::-1] if descends else order)[..., :count]
    return (rows.shape[-1] - 1 - order if is_flipped else order).astype(np.int64)
