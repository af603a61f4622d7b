"""The table from JAX's primitives to traced values, and the walk over a jaxpr.

An entry gets the Equation, its operands, and by name those of its parameters that the entry declares. It gives the
result or a list of them, which are then brought to the types that JAX says they have.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from tilemm.errors import TraceError
from tilemm.ir.dtypes import ARRAY_TYPES, DType, Kind, resolve
from tilemm.ir.primitives import Broadcast
from tilemm.ir.values import as_number
from tilemm.tracing import making

Entry = Callable[..., Any]
_Defined = TypeVar("_Defined", bound=Entry)

TABLE: dict[str, Entry] = {}
TAKE_CONSTANTS: set[Entry] = set()  # as NumPy arrays. The others get only traced ones.
_OUTSIDE_THE_CALL = "Do it before or after the call."
_REMEDIES = {
    "random": "Use tm.dropout(z, p, key), or draw before the call and pass the array.",
    "while": "Give the loop a fixed length, or put the fused function inside it.",
}


def entry(*names: str, takes_constants: bool = False) -> Callable[[_Defined], _Defined]:
    def enter(function: _Defined) -> _Defined:
        TABLE.update(dict.fromkeys(names, function))
        if takes_constants:
            TAKE_CONSTANTS.add(function)
        return function

    return enter


@dataclass(frozen=True)
class Lowering:
    scope: Any  # a TracingScope
    floats_can_change: bool  # from one trace to the next, so they are not compiled into kernels
    needs_gradients: bool = True
    place: str = "The function"  # of the enclosing equation. Those inside JAX's own functions have none.

    def run(self, closed: Any, operands: Sequence[Any]) -> list[Any]:
        """Of a jaxpr with its constants. Each value is a traced array, or a NumPy array if it is known."""
        jaxpr, constants = (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, ())
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(_constant, constants), *operands), strict=True))

        def read(atom: Any) -> Any:
            return _constant(atom.val).astype(atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

        for own in jaxpr.eqns:
            values.update(zip(own.outvars, Equation(self, own, jaxpr).lowered([*map(read, own.invars)]), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def number(self, value: np.generic) -> Any:
        number = as_number(value)
        can_change = self.floats_can_change and isinstance(number, float | complex)
        return self.scope.wrap(self.scope.constant(number) if can_change else self.scope.literal(number))

    def array(self, value: Any) -> Any:
        if not is_constant(value):
            return value
        scope, dtype = self.scope, resolve(value.dtype, "A constant")
        if not value.size:
            return scope.zeros(value.shape, dtype)
        if is_uniform(value):
            number, zeros = self.number(value.flat[0]), scope.zeros(value.shape, dtype)
            return zeros.sibling(Broadcast(), number, zeros)
        return making.listed(scope, [*map(self.number, value.flat)], value.shape, dtype)

    def known(self, value: Any) -> Any:
        """As a NumPy array, or None if an argument has a part in it."""
        if is_constant(value):
            return value
        made = self.scope.made
        return None if made.depends_on_arguments(value.node) else np.asarray(made.value(value.node))


@dataclass(frozen=True)
class Equation:
    lowering: Lowering
    own: Any  # JAX's
    jaxpr: Any  # that it is in

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its first result, as `dtype` is."""
        return tuple(self.own.outvars[0].aval.shape)

    @property
    def dtype(self) -> DType:
        return ARRAY_TYPES[self.own.outvars[0].aval.dtype.name]

    @property
    def place(self) -> str:
        return str(source_info_util.summarize(self.own.source_info)).rpartition("/")[2] or self.lowering.place

    @property
    def inner(self) -> Lowering:
        """For a jaxpr among its parameters."""
        return replace(self.lowering, place=self.place)

    def refusal(self, what: str, remedy: str = _OUTSIDE_THE_CALL) -> TraceError:
        return TraceError(f"{self.place}: {what} is not supported in a fused function. {remedy}")

    def lowered(self, operands: list[Any]) -> list[Any]:
        name, avals = self.own.primitive.name, [var.aval for var in self.own.outvars]
        if (function := TABLE.get(name)) is None:
            raise self.refusal(f"JAX's primitive `{name}`", _REMEDIES.get(name.partition("_")[0], _OUTSIDE_THE_CALL))
        types = [
            ARRAY_TYPES.get(a.dtype.name) or resolve(a.dtype, f"{self.place}: a result of `{name}`") for a in avals
        ]
        if function not in TAKE_CONSTANTS:
            operands = [*map(self.lowering.array, operands)]
        declared = inspect.signature(function).parameters
        results = function(self, *operands, **{key: value for key, value in self.own.params.items() if key in declared})
        results = results if self.own.primitive.multiple_results else [results]
        for result, aval in zip(results, avals, strict=True):
            assert (result.shape if is_constant(result) else result.sizes) == aval.shape, name
        return [x if is_constant(x) else in_type(x, dtype) for x, dtype in zip(results, types, strict=True)]


def in_type(x: Any, dtype: DType) -> Any:
    """A float is not rounded, as no value is between the operations that a user writes."""
    if x.type_ is dtype:
        return x
    is_exact = x.type_.kind is dtype.kind is Kind.FLOAT and x.type_.compute is dtype.compute
    return x.retyped(dtype) if is_exact else x.converted(dtype)


def is_constant(value: Any) -> bool:
    return type(value) is np.ndarray  # a stand-in can pass for an instance


def is_uniform(constant: np.ndarray) -> bool:
    """Whether all its elements have the same bits, and there are some."""
    distinct = constant[tuple(slice(None if stride else 1) for stride in constant.strides)]
    return bool(distinct.size) and distinct.tobytes() == distinct.flat[0].tobytes() * distinct.size


def _constant(value: Any) -> np.ndarray:
    try:
        constant = np.asarray(value)
    except TypeError:  # a tracer of an enclosing transformation, or a random key
        raise _captured(value) from None
    if constant.size > making.MOST_LISTED and not is_uniform(constant):
        raise _captured(value)
    return constant


def _captured(array: Any) -> TraceError:
    return TraceError(
        f"The function uses an array of shape {tuple(array.shape)} that it captured from outside, or made without "
        "jax.numpy. Pass it as an argument."
    )
