"""Names each fused function by a string, which is all that a framework's graph can hold of it."""

from __future__ import annotations

import itertools
from types import FunctionType
from weakref import WeakValueDictionary

from tilemm.runtime.dispatch import Dispatcher
from tilemm.tracing.watches import FUSED_ATTRIBUTE

DISPATCHERS: WeakValueDictionary[str, Dispatcher] = WeakValueDictionary()
_numbers = itertools.count()


def register(dispatcher: Dispatcher) -> str:
    key = f"fused {next(_numbers)}"
    DISPATCHERS[key] = dispatcher
    return key


def dispatcher_of(value: object) -> Dispatcher | None:
    """None unless it is a fused function."""
    return DISPATCHERS.get(vars(value).get(FUSED_ATTRIBUTE, "")) if isinstance(value, FunctionType) else None
