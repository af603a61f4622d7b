"""What every rewrite shares: a walk that builds the Program anew."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilemm.ir.builder import Graph
from tilemm.ir.dtypes import NUMBER_TYPES
from tilemm.ir.graph import Guard, Node, Program
from tilemm.ir.ops import OPS
from tilemm.ir.primitives import Literal, Pointwise

# Gets each node in turn, with its arguments in the new graph. It adds what replaces the node, or gives None to keep it.
Identity = Callable[[Graph, Node], int | None]


def with_identity(program: Program, identity: Identity) -> Program:
    graph, moved = Graph(), list[int]()
    for old in program.nodes:
        node = replace(old, args=tuple(moved[arg] for arg in old.args))
        position = identity(graph, node)
        moved.append(graph.intern(node) if position is None else position)
    guards = tuple(Guard(moved[guard.node], guard.value) for guard in program.guards)
    return Program(tuple(graph.nodes), tuple(moved[result] for result in program.results), guards)


def pointwise(graph: Graph, function: str, *args: int) -> int:
    """On numbers alone it must give a float."""
    nodes = [graph.nodes[arg] for arg in args]
    if all(node.dtype.is_number for node in nodes):
        dtype = NUMBER_TYPES[float]
    else:
        _, dtype = OPS[function].types([(node.dtype, node.ndim) for node in nodes])
    return graph.intern(Node(Pointwise(function), args, dtype, max(node.ndim for node in nodes)))


def literal(graph: Graph, value: float) -> int:
    return graph.intern(Node(Literal(repr(value)), (), NUMBER_TYPES[type(value)], 0))


def constant_of(node: Node) -> float | None:
    """Its value, if that is compiled into the kernel."""
    return node.op.numpy() if isinstance(node.op, Literal) and node.op.slot is None else None
