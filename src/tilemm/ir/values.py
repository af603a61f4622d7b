"""Nodes with Python's operators, so that maths can be written on them. Derivatives are, and so are users' functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import COMPILE_BACKEND, DTypeError, ShapeError, TraceError
from tilemm.ir.builder import Builder, user_place
from tilemm.ir.dtypes import ARRAY_TYPES, INT32, INT64, PLAIN_TYPES, DType, Kind, product_type
from tilemm.ir.host_numbers import number_function
from tilemm.ir.ops import OPS
from tilemm.ir.primitives import Broadcast, Index, Matmul, Position, Reduce, Reshape, Transpose, Zeros
from tilemm.ir.reductions import REDUCTIONS, axes_at_once
from tilemm.ir.rules import Primitive
from tilemm.ir.subscripts import Shape, Slice


class Scope(Builder):
    """A builder whose nodes are handed out as values."""

    is_open = True

    def wrap(self, node: int) -> Any:
        return NumberValue(self, node) if node in self.values else ArrayValue(self, node)

    def constant(self, value: float) -> int:
        """A plain number that has met a value."""
        return self.literal(value)

    def from_list(self, values: Sequence[Any]) -> int | None:
        """A list that has met a value, where that stands for an array."""
        return None

    def size_nodes(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        """For a primitive that takes sizes, from ints and traced ones."""
        try:
            return tuple(
                self.fixed(size.node)
                if isinstance(size, NumberValue) and size.type_.kind is Kind.INTEGER
                else self.literal(operator.index(size))
                for size in sizes
            )
        except TypeError:
            raise ShapeError(f"{user_place()}: sizes must be ints, and these are {tuple(sizes)}.") from None

    def zeros(self, sizes: Sequence[Any], dtype: DType) -> Any:
        return self.wrap(self.add(Zeros(), self.size_nodes(sizes), dtype, "an array that is made inside"))

    def positions(self, size: Any, axis: int = 0, ndim: int = 1) -> Any:
        """0, 1, 2 and so on along this axis, with size 1 along the others."""
        return self.zeros([size if number == axis else 1 for number in range(ndim)], INT64).position(axis)

    def matmul(self, a: int, b: int, result: DType | None = None, precision: str | None = None) -> int:
        """Integers are summed in int64 if they are on their way to a `result` of that type."""
        left, right = self.nodes[a], self.nodes[b]
        dtype = product_type(left.dtype, right.dtype, left.name, right.name)
        return self.add(Matmul(precision), (a, b), INT64 if (dtype, result) == (INT32, INT64) else dtype)


def as_number(value: object) -> Any:
    """`value` as a plain Python bool, int, float or complex, or None if it is no number."""
    if isinstance(value, Value):  # a stand-in passes for a number
        return None
    if isinstance(value, np.generic):
        dtype = ARRAY_TYPES.get(value.dtype.name)
        return None if dtype is None else PLAIN_TYPES[dtype.kind](value)
    for kind in PLAIN_TYPES.values():
        if isinstance(value, kind):
            return kind(value)
    return None


def apply(name: str, *args: Any) -> Any:
    """A pointwise op on values and plain numbers."""
    numbers = [as_number(arg) for arg in args]
    if None not in numbers:
        return number_function(OPS[name], list(map(type, numbers)))(*numbers)
    scope, nodes = nodes_of(name, *args)
    try:
        return scope.wrap(scope.pointwise(name, *nodes))
    except DTypeError as error:
        raise DTypeError(f"{user_place()}: {error}") from None


def multiply_matrices(a: Any, b: Any, result: DType | None = None) -> Any:
    scope, (left, right) = nodes_of("matmul", a, b)
    try:
        return scope.wrap(scope.matmul(left, right, result))
    except DTypeError as error:
        raise DTypeError(f"{user_place()}: {error}") from None


def nodes_of(what: str, *args: Any) -> tuple[Scope, list[int]]:
    """The arguments' one open scope, and their nodes in it. It raises for any that the function `what` cannot take."""
    scopes = {arg.scope for arg in args if isinstance(arg, Value)}
    if not scopes:
        raise TraceError(
            f"{user_place()}: tm.{what} works on the arguments of a fused function, and got "
            f"{type(args[0]).__name__}. Put @tm.fuse on the function, and pass every array as an argument."
        )
    scope = scopes.pop()
    if scopes or not scope.is_open:
        raise from_another_trace(what)
    return scope, [arg.node if isinstance(arg, Value) else _literal(scope, what, arg) for arg in args]


