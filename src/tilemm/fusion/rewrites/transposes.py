"""Two transposes are one, or none."""

from __future__ import annotations

from dataclasses import replace

from tilemm.ir.builder import Graph
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Transpose


def merge_transposes(graph: Graph, node: Node) -> int | None:
    if not isinstance(node.op, Transpose):
        return None
    axes, source = node.op.axes, node.args[0]
    if isinstance(inner := graph.nodes[source].op, Transpose):
        axes, source = tuple(inner.axes[axis] for axis in axes), graph.nodes[source].args[0]
    return source if list(axes) == sorted(axes) else graph.intern(replace(node, op=Transpose(axes), args=(source,)))
