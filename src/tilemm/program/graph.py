"""The Program: a traced function as plain data, free of sizes, with a versioned JSON form."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilemm.errors import TraceError
from tilemm.program.dtypes import ARRAY_TYPES, NUMBER_TYPES, DType
from tilemm.program.ops import OPS

FORMAT_VERSION = 1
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

    def to_json(self) -> str:
        nodes = [[n.op, n.args, n.dtype.name, n.ndim, n.detail] for n in self.nodes]
        guards = [[guard.node, guard.value] for guard in self.guards]
        return json.dumps({"version": FORMAT_VERSION, "nodes": nodes, "results": self.results, "guards": guards})

    @staticmethod
    def from_json(text: str) -> Program:
        types = ARRAY_TYPES | {dtype.name: dtype for dtype in NUMBER_TYPES.values()}
        try:
            data = json.loads(text)
            if data["version"] != FORMAT_VERSION:
                raise TraceError(
                    f"This program has format version {data['version']}, and this tilemm reads version "
                    f"{FORMAT_VERSION}. Upgrade tilemm."
                )
            nodes = tuple(
                Node(op, tuple(args), types[dtype], ndim, _tuples(detail))
                for op, args, dtype, ndim, detail in data["nodes"]
            )
            program = Program(nodes, tuple(data["results"]), tuple(Guard(*guard) for guard in data["guards"]))
            program._check_references()
        except TraceError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise TraceError(f"This is not a tilemm program ({error!r}). Export it again.") from None
        return program

    def _check_references(self) -> None:
        for position, node in enumerate(self.nodes):
            arity = STRUCTURAL_OPS[node.op] if node.op in STRUCTURAL_OPS else (OPS[node.op].arity,)
            if len(node.args) not in arity or any(arg not in range(position) for arg in node.args):
                raise ValueError(f"node {position} has wrong arguments")
        if any(used not in range(len(self.nodes)) for used in (*self.results, *(g.node for g in self.guards))):
            raise ValueError("a result or guard names no node")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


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