def array_argument(what: str, value: Any) -> ArrayValue:
    nodes_of(what, value)
    if not isinstance(value, ArrayValue):
        raise TraceError(f"{user_place()}: {what} needs an array, and got a number.")
    return value


def from_another_trace(what: str) -> TraceError:
    return TraceError(
        f"{user_place()}: {what} got a value that was kept from another trace. "
        "Return it from the fused function that made it, and pass it as an argument."
    )


def captured(what: str, array: Any) -> TraceError:
    remedy = f" For a module with its parameters, use {COMPILE_BACKEND}." if hasattr(array, "requires_grad") else ""
    return TraceError(
        f"{user_place()}: {what} got an array of shape {tuple(array.shape)} that the function captured "
        f"from outside, or made where a trace cannot follow. Pass it as an argument.{remedy}"
    )


def _literal(scope: Scope, what: str, value: object) -> int:
    if (number := as_number(value)) is not None:
        return scope.constant(number)
    if isinstance(value, list | tuple) and (array := scope.from_list(value)) is not None:
        return array
    if isinstance(value, np.generic):
        raise DTypeError(f"{user_place()}: {what} got {value!r}. Numbers must be bools, ints, floats or complex.")
    if hasattr(value, "shape"):
        raise captured(what, value)
    raise TraceError(f"{user_place()}: {what} needs arrays or numbers, and got {type(value).__name__}.")


def _forward(name: str) -> Callable[..., Any]:
    return lambda *args: apply(name, *args)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: apply(name, other, self)


class _Ops:
    def __getattr__(self, name: str) -> Any:
        if name not in OPS:
            raise AttributeError(name)
        return partial(apply, name)


