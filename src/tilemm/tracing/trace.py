"""Runs a function once on stand-ins, to get its Program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilemm.errors import OptionError, TraceError
from tilemm.ir.builder import Builder
from tilemm.ir.dtypes import INT32, DType
from tilemm.ir.graph import MAX_ARRAYS, Program
from tilemm.ir.shapes import Shape
from tilemm.ir.values import Traced, TracedNumber, as_number, nodes_of
from tilemm.tracing import outside

ResultTypes = DType | tuple[DType | None, ...] | None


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
        self.builder = Builder(autocast)
        self.variables: list[tuple[outside.Variable, type]] = []
        self.selectors: list[tuple[outside.Variable, object]] = []
        self.arrays = 0
        self.result_type: DType | None = None

    def stand_in(self, name: str, value: Any) -> Any:
        if isinstance(value, ArraySpec):
            self.arrays += 1
            if self.arrays > MAX_ARRAYS:
                raise TraceError(f"A fused function can take {MAX_ARRAYS} arrays. Split it into several.")
            return Traced(self.builder, self.builder.array(name, value.dtype, value.shape))
        if isinstance(value, tuple | list | dict):
            return map_items(value, lambda key, item: self.stand_in(f"{name}[{key!r}]", item))
        if outside.selects_trace(value) or (number := as_number(value)) is None:
            return value
        return TracedNumber(self.builder, self.builder.number(name, number))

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
        stand_ins = [tracing.stand_in(name, value) for name, value in zip(names, args, strict=True)]
        result = tracing.call(function, stand_ins, {k: tracing.stand_in(k, v) for k, v in kwargs.items()}, dtype)
        results = _typed_results(function, result, dtype)
        program = tracing.builder.finish([value.node for value in results])
    finally:
        tracing.builder.open = False
        _current.reset(token)
    return Trace(program, filled(result, iter(range(len(results)))), tuple(tracing.variables), tuple(tracing.selectors))


def inline(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], dtype: ResultTypes, precision: str | None
) -> Any:
    """Calls one fused function inside the trace of another. With no precision of its own, it has the other's."""
    if tracing := _current.get():
        enclosing = tracing.builder.precision
        tracing.builder.precision = precision or enclosing
        try:
            result = tracing.call(function, args, kwargs, dtype)
        finally:
            tracing.builder.precision = enclosing
    else:
        result = function(*args, **kwargs)
    return result if dtype is None else filled(result, iter(_typed_results(function, result, dtype)))


def result_type() -> DType | None:
    """The type that was asked of the innermost fused function being traced."""
    tracing = _current.get()
    return tracing.result_type if tracing else None


def leaves(value: Any) -> list[Any]:
    """What nested tuples, lists and dicts hold, in order."""
    if not isinstance(value, tuple | list | dict):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]


def substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest, with each leaf changed, in the order of `leaves`."""
    if isinstance(value, tuple | list | dict):
        return map_items(value, lambda _, item: substituted(item, change))
    return change(value)


def filled(form: Any, values: Iterator[Any]) -> Any:
    """The same nest, with the next value in place of each leaf."""
    return substituted(form, lambda _: next(values))


def _typed_results(function: Callable[..., Any], result: Any, dtype: ResultTypes) -> list[Traced]:
    name, results = getattr(function, "__name__", "the function"), leaves(result)
    for value in results or [result]:
        if not isinstance(value, Traced):
            found = "a number" if isinstance(value, TracedNumber) else type(value).__name__
            raise TraceError(f"{name} returns {found}. Return arrays that are computed from its arguments.")
    if len(results) > MAX_ARRAYS:
        raise TraceError(f"{name} returns {len(results)} arrays, and the limit is {MAX_ARRAYS}. Split it into several.")
    types: Sequence[DType | None] = dtype if isinstance(dtype, tuple) else [dtype] * (1 if dtype else len(results))
    if len(types) != len(results):
        raise OptionError(
            f"{name} returns {len(results)} array{'s' * (len(results) > 1)}, but out or out_dtype has {len(types)}. "
            "Give a tuple with an entry for each."
        )
    return [_typed(value, wanted) for value, wanted in zip(results, types, strict=True)]


def _typed(result: Traced, dtype: DType | None) -> Traced:
    builder, (node,) = nodes_of("return", result)
    if dtype is None:
        return result
    if (builder.nodes[node].op, builder.nodes[node].dtype) == ("matmul", INT32):
        a, b = builder.nodes[node].args
        node = builder.matmul(a, b, dtype)  # a function that is just `a @ b` means the same as tm.matmul
    return Traced(builder, builder.astype(node, dtype))


def map_items(container: Any, function: Callable[[Any, Any], Any]) -> Any:
    """A container of the same kind, with `function(key, item)` for each item."""
    if isinstance(container, dict):
        return {key: function(key, item) for key, item in container.items()}
    items = [function(position, item) for position, item in enumerate(container)]
    if hasattr(container, "_make"):
        return container._make(items)
    return items if isinstance(container, list) else tuple(items)


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{position}]" for position in range(count)])[:count]
