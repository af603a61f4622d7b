"""In-place operators, in a graph that has none: an array and its views share a Memory, which logs their writes."""

from __future__ import annotations

from typing import NamedTuple

from tilemm.ir.dtypes import BOOL, Kind
from tilemm.ir.primitives import Assemble, Broadcast, CustomGradient, Detach, Index, Transpose, Upstream
from tilemm.ir.rules import Primitive
from tilemm.ir.subscripts import are_disjoint
from tilemm.ir.values import Scope

Path = tuple[Primitive, ...]  # from the whole array to one view of it


class _Write(NamedTuple):
    path: Path
    value: int


class Memory:
    def __init__(self, scope: Scope, node: int, tracked: bool) -> None:
        self._scope, self.node, self._tracked = scope, node, tracked
        self.writes: list[_Write] = []
        self.has_tracked_write = False
        self.argument: int | None = None  # its number among the call's arrays
        self.may_be_shared = False  # with another Memory, depending on strides that a trace does not know

    def read(self, path: Path, seen: int) -> int | None:
        """A view as it is now, or None if it has not changed since the first `seen` writes."""
        last = next((write for write in reversed(self.writes[seen:]) if not _are_disjoint(write.path, path)), None)
        if last is None:
            return None
        if path[: len(last.path)] == last.path:
            return self._viewed(last.value, path[len(last.path) :])
        return self._viewed(self.node, path)

    def write(self, path: Path, value: int, tracked: bool) -> None:
        """A write that is not tracked changes the values, and leaves their gradient's way as it was."""
        scope, dtype = self._scope, self._scope.nodes[value].dtype
        if not self._tracked:
            self.node, self._tracked = self._viewed(self.node, (Detach(),)), True
        steps = tuple(op for op in path if not isinstance(op, Detach))
        self.has_tracked_write |= (tracked := tracked and steps == path)
        if not tracked and dtype.kind is Kind.FLOAT:
            old, upstream = self._viewed(self.node, steps), scope.add(Upstream(), (value,), dtype)
            value = scope.add(CustomGradient(), (self._viewed(value, (Detach(),)), old, upstream, upstream), dtype)
        self.node = self._with_view_replaced(self.node, steps, value)
        self.writes.append(_Write(steps, value))

    def _viewed(self, node: int, path: Path) -> int:
        for op in path:
            node = self._scope.add(op, (node,), self._scope.nodes[node].dtype, self._scope.nodes[node].name)
        return node

    def _with_view_replaced(self, whole: int, path: Path, value: int) -> int:
        if not path:
            return value
        scope, op = self._scope, path[0]
        part = self._with_view_replaced(self._viewed(whole, path[:1]), path[1:], value) if path[1:] else value
        if isinstance(op, Transpose):
            return self._viewed(part, (op.inverse,))
        if not isinstance(op, Index):  # a conversion to the array's own type
            return part
        place, inside = Assemble((op.subscripts,)), scope.add(Broadcast(), (scope.literal(True), part), BOOL)
        mask, placed = (scope.add(place, (whole, x), scope.nodes[x].dtype) for x in (inside, part))
        return scope.pointwise("where", mask, placed, whole)


def _are_disjoint(first: Path, second: Path) -> bool:
    for a, b in zip(first, second, strict=False):
        if a != b:
            return isinstance(a, Index) and isinstance(b, Index) and are_disjoint(a.subscripts, b.subscripts)
    return False
