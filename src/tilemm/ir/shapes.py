"""The shape of each node, given the shapes of a call's arrays."""

from __future__ import annotations

from collections.abc import Sequence

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.graph import Node, Program
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.primitives import Array, Number
from tilemm.ir.rules import Argument
from tilemm.ir.subscripts import MAX_DIMENSION, Shape

__all__ = ["MAX_DIMENSION", "Shape", "infer_shapes", "shape_of"]


def infer_shapes(program: Program, array_shapes: Sequence[Shape]) -> list[Shape]:
    shapes: list[Shape] = []
    for node in program.nodes:
        shapes.append(shape_of(node, program.nodes, shapes, array_shapes))
    return shapes


def shape_of(node: Node, nodes: Sequence[Node], shapes: Sequence[Shape], array_shapes: Sequence[Shape]) -> Shape:
    if isinstance(node.op, Number):
        return ()
    if isinstance(node.op, Array):
        shape = array_shapes[node.op.number]
        if any(type(size) is int and size > MAX_DIMENSION for size in shape):
            raise ShapeError(f"{node.name} is {shape}, but each dimension must be under 2^31. Split it.")
        return shape
    sizes = _sizes(node, nodes, shapes) if node.op.takes_sizes else {}
    try:
        return node.op.shape(*(Argument(nodes[arg].name, shapes[arg], sizes.get(arg)) for arg in node.args))
    except ShapeError as error:
        raise ShapeError(f"{node.place}: {error}" if node.place else str(error)) from None


def _sizes(node: Node, nodes: Sequence[Node], shapes: Sequence[Shape]) -> dict[int, int]:
    """A plan holds for all calls with the same arrays, so a size can depend on those alone."""
    wanted = {arg for arg in node.args if nodes[arg].dtype.is_number}
    found = Numbers(nodes, shapes, wanted).fixed
    if not wanted <= found.keys():
        raise TraceError(f"{node.place}: a size of {node.op} depends on a number that each call supplies.")
    return found
