"""Builds a Program node by node, checking types and shapes as it goes."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilemm.errors import TraceError
from tilemm.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, NUMBER_TYPES, DType, Kind, product_type
from tilemm.ir.graph import LEAF_OPS, MAX_OPERATIONS, VIEW_OPS, Guard, Node, Program, without_views
from tilemm.ir.host_numbers import checked_real, number_function
from tilemm.ir.ops import OPS
from tilemm.ir.shapes import Shape, shape_of

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def user_place() -> str:
    """The innermost line on the stack that is the user's, as `file:line`."""
    frame: Any = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "numpy")
    ):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Builder:
    """Nodes are named by their position. Equal nodes are made once."""

    def __init__(self, autocast: DType | None = None) -> None:
        """Under `autocast`, float operands are rounded to that type, and a float32 vector does not widen it."""
        self._autocast = autocast
        self.nodes: list[Node] = []
        self.shapes: list[Shape] = []
        self.values: dict[int, Any] = {}  # of the number nodes, in the call being traced
        self.open = True
        self.precision: str | None = None  # of the fused function that is being inlined
        self._array_shapes: list[Shape] = []
        self._numbers = 0
        self._operations = 0
        self._limited = True
        self._known: dict[Node, int] = {}
        self._guards: dict[int, Guard] = {}

    @staticmethod
    def continuing(program: Program, shapes: Sequence[Shape], values: Mapping[int, Any]) -> Builder:
        """For our own additions to a finished program, which do not count against the user's limit."""
        builder = Builder()
        builder.nodes, builder.shapes, builder.values = list(program.nodes), list(shapes), dict(values)
        arrays = sorted(
            (node.detail, shape) for node, shape in zip(program.nodes, shapes, strict=True) if node.op == "array"
        )
        builder._array_shapes = [shape for _, shape in arrays]
        builder._known = {node: position for position, node in enumerate(program.nodes)}
        builder._guards = {guard.node: guard for guard in program.guards}
        builder._limited = False
        return builder

    def forget(self) -> None:
        """From now on, no node is merged with one that exists already."""
        self._known.clear()

    def finish(self, results: Sequence[int]) -> Program:
        return Program(tuple(self.nodes), tuple(results), tuple(self._guards.values()))

    def array(self, name: str, dtype: DType, shape: Shape) -> int:
        self._array_shapes.append(shape)
        return self.add("array", (), dtype, (len(self._array_shapes) - 1,), name)

    def number(self, name: str, value: float) -> int:
        self._numbers += 1
        return self._add_number("number", (), value, (self._numbers - 1,), name)

    def literal(self, value: float) -> int:
        return self._add_number("literal", (), value, (repr(value),), repr(value))

    def size(self, array: int, axis: int) -> int:
        return self._add_number("size", (array,), self.shapes[array][axis], (axis,))

    def specialise(self, number: int) -> Any:
        """The number's value. From now on the program holds for that value only."""
        self._guards[number] = Guard(number, repr(self.values[number]))
        return self.values[number]

    def pointwise(self, name: str, *args: int) -> int:
        if all(arg in self.values for arg in args):
            return self._number_op(name, args)
        exponent = self.nodes[args[-1]]
        if name == "power" and exponent.op == "literal" and exponent.detail[0] in ("2", "3"):
            square = self.pointwise("square", args[0])
            return square if exponent.detail[0] == "2" else self.pointwise("multiply", square, args[0])
        _, dtype = OPS[name].types([(self.nodes[arg].dtype, self.nodes[arg].ndim) for arg in args])
        if self._autocast and dtype is FLOAT32:
            types = {self.nodes[arg].dtype for arg in args if not self._is_vector_argument(arg)}
            if self._autocast in types and not any(
                t.kind is Kind.FLOAT and not t.is_number for t in types - {self._autocast}
            ):
                dtype = self._autocast
        return self.add(name, args, dtype)

    def astype(self, value: int, dtype: DType) -> int:
        source = self.nodes[without_views(self.nodes, value)]
        # A computed float16 is held in float32, so for that value the same type still means rounding.
        if source.dtype is dtype and (source.op in ("array", "astype") or dtype.compute is dtype):
            return value
        return self.add("astype", (value,), dtype)

    def matmul(self, a: int, b: int, result: DType | None = None) -> int:
        """a @ b, with scalar factors moved behind the product, so that the operands stay unrounded.

        Integers are summed in int64 if they are on their way to a `result` of that type.
        """
        (a, a_factors), (b, b_factors) = self._without_factors(a), self._without_factors(b)
        a, b = self._autocast_operand(a), self._autocast_operand(b)
        left, right = self.nodes[a], self.nodes[b]
        dtype = product_type(left.dtype, right.dtype, left.name, right.name)
        marks = (self.precision,) if self.precision and dtype is FLOAT32 else ()
        value = self.add("matmul", (a, b), INT64 if (dtype, result) == (INT32, INT64) else dtype, marks)
        for name, factor in (*a_factors, *b_factors):
            value = self.pointwise(name, value, *factor)
        return value

    def add(self, op: str, args: tuple[int, ...], dtype: DType, detail: tuple[Any, ...] = (), name: str = "") -> int:
        node = Node(op, args, dtype, 0, detail, name or f"the result of {op}", user_place())
        shape = shape_of(node, self.nodes, self.shapes, self._array_shapes)
        node = replace(node, ndim=len(shape))
        if node not in self._known:
            self._operations += op not in (*LEAF_OPS, "size", "astype")
            if self._limited and (self._operations > MAX_OPERATIONS or len(self.nodes) > 4 * MAX_OPERATIONS):
                raise TraceError(
                    f"{node.place}: a fused function can have {MAX_OPERATIONS} operations. Split it into several."
                )
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
            self.shapes.append(shape)
        return self._known[node]

    def _add_number(
        self, op: str, args: tuple[int, ...], value: Any, detail: tuple[Any, ...] = (), name: str = ""
    ) -> int:
        node = self.add(op, args, NUMBER_TYPES[type(value)], detail, name)
        self.values[node] = value
        return node

    def _number_op(self, name: str, args: tuple[int, ...]) -> int:
        values = [self.values[arg] for arg in args]
        if name == "power" and isinstance(values[1], int):
            # Whether an int to an int's power is an int depends on the exponent's sign.
            self.specialise(self.pointwise("less", args[1], self.literal(0)))
        return self._add_number(name, args, checked_real(number_function(OPS[name])(*values)))

    def _is_vector_argument(self, value: int) -> bool:
        source = self.nodes[without_views(self.nodes, value)]
        return source.op == "array" and source.ndim == 1 and source.dtype is FLOAT32

    def _autocast_operand(self, operand: int) -> int:
        """The conversion goes beneath any views, where it reads along the array's own rows."""
        node = self.nodes[operand]
        if self._autocast in (None, node.dtype) or node.dtype not in (FLOAT16, BFLOAT16, FLOAT32):
            return operand
        assert self._autocast
        if node.op in VIEW_OPS:
            return self.add(node.op, (self._autocast_operand(node.args[0]),), self._autocast, node.detail, node.name)
        return self.astype(operand, self._autocast)

    def _without_factors(self, operand: int) -> tuple[int, list[tuple[str, tuple[int, ...]]]]:
        """The operand without its scalar factors and negations, and those as (op, other arguments)."""
        views: list[Node] = []
        factors: list[tuple[str, tuple[int, ...]]] = []
        core = operand
        while True:
            node = self.nodes[core]
            args = node.args
            if node.op == "multiply" and self.nodes[args[0]].ndim == 0:
                args = args[::-1]
            if node.op in VIEW_OPS:
                views.append(node)
            elif (
                node.op in ("multiply", "divide", "negative")
                and self.nodes[args[0]].dtype is node.dtype
                and all(self.nodes[arg].ndim == 0 for arg in args[1:])
            ):
                factors.append((node.op, args[1:]))
            else:
                break
            core = args[0]
        if not factors:
            return operand, []
        for view in reversed(views):
            core = self.add(view.op, (core,), view.dtype, view.detail, view.name)
        return core, factors[::-1]
