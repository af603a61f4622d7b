"""A short float equals a number if it equals that number as its own type holds it.

Array libraries round the number first, so a bfloat16 mask of -10000, which holds -9984, equals -10000. Here a computed
value is not rounded, and can be the number itself, as after `where(c, -10000, z)`. So both count as equal.
"""

from __future__ import annotations

from dataclasses import replace

from tilemm.fusion.rewrites.rewriting import constant_of, pointwise
from tilemm.ir.builder import Graph
from tilemm.ir.dtypes import FLOAT32
from tilemm.ir.graph import Node
from tilemm.ir.ops import OPS, Rule
from tilemm.ir.primitives import Broadcast, Convert, Pointwise
from tilemm.ir.rounding import convert, convert_number

_TRUE_WHERE_EQUAL = "equal", "less_equal", "greater_equal"


def compare_with_rounded_numbers(graph: Graph, node: Node) -> int | None:
    if not isinstance(node.op, Pointwise) or OPS[node.op.function].rule is not Rule.COMPARE:
        return None
    array, number = sorted(node.args, key=lambda arg: graph.nodes[arg].dtype.is_number)
    typed = graph.nodes[array]
    if not (typed.dtype.is_short_float and graph.nodes[number].dtype.is_number):
        return None
    if (value := constant_of(graph.nodes[number])) is not None:
        single = convert_number(value, FLOAT32)
        if convert(single.reshape(1), typed.dtype)[0].astype(FLOAT32.numpy) == single:
            return None
    spread = graph.intern(replace(typed, op=Broadcast(), args=(number, array)))
    rounded = graph.intern(replace(typed, op=Convert(), args=(spread,)))
    if node.op.function in _TRUE_WHERE_EQUAL:
        return pointwise(graph, "bitwise_or", graph.intern(node), pointwise(graph, "equal", array, rounded))
    return pointwise(graph, "bitwise_and", graph.intern(node), pointwise(graph, "not_equal", array, rounded))
