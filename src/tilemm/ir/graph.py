"""The Program: a traced function as plain data, free of sizes. stored.py has its JSON form."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilemm.ir.dtypes import DType
from tilemm.ir.primitives import Input
from tilemm.ir.rules import Primitive

MAX_OPERATIONS = 2000
MAX_ARRAYS = 32


@dataclass(frozen=True)
class Node:
    op: Primitive
    args: tuple[int, ...]  # earlier nodes
    dtype: DType
    ndim: int
    # For messages only: what the user would call this value, and the line that made it.
    name: str = field(default="a value", compare=False)
    place: str = field(default="", compare=False)

    @property
    def reads(self) -> tuple[int, ...]:
        """The arguments whose values it needs."""
        return self.op.reads(self.args)

    @property
    def needs(self) -> tuple[int, ...]:
        """The arguments whose values it needs, or its derivative does."""
        return self.op.needs(self.args)


@dataclass(frozen=True)
class Guard:
    """The function branched on a number, so the program holds only while that number keeps its value."""

    node: int
    value: str  # its repr


@dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    guards: tuple[Guard, ...] = ()

    def inputs(self, kind: type[Input]) -> list[Node]:
        """The Array or the Number nodes, in the order in which a call supplies them."""
        numbered = {node.op.number: node for node in self.nodes if isinstance(node.op, kind)}
        return [numbered[number] for number in sorted(numbered)]


def without_views(nodes: Sequence[Node], position: int) -> int:
    while nodes[position].op.is_view:
        position = nodes[position].args[0]
    return position


def sources(nodes: Sequence[Node], roots: Iterable[int], through_sums: bool = True) -> set[int]:
    """The roots and all whose values they need."""
    found = set(roots)
    waiting = list(found)
    while waiting:
        node = nodes[waiting.pop()]
        if through_sums or not node.op.sums:
            waiting += (new := set(node.reads) - found)
            found |= new
    return found


def pointwise_sources(nodes: Sequence[Node], roots: Iterable[int]) -> set[int]:
    """What reaches the roots without passing through a product, a reduction or a gather."""
    return sources(nodes, roots, through_sums=False)
