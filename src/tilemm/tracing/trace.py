"""Runs a function once on stand-ins, to get its Program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilemm.errors import OptionError, TraceError, counted
from tilemm.ir.dtypes import INT32, DType, ResultTypes
from tilemm.ir.graph import MAX_ARRAYS, Program
from tilemm.ir.primitives import Matmul
from tilemm.ir.shapes import Shape
from tilemm.ir.values import ArrayValue, NumberValue, as_number, nodes_of
from tilemm.tracing import outside
from tilemm.tracing.pytree import filled, leaves, named_leaves
from tilemm.tracing.scope import TracingScope


@dataclass(frozen=True)
class ArraySpec:
    """Takes an array's place among the arguments given to `trace`."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Trace:
    program: Program
    form: Any  # what the function returned, with the number of a result in place of each array
    # The program's numbers are the call's, in order, and then these variables, which had these types.
    variables: tuple[tuple[outside.Variable, type], ...]
    selectors: tuple[tuple[outside.Variable, object], ...]  # variables that must keep these values

    def outside_numbers(self) -> list[Any] | None:
        """The variables' current numbers, or None if the trace no longer holds."""
        for variable, value in self.selectors:
            if not outside.selects_trace(now := variable.read()) or now != value:
                return None
        numbers = []
        for variable, kind in self.variables:
            number = variable.read()
            if type(number) is not kind and type(number := as_number(number)) is not kind:
                return None
            numbers.append(number)
        return numbers


class _Tracing:
    def __init__(self, autocast: DType | None) -> None:
        self.scope = TracingScope(autocast)
        self.variables: list[tuple[outside.Variable, type]] = []
        self.selectors: list[tuple[outside.Variable, object]] = []
        self.arrays = 0
        self.result_type: DType | None = None

    def stand_ins(self, name: str, nest: Any) -> Any:
        return filled(nest, (self.stand_in(*leaf) for leaf in named_leaves(name, nest)))

    def stand_in(self, name: str, value: Any) -> Any:
        if isinstance(value, ArraySpec):
            self.arrays += 1
            if self.arrays > MAX_ARRAYS:
                raise TraceError(f"A fused function can take {MAX_ARRAYS} arrays. Split it into several.")
            return self.scope.wrap(self.scope.array(name, value.dtype, value.shape))
        if outside.selects_trace(value) or (number := as_number(value)) is None:
            return value
        return self.scope.wrap(self.scope.number(name, number))

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], dtype: ResultTypes) -> Any:
        stand_ins = []
        for variable in outside.named_variables(function):
            value = variable.read()
            if outside.selects_trace(value):
                self.selectors.append((variable, value))
            else:
                self.variables.append((variable, type(as_number(value))))
                stand_ins.append((variable, self.stand_in(variable.name, value)))
        enclosing, self.result_type = self.result_type, dtype if isinstance(dtype, DType) else None
        result = outside.call_with(function, stand_ins, args, kwargs)
        self.result_type = enclosing
        return result


_current: ContextVar[_Tracing | None] = ContextVar("tracing", default=None)


def trace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dtype: ResultTypes,
    autocast: DType | None = None,
) -> Trace:
    """Traces a call whose arrays are given as ArraySpecs. `dtype` overrides the results' types."""
    tracing = _Tracing(autocast)
    token = _current.set(tracing)
    try:
        names = argument_names(function, len(args))
        stand_ins = [tracing.stand_ins(name, value) for name, value in zip(names, args, strict=True)]
        result = tracing.call(function, stand_ins, {k: tracing.stand_ins(k, v) for k, v in kwargs.items()}, dtype)
        results = _typed_results(function, result, dtype)
        program = tracing.scope.finish([value.node for value in results])
    finally:
        tracing.scope.is_open = False
        _current.reset(token)
    return Trace(program, filled(result, iter(range(len(results)))), tuple(tracing.variables), tuple(tracing.selectors))


def inline(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], dtype: ResultTypes, precision: str | None
) -> Any:
    """Calls one fused function inside the trace of another. With no precision of its own, it has the other's."""
    if tracing := _current.get():
        enclosing = tracing.scope.precision
        tracing.scope.precision = precision or enclosing
        try:
            result = tracing.call(function, args, kwargs, dtype)
        finally:
            tracing.scope.precision = enclosing
    else:
        result = function(*args, **kwargs)
    return result if dtype is None else filled(result, iter(_typed_results(function, result, dtype)))


def result_type() -> DType | None:
    """The type that was asked of the innermost fused function being traced."""
    tracing = _current.get()
    return tracing.result_type if tracing else None


def _typed_results(function: Callable[..., Any], result: Any, dtype: ResultTypes) -> list[ArrayValue]:
    name, results = getattr(function, "__name__", "the function"), leaves(result)
    for value in results or [result]:
        if not isinstance(value, ArrayValue):
            found = "a number" if isinstance(value, NumberValue) else type(value).__name__
            raise TraceError(f"{name} returns {found}. Return arrays that are computed from its arguments.")
    if len(results) > MAX_ARRAYS:
        raise TraceError(f"{name} returns {len(results)} arrays, and the limit is {MAX_ARRAYS}. Split it into several.")
    types: Sequence[DType | None] = dtype if isinstance(dtype, tuple) else [dtype] * (1 if dtype else len(results))
    if len(types) != len(results):
        raise OptionError(
            f"{name} returns {counted(len(results), 'array')}, but out or out_dtype has {len(types)}. "
            "Give a tuple with an entry for each."
        )
    return [_typed(value, wanted) for value, wanted in zip(results, types, strict=True)]


def _typed(result: ArrayValue, dtype: DType | None) -> ArrayValue:
    scope, (position,) = nodes_of("return", result)
    if dtype is None:
        return result
    node = scope.nodes[position]
    if isinstance(node.op, Matmul) and node.dtype is INT32:
        a, b = node.args
        position = scope.matmul(a, b, dtype)  # a function that is just `a @ b` means the same as tm.matmul
    return scope.wrap(scope.convert(position, dtype))  # type: ignore[no-any-return]


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{position}]" for position in range(count)])[:count]
