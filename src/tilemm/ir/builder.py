"""Builds a Program node by node."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, Self

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import NUMBER_TYPES, DType, Kind
from tilemm.ir.graph import Guard, Node, Program, sources, without_views
from tilemm.ir.host_numbers import checked_real, number_function
from tilemm.ir.ops import OPS
from tilemm.ir.primitives import Array, Convert, Literal, Number, Pointwise, Size
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.rules import Primitive
from tilemm.ir.shapes import Shape, shape_of
from tilemm.ir.subscripts import MAX_AXES

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def user_frame() -> FrameType:
    """The innermost one on the stack that is the user's."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "numpy")
    ):
        frame = frame.f_back
    return frame


def user_place() -> str:
    frame = user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Graph:
    """Nodes, which are named by their position. Equal nodes are made once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Node, int] = {}

    def intern(self, node: Node) -> int:
        if (position := self._known.setdefault(node, len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
        return position

    def forget(self) -> None:
        """From now on, no node is merged with one that exists already."""
        self._known.clear()

    def needs_rounding(self, value: int, dtype: DType) -> bool:
        """A computed float16 is held in float32, so for that value the same type still means rounding."""
        source = self.nodes[without_views(self.nodes, value)]
        if isinstance(source.op, Dequantize):  # a conversion makes it a plain array, whatever its type
            return True
        return source.dtype is not dtype or not (isinstance(source.op, Array | Convert) or dtype.compute is dtype)


class Builder(Graph):
    """A graph for one call: it knows each node's shape and each number's value, and checks them as it goes."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[Shape] = []
        self.values: dict[int, Any] = {}  # of the number nodes
        self._array_shapes: list[Shape] = []
        self._numbers = 0
        self._guards: dict[int, Guard] = {}

    @classmethod
    def continuing(cls, program: Program, shapes: Sequence[Shape], values: Mapping[int, Any]) -> Self:
        builder = cls()
        builder.nodes, builder.shapes, builder.values = list(program.nodes), list(shapes), dict(values)
        builder._known = {node: position for position, node in enumerate(program.nodes)}
        builder._array_shapes = [shapes[builder._known[node]] for node in program.inputs(Array)]
        builder._guards = {guard.node: guard for guard in program.guards}
        return builder

    def finish(self, results: Sequence[int]) -> Program:
        return Program(tuple(self.nodes), tuple(results), tuple(self._guards.values()))

    def add(self, op: Primitive, args: tuple[int, ...], dtype: DType, name: str = "") -> int:
        node = Node(op, args, dtype, 0, name or f"the result of {op}", user_place())
        shape = shape_of(node, self.nodes, self.shapes, self._array_shapes)
        if len(shape) > MAX_AXES:
            raise ShapeError(f"A value would have {len(shape)} axes, and the limit is {MAX_AXES}. Use fewer.")
        position = self.intern(replace(node, ndim=len(shape)))
        if position == len(self.shapes):
            self.shapes.append(shape)
        return position

    def array(self, name: str, dtype: DType, shape: Shape) -> int:
        self._array_shapes.append(shape)
        return self.add(Array(len(self._array_shapes) - 1), (), dtype, name)

    def number(self, name: str, value: float) -> int:
        self._numbers += 1
        return self._add_number(Number(self._numbers - 1), (), value, name)

    def literal(self, value: float, slot: int | None = None) -> int:
        return self._add_number(Literal(repr(value), slot), (), value, repr(value))

    def size(self, array: int, axis: int) -> int:
        return self._add_number(Size(axis), (array,), self.shapes[array][axis])

    def specialise(self, number: int) -> Any:
        """The number's value. From now on the program holds for that value only."""
        self._guards[number] = Guard(number, repr(self.values[number]))
        return self.values[number]

    def fixed(self, number: int) -> int:
        """The same number, from sizes and literals alone. The program is specialised to any other that it needs."""
        made: dict[int, int] = {}
        for position in sorted(sources(self.nodes, [number])):
            op, args = self.nodes[position].op, self.nodes[position].args
            if isinstance(op, Number):
                made[position] = self.literal(self.specialise(position))
            elif isinstance(op, Pointwise) and not made.keys().isdisjoint(args):
                made[position] = self.pointwise(op.function, *(made.get(arg, arg) for arg in args))
        return made.get(number, number)

    def pointwise(self, function: str, *args: int) -> int:
        if function in ("real", "conj") and self.nodes[args[0]].dtype.kind is not Kind.COMPLEX:
            return args[0]
        if all(arg in self.values for arg in args):
            return self._on_host(function, args)
        return self.add(Pointwise(function), args, self.pointwise_type(function, args))

    def pointwise_type(self, function: str, args: Sequence[int]) -> DType:
        return OPS[function].types([(self.nodes[arg].dtype, self.nodes[arg].ndim) for arg in args])[1]

    def convert(self, value: int, dtype: DType) -> int:
        return self.add(Convert(), (value,), dtype) if self.needs_rounding(value, dtype) else value

    def _add_number(self, op: Primitive, args: tuple[int, ...], value: Any, name: str = "") -> int:
        node = self.add(op, args, NUMBER_TYPES[type(value)], name)
        self.values[node] = value
        return node

    def _on_host(self, function: str, args: tuple[int, ...]) -> int:
        values = [self.values[arg] for arg in args]
        if function == "power" and isinstance(values[1], int):
            # Whether an int to an int's power is an int depends on the exponent's sign.
            self.specialise(self.pointwise("less", args[1], self.literal(0)))
        value = number_function(OPS[function], list(map(type, values)))(*values)
        return self._add_number(
            Pointwise(function), args, value if function == "complex" else checked_real(value, values)
        )
