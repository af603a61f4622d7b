"""The rules that every primitive has. primitives/ has the primitives themselves."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol

from tilemm.errors import TraceError
from tilemm.ir.dtypes import DType
from tilemm.ir.subscripts import Shape, Subscripts

# From a node's axes to those of one argument. The axes that the node sums over are numbered -1, -2 and so on.
AxisMap = dict[int, int]


class Typed(Protocol):
    """What a type rule sees of a node."""

    @property
    def dtype(self) -> DType: ...
    @property
    def ndim(self) -> int: ...


class Argument(NamedTuple):
    """What a shape rule sees of a node."""

    name: str
    shape: Shape
    size: Any = None  # a number's value, for a primitive that `takes_sizes`


class Piece(NamedTuple):
    """The gradient of part of an argument. Pieces that do not overlap are stored side by side, and never added."""

    subscripts: Subscripts
    gradient: Any


class Primitive:
    """An operation of the IR. A subclass is a frozen dataclass, whose fields are its attributes."""

    name: ClassVar[str]  # in stored programs
    arity: ClassVar[Container[int]] = (1,)
    is_view: ClassVar[bool] = False  # it never runs: it is a way of reading its first argument
    sums: ClassVar[bool] = False  # each element needs many of an argument's, or any of them
    is_saved: ClassVar[bool] = True  # for a backward pass, if it sums. Otherwise its arguments are.
    takes_sizes: ClassVar[bool] = False  # its shape depends on the values of its number arguments

    def __str__(self) -> str:
        return self.name

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        """The arguments whose values it needs. The others lend only their shapes."""
        return args

    def needs(self, args: tuple[int, ...]) -> tuple[int, ...]:
        """Those that it reads, and any others whose values its derivative reads."""
        return self.reads(args)

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        """The type rule. It checks stored programs, so it cannot trust its own attributes."""
        self._lacks("type rule")

    def shape(self, *args: Argument) -> Shape:
        """Sizes can be symbols, which must not be hashed. It raises ShapeError for arguments that do not fit."""
        self._lacks("shape rule")

    def numpy(self, *args: Any) -> Any:
        """Its meaning on NumPy arrays, in their own types. The result need only broadcast to the node's shape."""
        self._lacks("NumPy meaning")

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        """What the gradient `g` of `out` adds to that of the argument that is number `number` among those it reads.

        All are values: see values.py. It gives a value that the argument broadcasts to, a Piece, or None for zero.
        """
        self._lacks("derivative")

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        """The sharding rule. For each argument, the axes along which it can be divided together with the node."""
        self._lacks("sharding rule")

    def _lacks(self, rule: str) -> NoReturn:
        raise missing_rule(self, rule)


def missing_rule(primitive: Primitive, rule: str) -> TraceError:
    return TraceError(f"The primitive `{primitive}` has no {rule}. This is a fault in tilemm: please report it.")


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    common = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        if any(size != sizes[0] for size in sizes[1:]):
            return None
        common.append(sizes[0] if sizes else 1)
    return tuple(common)


def aligned_axes(shape: Shape, argument: Shape) -> AxisMap:
    """The axes along which an argument is not broadcast."""
    skipped = len(shape) - len(argument)
    return {axis + skipped: axis for axis, size in enumerate(argument) if size == shape[axis + skipped]}


def all_below(values: Any, limit: int) -> bool:
    return isinstance(values, tuple) and all(type(value) is int and 0 <= value < limit for value in values)
