"""`x ** 2` is a square, and `x ** 3` one more multiplication, where the exponent is a literal int."""

from __future__ import annotations

from dataclasses import replace

from tilemm.ir.builder import Graph
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Literal, Pointwise


def multiply_out_powers(graph: Graph, node: Node) -> int | None:
    if node.op != Pointwise("power") or node.dtype.is_number:
        return None
    base, exponent = node.args[0], graph.nodes[node.args[1]].op
    if exponent not in (Literal("2"), Literal("3")) or graph.nodes[base].dtype is not node.dtype:
        return None
    square = graph.intern(replace(node, op=Pointwise("square"), args=(base,)))
    if exponent == Literal("2"):
        return square
    return graph.intern(replace(node, op=Pointwise("multiply"), args=(square, base)))
