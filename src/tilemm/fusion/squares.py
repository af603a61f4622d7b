"""Tells which values are squares: far larger than all that a call takes and gives, as the scores of N points are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilemm.ir.graph import Node
from tilemm.ir.primitives import Array
from tilemm.ir.shapes import Shape

CHUNK_BYTES = 96 << 20  # for the pieces of squares that are in memory together. Less than this stays whole.
_RATIO = 8  # a transformer's hidden layer is up to so many times its input


def most_elements(nodes: Sequence[Node], shapes: Sequence[Shape], results: Iterable[int]) -> int:
    """Of a value that is not a square."""
    arrays = (position for position, node in enumerate(nodes) if isinstance(node.op, Array))
    return _RATIO * max((math.prod(shapes[position]) for position in (*arrays, *results)), default=0)


def large_squares(nodes: Sequence[Node], shapes: Sequence[Shape], results: Iterable[int]) -> set[int]:
    """The nodes that are never in memory whole."""
    most = most_elements(nodes, shapes, results)
    sizes = enumerate(map(math.prod, shapes))
    return {at for at, size in sizes if size > most and size * nodes[at].dtype.compute.size > CHUNK_BYTES}
