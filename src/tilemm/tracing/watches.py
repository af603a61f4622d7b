"""All else that a function can reach from outside: through its helpers, decorators, objects and containers.

These values cannot be swapped for stand-ins. So each call checks them, and one that has changed means a new trace.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilemm.ir.values import Value, as_number
from tilemm.tracing.bytecode import all_instructions
from tilemm.tracing.outside import Variable, names_in

FUSED_ATTRIBUTE = "_tilemm_key"  # a fused function watches its own values when it is called
_LIBRARIES = {*sys.stdlib_module_names, "tilemm", "numpy", "ml_dtypes", "torch", "jax", "cupy", "tensorflow", "keras"}
_MAX_ITEMS = 256  # of a container or an array that is looked into. A larger one is data, and not a setting.
_MAX_WATCHES = 4096
_MISSING = object()


class Reading(Enum):
    VARIABLE = auto()
    ATTRIBUTE = auto()
    ITEM = auto()
    LENGTH = auto()
    CONTENTS = auto()


class Watch(NamedTuple):
    reading: Reading
    holder: Any
    key: Any = None
    value: Any = None
    by_value: bool = False  # otherwise it must stay the same object

    def read(self) -> Any:
        reading, holder, key = self.reading, self.holder, self.key
        if reading is Reading.VARIABLE:
            return holder.read()
        if reading is Reading.ATTRIBUTE:
            return getattr(holder, key, _MISSING)
        if reading is Reading.ITEM:
            present = key < len(holder) if isinstance(holder, list) else key in holder
            return holder[key] if present else _MISSING
        return len(holder) if reading is Reading.LENGTH else _contents(holder)

    @property
    def is_numeric(self) -> bool:
        is_number = as_number(self.value) is not None and not isinstance(self.value, bool)
        return self.reading is Reading.CONTENTS or (is_number and self.reading is not Reading.LENGTH)

    def holds(self) -> bool:
        now, value = self.read(), self.value
        return now is value or (
            self.by_value and type(now) is type(value) and now == value and repr(now) == repr(value)
        )


def _contents(array: Any) -> Any:
    """torch counts a tensor's writes, which spares reading a GPU's memory."""
    if isinstance(array, np.ndarray):
        return array.shape, array.tobytes() if array.size <= _MAX_ITEMS else b""
    return array.shape, array._version if array.numel() <= _MAX_ITEMS and not array.is_inference() else 0


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class Reach:
    """Follows every name in the user's code, so it finds more than a call reads. That can only cost a trace."""

    def __init__(self, function: Callable[..., Any], supplied: Collection[Variable]) -> None:
        """`supplied` are the variables for which the function itself, though no helper of it, gets stand-ins."""
        self.names = {"__call__", "forward"}  # of variables and attributes
        self.objects: dict[int, Any] = {}
        self._watches: dict[tuple[Any, ...], Watch] = {}
        self._function = function.__func__ if isinstance(function, MethodType) else function
        self._supplied = {variable.identity for variable in supplied}
        self._waiting: list[Any] = [function]
        known = 0
        while self._waiting or known < len(self.names):  # a new name can lead further into an old object
            if not self._waiting:
                known, self._waiting = len(self.names), list(self.objects.values())
                self.objects.clear()
            if id(value := self._waiting.pop()) not in self.objects and len(self._watches) < _MAX_WATCHES:
                self.objects[id(value)] = value
                self._look_into(value)

    @property
    def watches(self) -> list[Watch]:
        return list(self._watches.values())

    def _watch(self, reading: Reading, holder: Any, key: Any = None) -> None:
        value = Watch(reading, holder, key).read()
        by_value = reading in (Reading.LENGTH, Reading.CONTENTS) or isinstance(value, str | MethodType)
        by_value = by_value or as_number(value) is not None
        if not isinstance(value, ModuleType):
            place = holder.identity if reading is Reading.VARIABLE else (id(holder), key)
            self._watches.setdefault((reading, *place), Watch(reading, holder, key, value, by_value))
        if reading not in (Reading.LENGTH, Reading.CONTENTS):
            self._waiting.append(value)

    def _look_into(self, value: Any) -> None:
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        if value is None or isinstance(value, str | Value) or as_number(value) is not None:
            return
        if isinstance(value, (np.ndarray, tensor)):
            self._watch(Reading.CONTENTS, value)
        elif FUSED_ATTRIBUTE in getattr(value, "__dict__", ()):
            return
        elif isinstance(value, FunctionType):
            self._look_into_function(value)
        elif isinstance(value, MethodType):
            self._waiting += [value.__func__, value.__self__]
        elif isinstance(value, partial):
            self._waiting += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, tuple):
            self._waiting += value[:_MAX_ITEMS]
        elif isinstance(value, list | dict):
            self._look_into_container(value)
        elif not (isinstance(value, ModuleType) and is_library(value.__name__)):
            self._look_into_object(value)

    def _look_into_function(self, function: FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")):  # perhaps a decorator around one of the user's
            self._waiting += [found for variable in names_in(function) if _wraps(variable, found := variable.read())]
            return
        self.names.update(i.argval for i in all_instructions(function.__code__) if isinstance(i.argval, str))
        self._waiting += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for variable in names_in(function):
            if function is not self._function or variable.identity not in self._supplied:
                self._watch(Reading.VARIABLE, variable)

    def _look_into_container(self, container: list[Any] | dict[Any, Any]) -> None:
        keys = range(len(container)) if isinstance(container, list) else list(container)
        self._watch(Reading.LENGTH, container)
        for key in keys if len(keys) <= _MAX_ITEMS else [key for key in keys if key in self.names]:
            self._watch(Reading.ITEM, container, key)

    def _look_into_object(self, holder: Any) -> None:
        if isinstance(holder, type) and is_library(holder.__module__):
            return
        layers = getattr(holder, "__dict__", {}).get("_modules")  # torch keeps a module's layers there
        if isinstance(layers, Mapping):
            self._waiting.append(layers)
        if wrapped := inspect.getattr_static(holder, "__wrapped__", None):
            self._waiting.append(wrapped)
        for name in sorted(self.names):
            found = inspect.getattr_static(holder, name, _MISSING)
            if isinstance(found, property | staticmethod | classmethod):
                self._waiting.append(found.fget if isinstance(found, property) else found.__func__)
            elif isinstance(found, FunctionType) and name not in getattr(holder, "__dict__", ()):
                self._waiting.append(found)
            elif found is not _MISSING and _is_stored(found):
                self._watch(Reading.ATTRIBUTE, holder, name)


def _is_stored(attribute: object) -> bool:
    """Reading it runs no code, and gives the same object each time."""
    is_computed = hasattr(attribute, "__set__") and not inspect.ismemberdescriptor(attribute)
    return not (is_computed or inspect.ismethoddescriptor(attribute) or inspect.isbuiltin(attribute))


def _wraps(variable: Variable, value: object) -> bool:
    return not isinstance(variable.home, dict) and callable(value)
