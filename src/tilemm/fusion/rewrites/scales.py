"""`(s * a) @ b` is `(a @ b) * s` for a scalar s, so that the operand needs no copy and is not rounded."""

from __future__ import annotations

from dataclasses import replace

from tilemm.ir.builder import Graph
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Convert, Matmul, Pointwise

_SCALINGS = (Pointwise("multiply"), Pointwise("divide"), Pointwise("negative"))


def move_scales(graph: Graph, node: Node) -> int | None:
    if not isinstance(node.op, Matmul):
        return None
    (a, a_scalings), (b, b_scalings) = (_unscaled(graph, operand) for operand in node.args)
    value = graph.intern(replace(node, args=(a, b)))
    for scaling in (*a_scalings, *b_scalings):
        value = graph.intern(replace(scaling, args=(value, *scaling.args[1:]), dtype=node.dtype, ndim=node.ndim))
    return value


def _unscaled(graph: Graph, operand: int) -> tuple[int, list[Node]]:
    """The operand without its scalings, and those, each with what it scales as its first argument."""
    kept: list[Node] = []
    scalings: list[Node] = []
    core = operand
    while True:
        node = graph.nodes[core]
        if node.op == Pointwise("multiply") and graph.nodes[node.args[0]].ndim == 0:
            node = replace(node, args=node.args[::-1])
        if node.op.is_view or node.op == Convert(autocast=True):
            kept.append(node)
        elif _is_scaling(graph, node):
            scalings.append(node)
        else:
            break
        core = node.args[0]
    if not scalings:
        return operand, []
    kept.reverse()
    for node in sorted(kept, key=lambda node: node.op.is_view):  # a conversion goes beneath the views
        inner = graph.nodes[core]
        shaped = replace(node, dtype=inner.dtype) if node.op.is_view else replace(node, ndim=inner.ndim)
        core = graph.intern(replace(shaped, args=(core, *node.args[1:])))
    return core, scalings[::-1]


def _is_scaling(graph: Graph, node: Node) -> bool:
    if node.op not in _SCALINGS:
        return False
    scaled, *factors = (graph.nodes[arg] for arg in node.args)
    return scaled.dtype is node.dtype and all(factor.ndim == 0 for factor in factors)
