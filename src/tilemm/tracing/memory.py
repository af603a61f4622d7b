"""In-place operators, in a graph that has none: an array and its views share a Storage, which logs their writes."""

from __future__ import annotations

from typing import NamedTuple

from tilemm.errors import TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL
from tilemm.ir.primitives import (
    Assemble,
    Broadcast,
    CustomGradient,
    Detach,
    Index,
    Pointwise,
    Reshape,
    Transpose,
    Upstream,
    Zeros,
)
from tilemm.ir.rules import Primitive
from tilemm.ir.subscripts import are_disjoint
from tilemm.ir.values import Scope


class Step(NamedTuple):
    op: Primitive
    more: tuple[int, ...] = ()  # its other arguments


Path = tuple[Step, ...]  # from the whole array to one view of it
DETACHED = Step(Detach())


class _Write(NamedTuple):
    path: Path
    value: int
    tracked_by: Memory | None = None


class Storage:
    def __init__(self) -> None:
        self.writes: list[_Write] = []
        self.argument: int | None = None  # its number among the call's arrays
        self.is_row_major: bool | None = None  # whether that is certain. With None, its sources decide.
        self.doubt = ""  # why its values are not known any more
        self._perhaps_the_same: list[tuple[Storage, str]] = []

    def may_be(self, other: Storage, why: str) -> None:
        """Whether the library shares their memory depends on what a trace does not know, such as strides."""
        self._perhaps_the_same.append((other, why))
        other._perhaps_the_same.append((self, why))

    def cast_doubt_on_others(self) -> None:
        found = [self]
        for storage in found:
            for other, why in storage._perhaps_the_same:
                if other not in found:
                    other.doubt = why
                    found.append(other)
                    if other.argument is not None:
                        other.check()

    def check(self) -> None:
        if self.doubt:
            raise TraceError(
                f"{user_place()}: a fused function cannot tell whether {self.doubt}, and so what an in-place "
                "operator changes. Make a copy first, or write x = x + y."
            )


class Memory:
    """A Storage with one history of gradients. `.detach()` starts another, in which only its own writes count."""

    def __init__(self, scope: Scope, node: int, tracked: bool, storage: Storage | None = None) -> None:
        self._scope, self._node, self._tracked = scope, node, tracked
        self.first_node = node  # before any write
        self.storage = storage or Storage()
        self._first = len(self.storage.writes)
        self._writes: list[_Write] = []  # the storage's from `_first` on, as far as they have been looked at

    @property
    def node(self) -> int:
        """The whole array, as it is now."""
        self._catch_up()
        return self._node

    @property
    def has_tracked_write(self) -> bool:
        return any(write.tracked_by is self for write in self.storage.writes)

    def detached(self) -> Memory:
        return Memory(self._scope, self.node, False, self.storage)

    def read(self, path: Path, seen: int) -> int | None:
        """A view as it is now, or None if it has not changed since the storage's first `seen` writes."""
        whole, later = self.node, reversed(self._writes[seen - self._first :])
        last = next((write for write in later if not _are_disjoint(write.path, path)), None)
        if last is None:
            return None
        if path[: len(last.path)] == last.path:
            return self._viewed(last.value, path[len(last.path) :])
        return self._viewed(whole, path)

    def write(self, path: Path, value: int, tracked: bool) -> None:
        if any(isinstance(step.op, Broadcast) for step in path):
            raise TraceError(f"{user_place()}: an expanded array cannot be changed in place. Make a copy first.")
        self.storage.cast_doubt_on_others()
        steps = tuple(step for step in path if step != DETACHED)
        self.storage.writes.append(_Write(steps, value, self if tracked and steps == path else None))
        self._catch_up()

    def _catch_up(self) -> None:
        """A write that is not tracked changes the values, and leaves their gradient's way as it was."""
        for path, value, tracked_by in self.storage.writes[self._first + len(self._writes) :]:
            scope, dtype = self._scope, self._scope.nodes[value].dtype
            if not self._tracked:
                self._node, self._tracked = self._viewed(self._node, (DETACHED,)), True
            if tracked_by is not self and dtype.is_inexact:
                old, upstream = self._viewed(self._node, path), scope.add(Upstream(), (value,), dtype)
                value = scope.add(CustomGradient(), (self._viewed(value, (DETACHED,)), old, upstream, upstream), dtype)
            self._node = self._with_view_replaced(self._node, path, value)
            self._writes.append(_Write(path, value))

    def _viewed(self, node: int, path: Path) -> int:
        for op, more in path:
            source = self._scope.nodes[node]
            dtype = self._scope.pointwise_type(op.function, [node]) if isinstance(op, Pointwise) else source.dtype
            node = self._scope.add(op, (node, *more), dtype, source.name)
        return node

    def _with_view_replaced(self, whole: int, path: Path, value: int) -> int:
        if not path:
            return value
        scope, op, old = self._scope, path[0].op, self._scope.nodes[whole]
        part = self._with_view_replaced(self._viewed(whole, path[:1]), path[1:], value) if path[1:] else value
        if isinstance(op, Transpose):
            return self._viewed(part, (Step(op.inverse),))
        if isinstance(op, Reshape):
            return self._viewed(part, (Step(op, tuple(scope.size(whole, axis) for axis in range(old.ndim))),))
        if op == Pointwise("conj"):
            return scope.pointwise("conj", part)
        if isinstance(op, Pointwise):  # one part of a complex array
            parts = (part if name == op.function else scope.pointwise(name, whole) for name in ("real", "imag"))
            return scope.pointwise("complex", *parts)
        if not isinstance(op, Index):  # a conversion to the array's own type
            return part
        place = Assemble((op.subscripts,))
        if isinstance(old.op, Zeros):
            return scope.add(place, (whole, part), old.dtype)
        if isinstance(old.op, Assemble) and all(are_disjoint(op.subscripts, other) for other in old.op.places):
            return scope.add(Assemble((*old.op.places, op.subscripts)), (*old.args, part), old.dtype)
        inside = scope.add(Broadcast(), (scope.literal(True), part), BOOL)
        mask, placed = (scope.add(place, (whole, x), scope.nodes[x].dtype) for x in (inside, part))
        return scope.pointwise("where", mask, placed, whole)


def _are_disjoint(first: Path, second: Path) -> bool:
    for one, other in zip(first, second, strict=False):
        if one != other:
            a, b = one.op, other.op
            return isinstance(a, Index) and isinstance(b, Index) and are_disjoint(a.subscripts, b.subscripts)
    return False
