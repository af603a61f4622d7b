"""What a function receives while it is traced: values that behave as the arrays and numbers in whose place they are."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilemm.errors import DTypeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import NUMBER_TYPES, Kind, resolve
from tilemm.ir.ops import OPS, Rule
from tilemm.ir.primitives import Broadcast, Detach, Pointwise
from tilemm.ir.rules import Primitive
from tilemm.ir.values import ArrayValue, NumberValue, Value, apply
from tilemm.tracing import arranging, functions, indexing, quantized, spellings
from tilemm.tracing.bytecode import name_being_called
from tilemm.tracing.dialect import Library
from tilemm.tracing.either_dtype import dtype_for_this_line
from tilemm.tracing.memory import DETACHED, Memory, Path, Step
from tilemm.tracing.numpy import calls as numpy_calls


class StandIn(Value):
    __array_priority__ = 1000
    scope: Any  # a TracingScope
    claimed_class: type | None = None  # an argument's own, for `isinstance`

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name in OPS and OPS[name].rule is Rule.COMPARE:
            # `np.float32(1) < z` arrives with the scalar as an array of no dimensions.
            first = args[0][()] if type(args[0]) is np.ndarray and not args[0].ndim else args[0]
            args = _as_compared(first, args[1]), _as_compared(args[1], first)
        return numpy_calls.ufunc(self.scope, ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return numpy_calls.function(self.scope, function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return spellings.call("torch", function.__name__, args, kwargs or {}, function)


class _UnlessASize:
    """torch takes an argument with a `__torch_function__` for a whole shape, and would refuse `torch.ones(n, n)`."""

    def __get__(self, number: object, kind: type) -> Any:
        if name_being_called(sys._getframe(1)) in ("empty", "zeros", "ones", "rand", "randn"):
            raise AttributeError("__torch_function__")
        return vars(StandIn)["__torch_function__"].__get__(number, kind)


class NumberStandIn(StandIn, NumberValue):
    __torch_function__ = _UnlessASize()
    real, imag, conjugate = property(functions.real), property(functions.imag), functions.conj

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.claimed_class or next(kind for kind, dtype in NUMBER_TYPES.items() if dtype is self.type_)


class _Size(NumberStandIn):
    """`.size` is a number in NumPy, and a method in torch."""

    of: ArrayStandIn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return spellings.call("", "size", (self.of, *args), kwargs)


def _as_compared(value: Any, other: Any) -> Any:
    """NumPy's own scalars widen an array, where Python's are rounded to its type."""
    is_scalar = isinstance(other, np.floating) and not isinstance(other, ArrayValue)
    widens = is_scalar and isinstance(value, ArrayStandIn) and value.scope.dialect.library is not Library.TORCH
    if widens and value.type_.is_short_float and np.dtype(other.__class__).itemsize > value.type_.size:
        return value.converted(value.type_.compute)
    return value


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: compare(_as_compared(self, other), other)


def _in_place(operate: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: self.updated(operate(self, other))


class ArrayStandIn(StandIn, ArrayValue):
    # `z.max(-1)` is an array in NumPy and a pair in torch. It has the pair's attributes, but what both could mean is
    # refused, unless it is a torch tensor.
    pair: spellings.TorchPair | None = None

    def __init__(self, scope: Any, node: int) -> None:
        Value.__init__(self, scope, node)
        self._tracked = scope.dialect.tracks_gradients()
        self.memory, self._seen = Memory(scope, node, self._tracked), 0
        self.path: Path = ()
        if not self._tracked:
            scope.made_untracked.append(self)

    # ---- Its value

    @property
    def node(self) -> int:
        return self.current_node(self.scope.dialect.tracks_gradients())

    def current_node(self, for_gradients: bool) -> int:
        """After all writes so far. What was made while gradients were off passes none on."""
        scope, memory = self.scope, self.memory
        if not scope.is_open:
            return self._node
        scope.note_read(memory.storage, for_gradients)
        with scope.uncounted():
            if self._seen < len(memory.storage.writes):
                if (changed := memory.read(self.path, self._seen)) is not None:
                    self._node, self._tracked = changed, True
                self._seen = len(memory.storage.writes)
            if for_gradients and not self._tracked and scope.nodes[self._node].dtype.is_inexact:
                node = scope.nodes[self._node]
                scope.pauses_gradients |= scope.made.depends_on_arguments(self._node)
                return int(scope.add(Detach(), (self._node,), node.dtype, node.name))
        return self._node

    def become(self, node: int) -> None:
        """From now on it is this tracked value, with a memory of its own."""
        self._node, self._tracked, self._seen = node, True, 0
        self.memory, self.path = Memory(self.scope, node, True), ()

    def derived(self, op: Primitive, suffix: str = "", more: tuple[int, ...] = ()) -> Any:
        return self._sharing_memory(super().derived(op, suffix, more), op, more)

    def seen_as(self, function: str) -> Any:
        """The view of a complex array that "real", "imag" or "conj" gives. Of any other, its values."""
        if self.type_.kind is not Kind.COMPLEX:
            return self.scope.zeros(self.shape, self.type_) if function == "imag" else self
        return self._sharing_memory(apply(function, self), Pointwise(function), ())

    real = property(lambda self: self.seen_as("real"), lambda self, value: self._assign_part("real", value))
    imag = property(lambda self: self.seen_as("imag"), lambda self, value: self._assign_part("imag", value))

    def _assign_part(self, name: str, value: Any) -> None:
        if name == "imag" and self.type_.kind is not Kind.COMPLEX:
            raise DTypeError(f"{user_place()}: {self.label} is {self.type_}, and has no imaginary part to assign.")
        self.seen_as(name)[...] = value

    def _sharing_memory(self, view: Any, op: Primitive, more: tuple[int, ...]) -> Any:
        if not view.is_scalar:
            view.memory, view._seen = self.memory, self._seen
            view.path = (*self.path, Step(op, more)) if view._tracked else (*self.path, Step(op, more), DETACHED)
            if isinstance(op, Detach):
                view.memory, view.path = self.memory.detached(), tuple(step for step in self.path if step != DETACHED)
        return view

    # ---- In-place operators

    def updated(self, result: ArrayStandIn) -> Any:
        """What `x += y` gives, where `x + y` is the result. It is a new array wherever the library would not write."""
        if not self.scope.dialect.library.writes_in_place or self.is_scalar or not self._can_hold(result):
            return result
        self.scope.write(self, result if result.type_ is self.type_ else self.sibling(Broadcast(), result, self))
        return self

    def _can_hold(self, result: ArrayStandIn) -> bool:
        own, given = self.type_, result.type_
        loses_sign = own.numpy.kind == "u" and given.numpy.kind == "i"
        if loses_sign and self.scope.dialect.library is not Library.TORCH:
            return False
        if given.kind > own.kind or result.ndim != self.ndim:
            return False
        # Where they differ, asking for the traced sizes makes later calls check that they still do.
        return result.sizes == self.sizes or all(a == b for a, b in zip(result.shape, self.shape, strict=True))

    __iadd__, __isub__, __imul__ = _in_place(operator.add), _in_place(operator.sub), _in_place(operator.mul)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __ipow__ = _in_place(operator.mod), _in_place(operator.pow)
    __iand__, __ior__, __ixor__ = _in_place(operator.and_), _in_place(operator.or_), _in_place(operator.xor)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)

    def __imatmul__(self, other: Any) -> Any:
        return self @ other if self.scope.dialect.library is Library.TORCH else self.updated(self @ other)

    def assign(self, value: Any) -> None:
        """`self[...] = value`, for an array or a number."""
        if not self.scope.dialect.library.writes_in_place or self.is_scalar:
            raise TraceError(f"{user_place()}: {self.label} cannot be assigned into in its library. Use tm.where.")
        self.scope.write(self, arranging.fitted(value, self.shape, self.type_, self.scope))

    def __setitem__(self, key: Any, value: Any) -> None:
        if indexing.selects_by_value(key):
            self.assign(indexing.with_items(self, key, value))
            return
        if (view := self[key]).is_scalar:
            view = self[(*key, None) if isinstance(key, tuple) else (key, None)]
        is_there = isinstance(value, ArrayStandIn) and (value.memory, value.path) == (view.memory, view.path)
        if not is_there:  # as it is at the end of `x[i] += y`
            view.assign(value)

    # ---- Operators on which the libraries differ

    __lt__, __le__, __eq__ = _comparison(Value.__lt__), _comparison(Value.__le__), _comparison(Value.__eq__)
    __gt__, __ge__, __ne__ = _comparison(Value.__gt__), _comparison(Value.__ge__), _comparison(Value.__ne__)
    __hash__ = object.__hash__

    def __pos__(self) -> Any:
        return self if self.scope.dialect.library is Library.TORCH else arranging.copied(self)

    def __abs__(self) -> Any:
        if self.scope.dialect.library is Library.JAX and self.type_.kind is Kind.FLOAT:
            return functions.where(self >= 0, self + 0.0, -self)  # JAX's has the slope 1 at 0
        return super().__abs__()

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, ArrayValue) and self.ndim and other.ndim:
            self.scope.refuse_matrices("*", self.node, other.node)
        return super().__mul__(other)

    def __pow__(self, other: Any) -> Any:
        self.scope.refuse_matrices("**", self.node)
        return super().__pow__(other)

    def __getitem__(self, key: Any) -> Any:
        if self.pair and isinstance(key, int):
            return self.pair.as_in_torch()[key]
        return indexing.items(self, key) if indexing.selects_by_value(key) else super().__getitem__(key)

    # ---- What it says that it is

    @property
    def is_scalar(self) -> bool:
        """NumPy gives a number, and no array, for a result with no dimensions."""
        return self.scope.dialect.library is Library.NUMPY and not self.ndim and self.memory.storage.argument is None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.scope.dialect.array_class is object:
            return type(self)
        kind: type = self.type_.numpy.type if self.is_scalar else self.claimed_class or self.scope.dialect.array_class
        return kind

    @property
    def dtype(self) -> Any:
        own = self.scope.dialect.own_dtype(self.type_)
        return self.type_.numpy if own is None else dtype_for_this_line(self.type_.numpy, own)

    @property
    def size(self) -> Any:
        size = _Size(self.scope, math.prod(self.shape, start=self.scope.wrap(self.scope.literal(1))).node)
        size.of = self
        return size

    def astype(self, dtype: object, *, copy: bool = True) -> Any:
        wanted = resolve(dtype, f"{user_place()}: the type")
        return self.converted(wanted) if copy else spellings.call("", "to", (self, wanted), {})

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(f"{user_place()}: {self.label} is a scalar, and has no len().")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if self.pair:
            return iter(self.pair.as_in_torch())
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.type_} array of shape {self.sizes}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __bool__(self, *_: Any, **__: Any) -> Any:
        raise TraceError(
            f"{user_place()}: Python needs the value of {self.label} here, but arrays have no values while a "
            "function is traced. Use tm.where(condition, x, y) in place of `if`, and & or | for `and` or `or`."
        )

    __float__ = __int__ = __complex__ = __array__ = __bool__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self.pair and name in ("values", "indices"):
            return getattr(self.pair, name)
        if name in quantized.ATTRIBUTES and quantized.is_quantized(self):
            return quantized.attribute(self, name)
        if self.scope.dialect.library is not Library.TORCH:
            return numpy_calls.attribute(self, name)
        return spellings.method(self, name, getattr(self.scope.dialect.array_class, name, None))
