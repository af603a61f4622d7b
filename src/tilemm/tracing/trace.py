"""Runs a function once on stand-ins, to get its Program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilemm.errors import DTypeError, OptionError, TraceError, counted
from tilemm.ir.dtypes import DType, Kind, ResultTypes
from tilemm.ir.graph import MAX_ARRAYS, Program
from tilemm.ir.shapes import Shape
from tilemm.ir.values import ArrayValue, NumberValue, as_number, nodes_of
from tilemm.tracing import outside, quantized
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.nondeterminism import Nondeterminism, refusal
from tilemm.tracing.numpy.namespace import Namespace
from tilemm.tracing.pytree import filled, leaves, named_leaves
from tilemm.tracing.scope import TracingScope
from tilemm.tracing.stand_ins import ArrayStandIn
from tilemm.tracing.watches import Reach, Watch


@dataclass(frozen=True)
class ArraySpec:
    """Takes an array's place among the arguments given to `trace`."""

    dtype: DType
    shape: Shape
    kind: type | None = None  # its class, where `isinstance` could tell it from a computed array


class Write(NamedTuple):
    """An in-place operator changed an argument. Its new values are one of the program's results."""

    array: int
    result: int
    tracked: bool  # by the library's autograd
    read_later: frozenset[int]  # arguments that must not share its memory, since they would not see the change


@dataclass(frozen=True)
class Trace:
    program: Program
    form: Any  # what the function returned, with the number of a result in place of each array. It can be None.
    # The program's numbers are the call's, in order, and then these variables, which had these types.
    variables: tuple[tuple[outside.Variable, type], ...] = ()
    watches: tuple[Watch, ...] = ()
    own_types: tuple[DType, ...] = ()  # of what it returned, before any `out` or `out_dtype`
    writes: tuple[Write, ...] = ()
    enables_gradients: bool = False
    takes_seed: bool = False  # as one more array, after the call's: an int64 with no dimensions
    pauses_gradients: bool = False

    def outside_numbers(self) -> list[Any] | None:
        """The variables' current numbers, or None if the trace no longer holds."""
        for watch in self.watches:
            if not watch.holds():
                return None
        numbers = []
        for variable, kind in self.variables:
            number = variable.read()
            if type(number) is not kind:
                return None
            numbers.append(number if kind is float or kind is int else as_number(number))
        return numbers

    def returned(self, results: Sequence[Any]) -> Any:
        return None if self.form is None else filled(self.form, iter(results))


class _Tracing:
    def __init__(self, dialect: Dialect, replaces_numpy: bool) -> None:
        self.scope = TracingScope(dialect)
        self.numpy = Namespace(self.scope) if replaces_numpy else None
        self.variables: list[tuple[outside.Variable, type]] = []
        self.arguments: list[ArrayStandIn] = []
        self.result_type: DType | None = None
        self.watches: list[Watch] = []
        self.nondeterminism: list[Nondeterminism] = []  # one for each function
        self._functions: list[Callable[..., Any]] = []

    def stand_ins(self, name: str, nest: Any) -> Any:
        return filled(nest, (self._stand_in(*leaf) for leaf in named_leaves(name, nest)))

    def _stand_in(self, name: str, value: Any) -> Any:
        if isinstance(value, ArraySpec):
            if len(self.arguments) == MAX_ARRAYS:
                raise TraceError(f"A fused function can take {MAX_ARRAYS} arrays. Split it into several.")
            self.arguments.append(self.scope.argument(name, value.dtype, value.shape, value.kind))
            return self.arguments[-1]
        if outside.selects_trace(value) or (number := as_number(value)) is None:
            return value
        stand_in = self.scope.wrap(self.scope.number(name, number))
        stand_in.claimed_class = type(value)
        return stand_in

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], dtype: ResultTypes) -> Any:
        variables = outside.named_variables(function)
        self.variables += [(variable, type(variable.read())) for variable in variables]
        stand_ins = [(variable, self._stand_in(variable.name, variable.read())) for variable in variables]
        stand_ins += self.numpy.substitutes(function) if self.numpy else []
        if not any(function is known for known in self._functions):
            self._functions.append(function)
            reach = Reach(function, variables)
            self.watches += reach.watches
            self.nondeterminism.append(Nondeterminism(reach))
            self.scope.numbers_can_change |= any(watch.is_numeric for watch in reach.watches)
        joined = quantized.joined((args, kwargs))
        enclosing, self.result_type = self.result_type, dtype if isinstance(dtype, DType) else None
        try:
            return outside.call_with(function, stand_ins, *joined)
        except Exception as error:
            return self.scope.dialect.trace_again(self.scope, error, function, args, kwargs)
        finally:
            self.result_type = enclosing

    def finish(self, function: Callable[..., Any], result: Any, dtype: ResultTypes) -> Trace:
        result = quantized.taken_apart(result, dtype)
        scope, returns_nothing = self.scope, result is None and dtype is None and self.scope.written
        returned = [] if returns_nothing else _typed_results(function, result, dtype)
        for_gradients = scope.dialect.tracks_gradients() or scope.enables_gradients
        results, writes = [value.current_node(for_gradients) for value in returned], []
        for array, read_later in scope.written.items():
            argument = self.arguments[array]
            number = next((i for i, value in enumerate(returned) if value is argument), len(results))
            results[number : number + 1] = [argument.memory.node]  # replaces it, or adds one
            others = frozenset(read_later | scope.written.keys()) - {array}
            writes.append(Write(array, number, argument.memory.has_tracked_write, others))
        return Trace(
            program=scope.finish(results),
            form=None if returns_nothing else filled(result, iter(range(len(returned)))),
            variables=tuple(self.variables),
            # Those that no longer hold are the function's own state.
            watches=tuple(watch for watch in (*self.watches, *scope.watches) if watch.holds()),
            own_types=() if returns_nothing else tuple(value.type_ for value in leaves(result)),
            writes=tuple(writes),
            enables_gradients=scope.enables_gradients,
            takes_seed=scope.seed is not None,
            pauses_gradients=scope.pauses_gradients or scope.untracked_writes > 0,
        )

    @property
    def may_differ_next_time(self) -> bool:
        counters = [watch for watch in self.watches if watch.is_numeric and not watch.holds()]
        counts = [count for watch in counters for count in (watch.value, watch.read()) if as_number(count) is not None]
        uses_a_count = any(count in self.scope.worked_out for count in counts)
        return uses_a_count or any(source.suspected for source in self.nondeterminism)


