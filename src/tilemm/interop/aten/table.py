"""The table itself, and what its entries share.

An entry gets an op's arguments in the order of its schema, with the defaults filled in and those after the `*` by
name. Arrays and numbers are traced values or plain numbers, and types are tilemm's. It gives the op's results in
torch's types, or NotImplemented to have the op decomposed. One entry serves all overloads that have none of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tilemm.errors import COMPILE_BACKEND, OptionError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import DType, Kind, resolve
from tilemm.ir.primitives import CustomGradient, Detach, Upstream
from tilemm.ir.values import ArrayValue, Value
from tilemm.tracing import reducing

Entry = Callable[..., Any]
_Defined = TypeVar("_Defined", bound=Entry)

TABLE: dict[str, Entry] = {}  # by names such as "add", "max.dim" and "prims::div"
NEEDS_SCOPE: set[Entry] = set()  # as a first argument, since they get no array


def entry(*names: str, needs_scope: bool = False) -> Callable[[_Defined], _Defined]:
    def enter(function: _Defined) -> _Defined:
        TABLE.update(dict.fromkeys(names, function))
        if needs_scope:
            NEEDS_SCOPE.add(function)
        return function

    return enter


class Unsupported(TraceError):
    """Says what cannot be lowered, and what to do instead."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        self.cause, self.remedy = cause, remedy or f"Do it before or after the call, or use {COMPILE_BACKEND}."
        super().__init__(f"{user_place()}: {cause}. {self.remedy}")


def type_of(dtype: Any) -> DType:
    return resolve(dtype, f"{user_place()}: the type")


def is_plainly(value: Any, number: float) -> bool:
    """A run-time number is not asked, which would cost a guard."""
    return not isinstance(value, Value) and value == number


def check_not_negative(what: str, value: Any, allows_zero: bool = True) -> None:
    """As in `is_plainly`, a run-time number is not asked."""
    if not isinstance(value, Value) and not (value >= 0 if allows_zero else value > 0):
        wanted = "of at least 0" if allows_zero else "above 0"
        raise OptionError(f"{user_place()}: {what} is {value}. Give a number {wanted}.")


def scaled(x: Any, factor: Any) -> Any:
    return x if is_plainly(factor, 1) else x * factor


def in_type(x: Any, dtype: DType | None) -> Any:
    """From one float type to another it is not rounded, as no value is between the operations that a user writes."""
    if dtype is None or x.type_ is dtype:
        return x
    is_exact = x.type_.kind is dtype.kind is Kind.FLOAT and dtype.size > 1 and x.type_.compute is dtype.compute
    return x.retyped(dtype) if is_exact else x.converted(dtype)


def axes_of(x: ArrayValue, dim: Any) -> tuple[int, ...]:
    """None and an empty list are all of them. To torch, a tensor with no dimensions has an axis 0."""
    given = dim if isinstance(dim, tuple | list) or dim is None else [dim]
    return reducing.reduced_axes(x, given or None)


def with_gradients(value: Any, *rules: tuple[Any, Callable[[Any], Any]]) -> Any:
    """`value`, with a derivative of its own. Each rule is an argument, and a function that gives its gradient."""
    with value.scope.uncounted():
        result = value.sibling(Detach(), value, name=value.label)
        upstream = result.sibling(Upstream(), result)
        for x, rule in rules:
            if isinstance(x, ArrayValue) and x.type_.is_inexact:
                result = result.sibling(CustomGradient(), result, x, upstream, rule(upstream), name=value.label)
    return result
