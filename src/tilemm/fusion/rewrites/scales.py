"""`(s * a) @ b` is `(a @ b) * s` for a scalar s, so that the operand needs no copy and is not rounded.

It must keep the range that the user's order had. So `a` must be in its own type already, since a computed one would
be rounded at the wrong size, and the accumulators must hold `a @ b`:

- For float16, float8 and integers they always do.
- Wider floats have the accumulators' own range. There a scale moves only if it is a literal that is known to grow.
- Of any other scale on bfloat16, the power of two stays on the operand, which is exact, and the rest moves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilemm.fusion.rewrites.rewriting import constant_of, literal, pointwise
from tilemm.ir.builder import Graph
from tilemm.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Array, Convert, Grouped, Pointwise, Product

_MULTIPLY, _DIVIDE, _NEGATE = Pointwise("multiply"), Pointwise("divide"), Pointwise("negative")
_MOST_GROWTH = 2**16  # float32 has this much more room below than bfloat16. In wider types, it costs under 1e-33.


def move_scales(graph: Graph, node: Node) -> int | None:
    if not isinstance(node.op, Product) or isinstance(node.op, Grouped):  # whose zeros no scale may touch
        return None
    (a, a_scalings), (b, b_scalings) = (_unscaled(graph, operand) for operand in node.args)
    value = graph.intern(replace(node, args=(a, b)))
    for scaling in (*a_scalings, *b_scalings):
        value = graph.intern(replace(scaling, args=(value, *scaling.args[1:]), dtype=node.dtype, ndim=node.ndim))
    return value


def is_scaled_array(nodes: Sequence[Node], operand: int) -> bool:
    core, _, scalings = _taken_apart(nodes, operand)
    return bool(scalings) and isinstance(nodes[core].op, Array)


def _taken_apart(nodes: Sequence[Node], operand: int) -> tuple[int, list[Node], list[Node]]:
    """Its core, and the views and the scalings of that, innermost first. A scaling's first argument is the array."""
    views: list[Node] = []
    scalings: list[Node] = []
    while True:
        node = nodes[operand]
        if node.op == _MULTIPLY and nodes[node.args[0]].ndim == 0:
            node = replace(node, args=node.args[::-1])
        if node.op.is_view:
            views.append(node)
        elif _is_scaling(nodes, node):
            scalings.append(node)
        else:
            return operand, views[::-1], scalings[::-1]
        operand = node.args[0]


def _is_scaling(nodes: Sequence[Node], node: Node) -> bool:
    if node.op not in (_MULTIPLY, _DIVIDE, _NEGATE):
        return False
    scaled, *factors = (nodes[arg] for arg in node.args)
    return scaled.dtype is node.dtype and not any(factor.ndim for factor in factors)


def _unscaled(graph: Graph, operand: int) -> tuple[int, list[Node]]:
    """The operand without the scalings that can move, and those."""
    core, views, scalings = _taken_apart(graph.nodes, operand)
    op, dtype = graph.nodes[core].op, graph.nodes[core].dtype
    if not scalings or not (isinstance(op, Array) or op == Convert()):
        return operand, []
    if dtype in (BFLOAT16, FLOAT32, FLOAT64) and not _only_grow(graph, scalings):
        if dtype is not BFLOAT16:
            return operand, []
        for number, scaling in enumerate(scalings):
            core, scalings[number] = _split(graph, core, scaling)
    for view in views:
        core = graph.intern(replace(view, args=(core, *view.args[1:])))
    return core, scalings


def _only_grow(graph: Graph, scalings: Sequence[Node]) -> bool:
    total = 1.0
    for scaling in scalings:
        if scaling.op != _NEGATE:
            size = abs(constant_of(graph.nodes[scaling.args[1]]) or 0)
            growth = 1 / size if scaling.op == _DIVIDE and size else size
            if not growth >= 1:
                return False
            total *= growth
    return total <= _MOST_GROWTH


def _split(graph: Graph, core: int, scaling: Node) -> tuple[int, Node]:
    """The core under the scale's power of two, and a scaling by the rest, which grows by a factor from 1 to 2."""
    if scaling.op == _NEGATE:
        return core, scaling
    power = pointwise(graph, "binade", scaling.args[1])
    rest = pointwise(graph, "divide", scaling.args[1], power)
    if scaling.op == _DIVIDE:
        core, rest = (pointwise(graph, "multiply", value, literal(graph, 0.5)) for value in (core, rest))
    return pointwise(graph, str(scaling.op), core, power), replace(scaling, args=(core, rest))