class Value:
    """What arrays and numbers share: their operators."""

    ops = _Ops()  # the op table's entries, as functions of values

    def __init__(self, scope: Scope, node: int) -> None:
        self.scope, self._node = scope, node

    @property
    def node(self) -> int:
        return self._node

    @property
    def type_(self) -> DType:
        return self.scope.nodes[self._node].dtype

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _forward("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __neg__, __abs__, __invert__ = _forward("negative"), _forward("abs"), _forward("invert")

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else apply("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else apply("not_equal", self, other)

    def __pos__(self) -> Any:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __matmul__(self, other: Any) -> Any:
        return multiply_matrices(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return multiply_matrices(other, self)


class NumberValue(Value):
    """A run-time number. Wherever Python needs its value, the program is specialised to that value."""

    def _value(self) -> Any:
        return self.scope.specialise(self.node)

    def __bool__(self) -> bool:
        # Only the truth is fixed, so `if alpha:` does not trace again for each alpha.
        return bool((self != 0)._value())

    def __index__(self) -> int:
        return operator.index(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __float__(self) -> float:
        return float(self._value())

    def __complex__(self) -> complex:
        return complex(self._value())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._value(), digits)

    def __floor__(self) -> Any:
        return math.floor(self._value())

    def __ceil__(self) -> Any:
        return math.ceil(self._value())

    def __hash__(self) -> int:
        return hash(self._value())

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec)

    def __repr__(self) -> str:
        return repr(self._value())


class ArrayValue(Value):
    """An array whose type and number of dimensions are known, but not its values."""

    __hash__ = object.__hash__

    @property
    def label(self) -> str:
        """What the user would call it."""
        return self.scope.nodes[self._node].name

    @property
    def ndim(self) -> int:
        return self.scope.nodes[self._node].ndim

    @property
    def sizes(self) -> Shape:
        """In the call at hand. Unlike `shape`, what depends on these is not checked in later calls."""
        return self.scope.shapes[self._node]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.scope.wrap(self.scope.size(self._node, axis)) for axis in range(self.ndim))

    @property
    def T(self) -> Any:
        if self.ndim > 2:
            raise ShapeError(
                f"{user_place()}: {self.label}.T would reverse all {self.ndim} axes. "
                f"Write {self.label}.mT to swap the last two."
            )
        return self.derived(Transpose((1, 0)), ".T") if self.ndim == 2 else self

    @property
    def mT(self) -> Any:
        if self.ndim < 2:
            raise ShapeError(f"{user_place()}: .mT needs two dimensions, but {self.label} has {self.ndim}.")
        return self.derived(Transpose.of_matrices(self.ndim), ".mT")

    def __getitem__(self, key: Any) -> Any:
        given = key if isinstance(key, tuple) else (key,)
        ellipses = [position for position, entry in enumerate(given) if entry is ...]
        missing = self.ndim - sum(entry is not None and entry is not ... for entry in given)
        if missing < 0 or len(ellipses) > 1:
            raise ShapeError(f"{user_place()}: too many subscripts for {self.label}, which has {self.ndim} axes.")
        at = ellipses[0] if ellipses else len(given)
        entries = (*given[:at], *[slice(None)] * missing, *given[at + 1 :])
        return self.derived(Index(tuple(map(_subscript, entries))), "[...]")

    def sibling(self, op: Primitive, *args: Value, name: str = "") -> Any:
        """A new value of this one's type."""
        return self.scope.wrap(self.scope.add(op, tuple(arg.node for arg in args), self.type_, name))

    def derived(self, op: Primitive, suffix: str = "", more: tuple[int, ...] = ()) -> Any:
        """The same elements in another arrangement, or in another role. `more` are the op's other arguments."""
        return self.scope.wrap(self.scope.add(op, (self.node, *more), self.type_, self.label + suffix))

    def reshaped(self, sizes: Sequence[Any]) -> Any:
        return self.derived(Reshape(), ".reshape(...)", self.scope.size_nodes(sizes))

    def converted(self, dtype: DType) -> Any:
        return self.scope.wrap(self.scope.convert(self.node, dtype))

    def retyped(self, dtype: DType) -> Any:
        """In a type that promotion gave it, or another float's. Unlike `converted`, it is not rounded."""
        if self.type_ is dtype:
            return self
        if self.type_.kind is Kind.COMPLEX:
            return self.converted(dtype)
        return self.scope.wrap(self.scope.add(Broadcast(), (self.node, self.node), dtype, self.label))

    def position(self, axis: int) -> Any:
        return self.scope.wrap(self.scope.add(Position(axis), (self.node,), INT64))

    def substituted(self, old: Value, new: Value) -> Any:
        """What this would be with `new` in the place of `old`."""
        scope, moved = self.scope, {old.node: new.node}
        for position in range(old.node + 1, self.node + 1):
            node = scope.nodes[position]
            if not node.dtype.is_number and not moved.keys().isdisjoint(node.reads):
                moved[position] = scope.add(node.op, tuple(moved.get(arg, arg) for arg in node.args), node.dtype)
        return scope.wrap(moved.get(self.node, self.node))

    def reduced(self, kind: str, axes: tuple[int, ...], *others: Value) -> Any:
        """The axes stay, with size 1. More of them than one kernel can reduce take several nodes."""
        scope, node = self.scope, self.node
        if self.type_.kind is Kind.COMPLEX and kind != "sum":
            raise DTypeError(
                f"{user_place()}: {kind} needs an order, and {self.label} is complex. Take its .real or abs() first."
            )
        while True:
            count, dtype = axes_at_once(axes, self.ndim), REDUCTIONS[kind].result_type(scope.nodes[node].dtype)
            args = (node, *(other.node for other in others))
            node, axes = scope.add(Reduce(kind, axes[-count:]), args, dtype, f"the result of {kind}"), axes[:-count]
            if not axes:
                return scope.wrap(node)


def _subscript(entry: Any) -> Slice | int | None:
    try:
        if isinstance(entry, slice):
            start, stop, step = (
                None if b is None else operator.index(b) for b in (entry.start, entry.stop, entry.step)
            )
            if step == 0:
                raise ShapeError(f"{user_place()}: a slice's step cannot be 0.")
            return start, stop, step
        if not isinstance(entry, bool):
            return None if entry is None else operator.index(entry)
    except TypeError:
        pass
    raise TraceError(
        f"{user_place()}: a subscript is {type(entry).__name__}. Subscripts in a fused function are ints, slices, "
        "None, `...`, and arrays or lists of ints."
    )
