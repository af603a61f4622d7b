"""Lowers a Program, for given shapes, to a stage: at most one product, and a formula for each element.

Transposes, slices and broadcasts vanish here. Each is pushed down to the arrays, and becomes a way of
reading one: a slice of a product is the product of a sliced operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilemm.errors import TraceError
from tilemm.program.dtypes import INT64, DType
from tilemm.program.formula import Formula, Step
from tilemm.program.graph import MAX_ARRAYS, MAX_OPERATIONS, VIEW_OPS, Node, Program, literal_value
from tilemm.program.ops import OPS
from tilemm.program.rounding import convert_number
from tilemm.program.shapes import Shape, selected


class Walk(NamedTuple):
    """The position along one axis of a value: `start + step * (position along the stage's axis)`."""

    axis: int | None
    start: int = 0
    step: int = 1


FIXED = Walk(None, 0, 0)
View = tuple[Walk, ...]  # one for each axis of a value


@dataclass(frozen=True)
class Access:
    """How a stage reads an array. With no array, the value is the position itself, along its one axis."""

    array: int | None
    dtype: DType
    view: View


@dataclass(frozen=True)
class Product:
    """The summed axis is numbered after the stage's last one."""

    a: Access
    b: Access
    depth: int
    row_axis: int | None
    column_axis: int | None


@dataclass(frozen=True)
class Stage:
    shape: Shape
    product: Product | None
    inputs: tuple[Access, ...]
    scalars: tuple[tuple[int, DType], ...]  # the program's number nodes, and the types they are used in
    formula: Formula


def lower(program: Program, shapes: Sequence[Shape]) -> Stage:
    (result,) = program.results
    return _Lowering(program.nodes, shapes).stage(result)


