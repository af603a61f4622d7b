"""What only steers gradients is its argument. Once they are derived, it must not stand between a product and a view."""

from __future__ import annotations

from tilemm.ir.builder import Graph
from tilemm.ir.graph import Node
from tilemm.ir.primitives import CustomGradient, Detach


def drop_gradient_marks(graph: Graph, node: Node) -> int | None:
    return node.args[0] if isinstance(node.op, Detach | CustomGradient) else None
