"""Makes torch.compile check a trace's watches before it reuses a graph.

Dynamo guards the comparisons that it sees, and only it knows of a change that the compiled code itself has made. But it
cannot compare every value, and takes two closures of one code for the same. So Python checks those watches too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from tilemm.tracing.outside import Variable, changed_while_traced
from tilemm.tracing.watches import Reading, Watch

_REBUILT = (frozenset, range, slice, partial, np.dtype)  # Dynamo makes its own of each, for which `is` is false


class Readable(NamedTuple):
    """A Variable, as Dynamo can read it."""

    identity: tuple[int, str]
    read: Callable[[], Any]


def readable(variable: Variable) -> Readable:
    """Dynamo cannot ask a cell that it holds for its contents, but follows a function that closes over it."""
    if isinstance(variable.home, dict):
        return Readable(variable.identity, variable.read)

    def contents() -> Any:
        return variable

    return Readable(variable.identity, FunctionType(contents.__code__, globals(), closure=(variable.home,)))


class Guards:
    def __init__(self, watches: Sequence[Watch]) -> None:
        # A tensor that a function only reaches may be a parameter, and each step of training would compile again.
        watches = [watch for watch in watches if not any(map(torch.is_tensor, (watch.holder, watch.value)))]
        self._seen = [_for_dynamo(watch) for watch in watches if _dynamo_compares(watch)]
        unseen = [watch for watch in watches if not (_dynamo_compares(watch) and _is_plain(watch.value))]
        self._in_python = _InPython(unseen) if unseen else None

    def check(self) -> None:
        """Dynamo reads this. All of them hold, unless the compiled code has changed a value before the call."""
        if self._in_python is not None and not self._in_python.holds:
            raise changed_while_traced()
        for watch in self._seen:
            if not _is_same(watch.read(), watch.value):
                raise changed_while_traced()


class _InPython(ModuleType):
    """Dynamo does not look into a module's attribute. Its guard asks for the attribute before each call."""

    def __init__(self, watches: Sequence[Watch]) -> None:
        super().__init__("watches")
        self._watches = watches

    @property
    def holds(self) -> bool:
        return all(map(Watch.holds, self._watches))


def _for_dynamo(watch: Watch) -> Watch:
    return watch._replace(holder=readable(watch.holder)) if watch.reading is Reading.VARIABLE else watch


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or (type(value) in (bool, int, float, str) and value == value)


def _dynamo_compares(watch: Watch) -> bool:
    """It would put an array into its graph, and cannot compare classes that have a metaclass."""

    def by_identity(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(_is_plain(item) or by_identity(item) for item in value)
        return not (hasattr(value, "shape") or isinstance(value, (type, float, complex, *_REBUILT)))

    if watch.reading is Reading.CONTENTS or isinstance(watch.holder, _REBUILT):
        return False
    return _is_plain(watch.value) or (not watch.by_value and by_identity(watch.value))


def _is_same(now: Any, then: Any) -> bool:
    if isinstance(then, tuple):
        return isinstance(now, tuple) and len(now) == len(then) and all(map(_is_same, now, then))
    return bool(now == then) if isinstance(then, (int, float, str)) else now is then