class _Lowering:
    def __init__(self, nodes: Sequence[Node], shapes: Sequence[Shape]) -> None:
        self.nodes, self.shapes = nodes, shapes
        self.steps: dict[Step, int] = {}
        self.types: list[DType] = []  # the type that each step's value is held in
        self.inputs: dict[Access, int] = {}
        self.scalars: dict[tuple[int, DType], int] = {}
        self.product: Product | None = None
        self.sum_type: DType | None = None
        self.emitted: dict[tuple[int, View], int] = {}

    def stage(self, result: int) -> Stage:
        self.shape, dtype = self.shapes[result], self.nodes[result].dtype
        if self.nodes[result].op == "astype":  # the store rounds
            result = self.nodes[result].args[0]
        whole = tuple(FIXED if size == 1 else Walk(axis) for axis, size in enumerate(self.shape))
        for node, view in self._needed(result, whole):
            self.emitted[node, view] = self._emit(node, view)
        formula = Formula(tuple(self.steps), self.emitted[result, whole], dtype, self.sum_type)
        return Stage(self.shape, self.product, tuple(self.inputs), tuple(self.scalars), formula)

    def _needed(self, result: int, whole: View) -> list[tuple[int, View]]:
        """Each array node with each view of it that the result needs, arguments first."""
        views: dict[int, dict[View, None]] = {result: {whole: None}}
        needed = []
        for node in range(result, -1, -1):
            for view in views.get(node, ()):
                needed.append((node, view))
                for arg, arg_view in self._arguments(node, view):
                    if not self.nodes[arg].dtype.is_number:
                        views.setdefault(arg, {})[arg_view] = None
            if len(needed) > 8 * MAX_OPERATIONS:
                raise TraceError("This function uses too many different slices of its values. Split it.")
        return needed[::-1]

    def _arguments(self, position: int, view: View) -> list[tuple[int, View]]:
        node = self.nodes[position]
        if node.op in ("matmul", "position"):
            return []
        if node.op in VIEW_OPS:
            return [(node.args[0], self._through_view(node, view))]
        read = node.args[:1] if node.op == "like" else node.args
        return [(arg, _broadcast(view, self.shapes[arg])) for arg in read]

    def _through_view(self, node: Node, view: View) -> View:
        if node.op == "transpose":
            return tuple(view[node.detail.index(axis)] for axis in range(len(view)))
        inner = []
        walks, sizes = iter(view), iter(self.shapes[node.args[0]])
        for subscript in node.detail:
            if subscript is None:
                next(walks)
            elif isinstance(subscript, tuple):
                taken, walk = selected(subscript, next(sizes)), next(walks)
                inner.append(Walk(walk.axis, taken.start + taken.step * walk.start, taken.step * walk.step))
            else:
                inner.append(Walk(None, subscript % next(sizes), 0))
        return tuple(inner)

    def _emit(self, position: int, view: View) -> int:
        node = self.nodes[position]
        args = self._arguments(position, view)
        match node.op:
            case "array":
                return self._input(Access(node.detail[0], node.dtype, view))
            case "position":
                return self._input(Access(None, INT64, (view[node.detail[0]],)))
            case "matmul":
                return self._product(node, view)
            case "transpose" | "index":
                return self.emitted[args[0]]
            case "astype":
                return self._step(Step("convert", (self.emitted[args[0]],), node.dtype))
            case "like":
                return self._value(*args[0], node.dtype.compute)
        types, dtype = OPS[node.op].types([(self.nodes[arg].dtype, self.nodes[arg].ndim) for arg in node.args])
        values = tuple(self._value(*arg, wanted.compute) for arg, wanted in zip(args, types, strict=True))
        return self._step(Step(node.op, values, dtype.compute))

    def _value(self, position: int, view: View, dtype: DType) -> int:
        node = self.nodes[position]
        if node.op == "literal":
            value = convert_number(literal_value(node), dtype).item()
            return self._step(Step("literal", (), dtype, repr(value)))
        if node.dtype.is_number:
            return self._step(Step("scalar", (), dtype, self.scalars.setdefault((position, dtype), len(self.scalars))))
        step = self.emitted[position, view]
        return step if self.types[step] is dtype else self._step(Step("convert", (step,), dtype))

    def _input(self, access: Access) -> int:
        number = self.inputs.setdefault(access, len(self.inputs))
        if number >= 2 * MAX_ARRAYS:
            raise TraceError(f"This function reads more than {2 * MAX_ARRAYS} different slices. Split it.")
        return self._step(Step("input", (), access.dtype.compute, number))

    def _step(self, step: Step) -> int:
        if step not in self.steps:
            self.steps[step] = len(self.steps)
            self.types.append(step.dtype.compute)
        return self.steps[step]

    def _product(self, node: Node, view: View) -> int:
        a, b = node.args
        a_shape, b_shape = self.shapes[a], self.shapes[b]
        batch = list(view)
        column = (batch.pop(),) if len(b_shape) > 1 else ()
        row = (batch.pop(),) if len(a_shape) > 1 else ()
        depth = Walk(len(self.shape))
        product = Product(
            self._operand(node, a, (*_broadcast(tuple(batch), a_shape[:-2]), *row, depth)),
            self._operand(node, b, (*_broadcast(tuple(batch), b_shape[:-2]), depth, *column)),
            a_shape[-1],
            row[0].axis if row else None,
            column[0].axis if column else None,
        )
        if self.product is not None and (self.product, self.sum_type) != (product, node.dtype.compute):
            raise TraceError(
                f"{node.place}: this function needs a second product, or two different parts of one, and only "
                "one is supported. Give each product a fused function of its own."
            )
        self.product, self.sum_type = product, node.dtype.compute
        return self._step(Step("product", (), node.dtype.compute))

    def _operand(self, product: Node, position: int, view: View) -> Access:
        node = self.nodes[position]
        while node.op in VIEW_OPS:
            view, node = self._through_view(node, view), self.nodes[node.args[0]]
        if node.op != "array":
            raise TraceError(
                f"{product.place}: an operand of this product is {node.name}, but operands must be arguments, "
                "perhaps transposed, sliced or scaled by a number. Compute it in a separate call."
            )
        return Access(node.detail[0], node.dtype, view)


def _broadcast(view: View, shape: Shape) -> View:
    """The view of an argument of this shape, given the view of the value that it is broadcast to."""
    return tuple(FIXED if size == 1 else walk for walk, size in zip(view[len(view) - len(shape) :], shape, strict=True))
