"""The stand-ins that a function receives while it is traced, in place of its arrays and numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.ir.builder import Builder, user_place
from tilemm.ir.dtypes import ARRAY_TYPES, DType, Kind, resolve
from tilemm.ir.host_numbers import number_function
from tilemm.ir.ops import OPS, Rule


def as_number(value: object) -> float | None:
    """`value` as a plain Python bool, int or float, or None if it is no real number."""
    if isinstance(value, np.generic):
        dtype = ARRAY_TYPES.get(value.dtype.name)
        return None if dtype is None else {Kind.BOOL: bool, Kind.INTEGER: int}.get(dtype.kind, float)(value)
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    return None


def apply(name: str, *args: Any) -> Any:
    """A pointwise op on traced values and plain numbers."""
    numbers = [as_number(arg) for arg in args]
    if None not in numbers:
        return number_function(OPS[name])(*numbers)
    builder, nodes = nodes_of(name, *args)
    try:
        return wrap(builder, builder.pointwise(name, *nodes))
    except DTypeError as error:
        raise DTypeError(f"{user_place()}: {error}") from None


def multiply_matrices(a: Any, b: Any, result: DType | None = None) -> Traced:
    builder, (left, right) = nodes_of("matmul", a, b)
    try:
        return Traced(builder, builder.matmul(left, right, result))
    except DTypeError as error:
        raise DTypeError(f"{user_place()}: {error}") from None


def nodes_of(what: str, *args: Any) -> tuple[Builder, list[int]]:
    builders = {arg.builder for arg in args if isinstance(arg, Tracer)}
    if not builders:
        raise TraceError(
            f"{user_place()}: tm.{what} works on the arguments of a fused function, and got "
            f"{type(args[0]).__name__}. Put @tm.fuse on the function, and pass every array as an argument."
        )
    builder = builders.pop()
    if builders or not builder.open:
        raise TraceError(
            f"{user_place()}: {what} got a value that was kept from another trace. "
            "Return it from the fused function that made it, and pass it as an argument."
        )
    return builder, [arg.node if isinstance(arg, Tracer) else _literal(builder, what, arg) for arg in args]


def array_argument(what: str, value: Any) -> Traced:
    nodes_of(what, value)
    if not isinstance(value, Traced):
        raise TraceError(f"{user_place()}: {what} needs an array, and got a number.")
    return value


def _literal(builder: Builder, what: str, value: object) -> int:
    if (number := as_number(value)) is not None:
        return builder.literal(number)
    if isinstance(value, complex | np.generic):
        raise DTypeError(f"{user_place()}: {what} got {value!r}. Numbers must be bools, ints or floats.")
    if hasattr(value, "shape"):
        raise TraceError(
            f"{user_place()}: {what} got an array of shape {tuple(value.shape)} that the function captured "
            "from outside or made itself. Pass it as an argument."
        )
    raise TraceError(f"{user_place()}: {what} needs arrays or numbers, and got {type(value).__name__}.")


def wrap(builder: Builder, node: int) -> Tracer:
    return TracedNumber(builder, node) if node in builder.values else Traced(builder, node)


def _forward(name: str) -> Callable[..., Any]:
    return lambda *args: apply(name, *args)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: apply(name, other, self)


class Tracer:
    """What traced arrays and traced numbers share: their operators."""

    __array_priority__ = 1000

    def __init__(self, builder: Builder, node: int) -> None:
        self.builder = builder
        self.node = node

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

    def __pos__(self) -> Tracer:
        return self

    def __matmul__(self, other: Any) -> Traced:
        return multiply_matrices(self, other)

    def __rmatmul__(self, other: Any) -> Traced:
        return multiply_matrices(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        # `np.float32(1) < z` arrives with the scalar as an array of no dimensions.
        if name in OPS and OPS[name].rule is Rule.COMPARE and type(args[0]) is np.ndarray and not args[0].ndim:
            args = (args[0][()], args[1])
        return _spellings().call("np", name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _spellings().call("np", function.__name__, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _spellings().call("torch", function.__name__, args, kwargs or {})


def _spellings() -> Any:
    from tilemm.tracing import spellings  # it is built on this module

    return spellings


class TracedNumber(Tracer):
    """A run-time number. Wherever Python needs its value, the trace is specialised to that value."""

    def _value(self) -> Any:
        return self.builder.specialise(self.node)

    def __bool__(self) -> bool:
        # Only the truth is fixed, so `if alpha:` does not trace again for each alpha.
        return bool((self != 0)._value())

    def __index__(self) -> int:
        return operator.index(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __float__(self) -> float:
        return float(self._value())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._value(), digits)

    def __floor__(self) -> Any:
        return math.floor(self._value())

    def __ceil__(self) -> Any:
        return math.ceil(self._value())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __hash__(self) -> int:
        return hash(self._value())

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec)

    def __repr__(self) -> str:
        return repr(self._value())


class Traced(Tracer):
    """An array whose type and number of dimensions are known, but not its values."""

    __hash__ = object.__hash__

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.builder.nodes[self.node].dtype.numpy

    @property
    def ndim(self) -> int:
        return self.builder.nodes[self.node].ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(TracedNumber(self.builder, self.builder.size(self.node, axis)) for axis in range(self.ndim))

    @property
    def T(self) -> Traced:
        if self.ndim > 2:
            raise ShapeError(
                f"{user_place()}: {self.name}.T would reverse all {self.ndim} axes. "
                f"Write {self.name}.mT to swap the last two."
            )
        return self.derived("transpose", (1, 0), ".T") if self.ndim == 2 else self

    @property
    def mT(self) -> Traced:
        if self.ndim < 2:
            raise ShapeError(f"{user_place()}: .mT needs two dimensions, but {self.name} has {self.ndim}.")
        return self.derived("transpose", (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2), ".mT")

    def astype(self, dtype: object) -> Traced:
        return Traced(self.builder, self.builder.astype(self.node, resolve(dtype, f"{user_place()}: the type")))

    def __getitem__(self, key: Any) -> Traced:
        given = key if isinstance(key, tuple) else (key,)
        ellipses = [position for position, entry in enumerate(given) if entry is ...]
        missing = self.ndim - sum(entry is not None and entry is not ... for entry in given)
        if missing < 0 or len(ellipses) > 1:
            raise ShapeError(f"{user_place()}: too many subscripts for {self.name}, which has {self.ndim} axes.")
        at = ellipses[0] if ellipses else len(given)
        entries = (*given[:at], *[slice(None)] * missing, *given[at + 1 :])
        return self.derived("index", tuple(map(_subscript, entries)), "[...]")

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.builder.shapes[self.node]}>"

    def __bool__(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"{user_place()}: Python needs the value of {self.name} here, but arrays have no values while a "
            "function is traced. Use tm.where(condition, x, y) in place of `if`, and & or | for `and` or `or`."
        )

    __float__ = __int__ = __array__ = __bool__

    def __setitem__(self, *_: Any) -> NoReturn:
        raise TraceError(f"{user_place()}: a fused function cannot assign into {self.name}. Use tm.where.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _spellings().method(self, name)

    @property
    def name(self) -> str:
        """What the user would call it."""
        return self.builder.nodes[self.node].name

    def derived(self, op: str, detail: tuple[Any, ...], suffix: str) -> Traced:
        dtype = self.builder.nodes[self.node].dtype
        return Traced(self.builder, self.builder.add(op, (self.node,), dtype, detail, self.name + suffix))


def _subscript(entry: Any) -> Any:
    try:
        if isinstance(entry, slice):
            bounds = tuple(None if b is None else operator.index(b) for b in (entry.start, entry.stop, entry.step))
            if bounds[2] == 0:
                raise ShapeError(f"{user_place()}: a slice's step cannot be 0.")
            return bounds
        if not isinstance(entry, bool):
            return None if entry is None else operator.index(entry)
    except TypeError:
        pass
    raise TraceError(
        f"{user_place()}: subscripts in a fused function are ints, slices, None and `...`. "
        "To select by value, compare with tm.row_index or tm.col_index and use tm.where."
    )
