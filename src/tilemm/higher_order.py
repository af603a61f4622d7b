"""Calls of a built-in function whose first argument is a function of the user's, as `mixture`'s expert is."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import MethodType
from typing import Any

from tilemm.api import Variants, under_dynamo
from tilemm.errors import TraceError

Function = Callable[..., Any]


@lru_cache(maxsize=256)
def _fused(traced: Function, function: Function) -> Variants:
    def with_its_function(*args: Any) -> Any:
        return traced(function, *args)

    with_its_function.__name__ = traced.__name__
    return Variants(with_its_function)


def _key_of(traced: Function, function: Function, *owner: Any, **options: Any) -> str:
    bound = MethodType(function, *owner) if owner else function
    return _fused(traced, bound).key(options)


vars(_key_of)["_dynamo_marked_constant"] = True  # Dynamo calls it, and does not read it


def call_around(traced: Function, function: Function, args: tuple[Any, ...], out: Any, options: dict[str, Any]) -> Any:
    """Runs `traced(function, *args)`, fused. Each function object has traces of its own."""
    if not callable(function):
        raise TraceError(f"{traced.__name__} takes a function first, and got {type(function).__name__}.")
    if under_dynamo():
        from tilemm.frameworks.torch import dynamo

        if not dynamo.holds_for_real(function):
            return dynamo.past_the_graph(call_around, traced, function, args, out, options)
        parts = (function.__func__, function.__self__) if isinstance(function, MethodType) else (function,)
        return dynamo.call(_key_of(traced, *parts, **options), [], args, {}, out)
    return _fused(traced, function).call(args, out, options)
