"""What every rewrite shares: a walk that builds the Program anew."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilemm.ir.builder import Graph
from tilemm.ir.graph import Guard, Node, Program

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
