"""The `np` that a function sees while it is traced, in which `np.eye` and its kin give formulas.

They have no array argument through which NumPy would call a stand-in. So a function that names one runs as a copy
with other globals, as do the helpers that lead to one. NumPy itself, and other threads, are left as they are.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tilemm.ir.values import ArrayValue
from tilemm.tracing import outside
from tilemm.tracing.bytecode import all_instructions
from tilemm.tracing.numpy import calls, makers
from tilemm.tracing.numpy.table import as_array, is_listed
from tilemm.tracing.outside import Variable
from tilemm.tracing.pytree import leaves
from tilemm.tracing.watches import FUSED_ATTRIBUTE, is_library

# NumPy does not look for stand-ins inside the list of `np.sum([a, b], axis=0)`.
_OF_LISTS = (
    "sum",
    "mean",
    "max",
    "min",
    "amax",
    "amin",
    "prod",
    "std",
    "var",
    "average",
    "cov",
    "corrcoef",
    "transpose",
)
_IN_FFT = "fftfreq", "rfftfreq"


class Namespace:
    def __init__(self, scope: Any) -> None:
        self._scope = scope
        self.was_used = False

    def substitutes(self, function: Callable[..., Any]) -> list[tuple[Variable, Any]]:
        """What the function should see in place of some of its globals and closure."""
        found: list[tuple[Variable, Any]] = []
        if not _leads_to_a_maker(function, set()):
            return found
        self.was_used = True
        for variable in outside.names_in(function, assigned_too=False):
            if (value := variable.read()) is np:
                found.append((variable, self._module))
            elif _is_maker(value):
                found.append((variable, getattr(self._module, value.__name__)))
            elif type(value) is FunctionType and _leads_to_a_maker(value, set()):
                found.append((variable, _Substitute(value, self._call_helper)))
        return found

    @functools.cached_property
    def _module(self) -> ModuleType:
        module = ModuleType(np.__name__)
        vars(module).update({name: _Substitute(getattr(np, name), self._make) for name in makers.MAKERS})
        vars(module).update({name: _Substitute(getattr(np, name), self._call_on_a_list) for name in _OF_LISTS})
        vars(module).update({name: _Subscripted(self._scope, name) for name in makers.SUBSCRIPTED})
        vars(module)["__getattr__"] = functools.partial(getattr, np)
        vars(module)["fft"] = fft = ModuleType(np.fft.__name__)
        vars(fft).update(vars(np.fft), **{name: _Substitute(getattr(np.fft, name), self._make) for name in _IN_FFT})
        return module

    def _make(self, real: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A closure can outlive the trace."""
        return calls.function(self._scope, real, args, kwargs) if self._scope.is_open else real(*args, **kwargs)

    def _call_on_a_list(self, real: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args and is_listed(args[0]) and any(isinstance(item, ArrayValue) for item in leaves(args[0])):
            args = as_array(self._scope, args[0]), *args[1:]
        return real(*args, **kwargs)

    def _call_helper(self, helper: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return outside.call_with(helper, self.substitutes(helper), args, kwargs)


class _Substitute:
    """Passes for the real function in all but `is`."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        vars(self).update(__wrapped__=real, _call=call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class _Subscripted:
    """`np.r_`, `np.mgrid` and their kin."""

    def __init__(self, scope: Any, name: str) -> None:
        self._scope, self._name = scope, name

    def __getitem__(self, key: Any) -> Any:
        if self._scope.is_open:
            return makers.SUBSCRIPTED[self._name](self._scope, key)
        return getattr(np, self._name)[key]


def _is_maker(value: Any) -> bool:
    return any(value is getattr(np, name) for name in makers.MAKERS)


def _leads_to_a_maker(function: Any, seen: set[int]) -> bool:
    plain = getattr(function, "__func__", function)
    if id(plain) in seen or type(plain) is not FunctionType or FUSED_ATTRIBUTE in vars(plain):
        return False
    seen.add(id(plain))
    if is_library(plain.__globals__.get("__name__")):
        return False
    instructions = all_instructions(plain.__code__)
    if any(test.opname == "IS_OP" and last.opname != "LOAD_CONST" for last, test in itertools.pairwise(instructions)):
        return False  # it could tell a substitute from the real thing, and take another branch
    values = [variable.read() for variable in outside.names_in(plain, assigned_too=False)]
    names = {i.argval for i in instructions if i.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    has_lists = any(i.opname == "BUILD_LIST" for i in instructions)
    wanted = (*makers.MAKERS, *makers.SUBSCRIPTED, *_IN_FFT, *(_OF_LISTS if has_lists else ()))
    if any(value is np for value in values) and not names.isdisjoint(wanted):
        return True
    return any(_is_maker(value) or (type(value) is FunctionType and _leads_to_a_maker(value, seen)) for value in values)
