"""The Program: a traced function as plain data, free of sizes. stored.py has its JSON form."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilemm.ir.dtypes import NUMBER_TYPES, DType

MAX_OPERATIONS = 2000
MAX_ARRAYS = 32

# Every kind of node that is not in the op table: its numbers of arguments, and what its `detail` holds.
STRUCTURAL_OPS: dict[str, Container[int]] = {
    "array": (0,),  # (position among the array arguments,)
    "number": (0,),  # (position among the numbers that each call supplies,)
    "literal": (0,),  # (repr of the value,): text, so that 0.0, -0.0 and NaN compare as they should
    "size": (1,),  # (axis,)
    "matmul": (2,),  # its own precision, if it has one, and then AGAIN, if it is
    "gram": (2,),  # as for matmul: a.T @ b, with all the leading axes of each taken as its rows
    "transpose": (1,),  # (the argument's axis for each of the result's, ...)
    "index": (1,),  # one entry for each subscript: None, an int, or (start, stop, step)
    "position": (1,),  # (axis,): each element's index along it. The argument lends only its shape.
    "astype": (1,),  # () or STREAMED
    "like": (2,),  # the first argument, unrounded, with the shape that adding the second would give it
    "detach": (1,),  # the argument, with no gradient
    # (kind, axes). The axes stay, with size 1. A second argument is a sibling reduction that the gradient needs.
    "reduce": (1, 2),
    # Zeros in the first argument's shape, with the others placed at their subscripts, which `detail` lists.
    "assemble": range(2, 16 * MAX_OPERATIONS),
}
LEAF_OPS = ("array", "number", "literal")
VIEW_OPS = ("transpose", "index")
PRODUCT_OPS = ("matmul", "gram")
SUMMING_OPS = (*PRODUCT_OPS, "reduce")
PRECISIONS = ("ieee", "split", "tf32")

# Marks in a gradient's program.
AGAIN = ("again",)  # a product that the forward pass computed too, and did not save
STREAMED = ("streamed",)  # an operand that must not be in memory all at once


@dataclass(frozen=True)
class Node:
    op: str
    args: tuple[int, ...]  # earlier nodes
    dtype: DType
    ndim: int
    detail: tuple[Any, ...] = ()
    # For messages only: what the user would call this value, and the line that made it.
    name: str = field(default="a value", compare=False)
    place: str = field(default="", compare=False)

    @property
    def precision(self) -> str | None:
        """A product's own, which overrides the option of the call."""
        return next((mark for mark in self.detail if mark in PRECISIONS), None)

    @property
    def reads(self) -> tuple[int, ...]:
        """The arguments whose values it needs."""
        if self.op in ("position", "size"):
            return ()
        if self.op == "assemble":
            return self.args[1:]
        return self.args[:1] if self.op in ("like", "reduce") else self.args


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

    def inputs(self, op: str) -> list[Node]:
        """The "array" or the "number" nodes, in the order in which a call supplies them."""
        return sorted((node for node in self.nodes if node.op == op), key=lambda node: node.detail)


def literal_value(node: Node) -> float:
    text = node.detail[0]
    if node.dtype is NUMBER_TYPES[bool]:
        return bool(text == "True")
    return int(text) if node.dtype is NUMBER_TYPES[int] else float(text)


def without_views(nodes: Sequence[Node], position: int) -> int:
    while nodes[position].op in VIEW_OPS:
        position = nodes[position].args[0]
    return position


def sources(nodes: Sequence[Node], roots: Iterable[int], ends: Container[str] = ()) -> set[int]:
    """The roots and all whose values they need, but nothing behind a node whose op is in `ends`."""
    found = set(roots)
    for position in reversed(range(len(nodes))):
        if position in found and nodes[position].op not in ends:
            found.update(nodes[position].reads)
    return found


def pointwise_sources(nodes: Sequence[Node], roots: Iterable[int]) -> set[int]:
    """What reaches the roots without passing through a product or a reduction."""
    return sources(nodes, roots, SUMMING_OPS)
