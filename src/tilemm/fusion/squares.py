"""Tells which values are squares: far larger than all that a call takes and gives, as the scores of N points are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilemm.ir.graph import Node, without_views
from tilemm.ir.primitives import Array, Top
from tilemm.ir.shapes import Shape

CHUNK_BYTES = 96 << 20  # for the pieces of squares that are in memory together. Less than this stays whole.
_RATIO = 8  # a transformer's hidden layer is up to so many times its input


def most_elements(nodes: Sequence[Node], shapes: Sequence[Shape], results: Iterable[int]) -> int:
    """Of a value that is not a square. Large scores for a top-k are one, however wide their operands are."""
    arrays = (position for position, node in enumerate(nodes) if isinstance(node.op, Array))
    most = _RATIO * max((math.prod(shapes[position]) for position in (*arrays, *results)), default=0)
    for node, shape in zip(nodes, shapes, strict=True):
        if isinstance(node.op, Top) and not isinstance(nodes[without_views(nodes, node.args[0])].op, Array):
            size = math.prod(shapes[node.args[0]])
            if size * nodes[node.args[0]].dtype.compute.size > CHUNK_BYTES and size > _RATIO * math.prod(shape):
                most = min(most, size - 1)
    return most


def large_squares(nodes: Sequence[Node], shapes: Sequence[Shape], results: Iterable[int]) -> set[int]:
    """The nodes that are never in memory whole."""
    most = most_elements(nodes, shapes, results)
    sizes = ((at, math.prod(shape)) for at, shape in enumerate(shapes) if not isinstance(nodes[at].op, Array))
    return {at for at, size in sizes if size > most and size * nodes[at].dtype.compute.size > CHUNK_BYTES}
