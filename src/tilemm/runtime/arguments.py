"""Takes a call's arguments apart into arrays, numbers, and a key for the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilemm.errors import COMPILE_BACKEND, TraceError
from tilemm.interop.base import Adapter
from tilemm.interop.registry import ADAPTERS, SUPPORTED, find_adapter
from tilemm.ir.values import Value, as_number
from tilemm.tracing import pytree
from tilemm.tracing.outside import selects_trace


class InsideTrace(Exception):
    """The arguments are another fused function's stand-ins."""


class Flattened:
    """`key` holds all that a plan depends on, and none of the addresses or numbers."""

    __slots__ = ("adapter", "addresses", "arrays", "key", "numbers")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.numbers: list[Any] = []
        self.adapter: Adapter | None = None
        self.add(args)
        if kwargs:
            self.key.append(("keywords", *kwargs))
            self.add(kwargs.values())

    def add(self, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if adapter := ADAPTERS.get(kind):
                array, address, key = adapter.read(value)
                self.arrays.append(array)
                self.addresses.append(address)
                self.key.append(key)
                self.adapter = adapter
            elif kind is float or kind is int:
                self.numbers.append(value)
                self.key.append(kind)
            else:
                self._add_other(value)

    def _add_other(self, value: Any) -> None:
        if isinstance(value, Value):
            raise InsideTrace
        if selects_trace(value):
            self.key.append(value)
        elif isinstance(value, pytree.NESTS):
            self.key.append(pytree.outline(value))
            self.add([item for _, item in pytree.items(value)])
        elif (number := as_number(value)) is not None:
            self.key.append(type(value))
            self.numbers.append(number)
        elif find_adapter(type(value)):
            self.add([value])
        else:
            remedy = f" For a module, use {COMPILE_BACKEND}." if hasattr(value, "named_parameters") else ""
            raise TraceError(
                f"An argument is a {type(value).__module__}.{type(value).__qualname__}. Arguments can be {SUPPORTED} "
                f"arrays, quantised ones, numbers, bools, strings, None, and tuples, lists or dicts of those.{remedy}"
            )


def adapter_of(array: Any) -> Adapter:
    return ADAPTERS.get(type(array)) or find_adapter(type(array))  # type: ignore[return-value]