_current: ContextVar[_Tracing | None] = ContextVar("tracing", default=None)


def trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dtype: ResultTypes, dialect: Dialect
) -> Trace:
    """Traces a call whose arrays are given as ArraySpecs. `dtype` overrides the results' types."""

    def once(replaces_makers: bool = True) -> tuple[Trace, _Tracing]:
        tracing = _Tracing(dialect, replaces_makers and dialect.library is Library.NUMPY)
        token = _current.set(tracing)
        try:
            names = argument_names(function, len(args))
            stand_ins = [tracing.stand_ins(name, value) for name, value in zip(names, args, strict=True)]
            keywords = {name: tracing.stand_ins(name, value) for name, value in kwargs.items()}
            with dialect.making_arrays(tracing.scope) if replaces_makers else nullcontext():
                return tracing.finish(function, tracing.call(function, stand_ins, keywords, dtype), dtype), tracing
        except Exception:
            if replaces_makers and (tracing.scope.replaced_a_maker or (tracing.numpy and tracing.numpy.was_used)):
                with suppress(Exception):  # it may need real arrays, from which it takes only numbers
                    return once(replaces_makers=False)
            raise
        finally:
            tracing.scope.is_open = False
            _current.reset(token)

    found, tracing = once()
    if tracing.may_differ_next_time:
        states = [source.states() for source in tracing.nondeterminism]
        if once()[0].program != found.program or states != [source.states() for source in tracing.nondeterminism]:
            raise refusal(function)
    return found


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


def call_own(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For one of tilemm's functions, while a library's own tracer runs a fused function. Otherwise NotImplemented."""
    tracing = _current.get()
    return tracing.scope.dialect.call_own(function, args, kwargs) if tracing else NotImplemented


def exported(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of stand-ins as the package exports it: it takes that tracer's values too."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = call_own(function, args, kwargs)
        return function(*args, **kwargs) if result is NotImplemented else result

    call.__module__ = "tilemm"  # where pickle finds it
    return call


def result_type() -> DType | None:
    """The type that was asked of the innermost fused function being traced."""
    tracing = _current.get()
    return tracing.result_type if tracing else None


def _typed_results(function: Callable[..., Any], result: Any, dtype: ResultTypes) -> list[Any]:
    name, results = getattr(function, "__name__", "the function"), leaves(result)
    for value in results or [result]:
        if not isinstance(value, ArrayValue):
            found = "a number" if isinstance(value, NumberValue) else type(value).__name__
            raise TraceError(f"{name} returns {found}. Return arrays that are computed from its arguments.")
    if len(results) > MAX_ARRAYS:
        raise TraceError(f"{name} returns {len(results)} arrays, and the limit is {MAX_ARRAYS}. Split it into several.")
    if dtype is None:
        return [_typed(value, None) for value in results]
    types = dtype if isinstance(dtype, tuple) else (dtype,)
    if len(types) != len(results):
        raise OptionError(
            f"{name} returns {counted(len(results), 'array')}, but out or out_dtype has {len(types)}. "
            "Give a tuple with an entry for each."
        )
    return [_typed(value, wanted) for value, wanted in zip(results, types, strict=True)]


def _typed(result: ArrayValue, dtype: DType | None) -> Any:
    scope, (position,) = nodes_of("return", result)
    if dtype is None:
        return result
    node = scope.nodes[position]
    if node.dtype.kind is Kind.COMPLEX and dtype.kind is not Kind.COMPLEX:
        raise DTypeError(
            f"A result is {node.dtype}, and an out or out_dtype of {dtype} would lose its imaginary part. "
            "If that is meant, return its .real."
        )
    if node.dtype.kind is Kind.INTEGER and (factors := getattr(scope, "operands_of", {}).get(position)):
        position = scope.matmul(factors[0], factors[1], dtype)  # a function that is just `a @ b` means tm.matmul
    return scope.wrap(scope.convert(position, dtype))


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{position}]" for position in range(count)])[:count]
