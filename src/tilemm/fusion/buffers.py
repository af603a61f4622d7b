"""The buffers of a chain while it is being cut, and where a view of a value lies, given where that value does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilemm.fusion import views
from tilemm.fusion.chain import Buffer
from tilemm.fusion.lowering import arguments_of
from tilemm.fusion.views import Access
from tilemm.ir.dtypes import DType
from tilemm.ir.graph import Program, without_views
from tilemm.ir.primitives import Array, Reshape
from tilemm.ir.shapes import Shape


class Home(NamedTuple):
    """Where a node's values are, in its own axes, once these jobs have run."""

    access: Access
    jobs: int


class Buffers:
    """They are numbered as in a Chain."""

    def __init__(self, program: Program, shapes: Sequence[Shape], strides: Sequence[Shape]) -> None:
        """`strides` are the arrays', and then those of any results that are not contiguous."""
        self._nodes, self._shapes, self._strides = program.nodes, shapes, strides
        self.arrays = len(program.inputs(Array))
        self.written: list[Buffer] = []  # the results, and then the temporaries
        self.merged: set[int] = set()  # the given ones of which some axes are walked as one

    def add(self, shape: Shape, dtype: DType, is_operand: bool = False) -> Access:
        self.written.append(Buffer(shape, dtype, is_operand))
        return Access(self.arrays + len(self.written) - 1, dtype, views.identity(shape))

    def remove_last(self) -> None:
        self.written.pop()

    def reshaped(self, access: Access, shape: Shape, new: Shape) -> Access | None:
        """None if its buffer's strides do not allow that."""
        assert access.buffer is not None
        is_given = access.buffer < len(self._strides)
        strides = self._strides[access.buffer] if is_given else self.written[access.buffer - self.arrays].strides
        found = access.reshaped(shape, new, strides)
        if found and is_given and views.merges_axes(shape, new):
            self.merged.add(access.buffer)
        return found

    def can_merge_rows(self, access: Access, shape: Shape) -> bool:
        """Whether one stride walks all its axes but the last."""
        return self.reshaped(access, shape, (math.prod(shape[:-1]), *shape[-1:])) is not None

    def viewed(self, position: int, base: int, home: Home | None) -> Home | None:
        """Where a view is, given where the value beneath it is. None if its strides do not allow that."""
        if position == base or home is None:
            return home
        node, shape = self._nodes[position], self._shapes[position]
        if (home := self.viewed(node.args[0], base, home)) is None:
            return None
        if isinstance(node.op, Reshape):
            access = self.reshaped(home.access, self._shapes[node.args[0]], shape)
            return access and home._replace(access=access)
        ((_, view),) = arguments_of(self._nodes, self._shapes, (position, views.identity(shape)))
        return home._replace(access=home.access.through(view))

    def view_of_an_array(self, position: int) -> Home | None:
        """None unless the node is a view of one of the call's arrays, which its strides allow."""
        base = without_views(self._nodes, position)
        node = self._nodes[base]
        if not isinstance(node.op, Array):
            return None
        whole = Access(node.op.number, node.dtype, views.identity(self._shapes[base]))
        return self.viewed(position, base, Home(whole, 0))
