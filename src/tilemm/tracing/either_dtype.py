"""A stand-in's `.dtype` where the library's types are not NumPy's. It must equal both that library's and tilemm's."""

from __future__ import annotations

import sys
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from tilemm.ir.builder import user_frame
from tilemm.tracing.bytecode import current_line
from tilemm.tracing.pytree import leaves, substituted


class EitherDType:
    def __init__(self, numpy: np.dtype[Any], own: Any) -> None:
        self.dtype, self.own = numpy, own  # NumPy takes any object with `dtype` for one

    def __eq__(self, other: object) -> bool:
        if isinstance(other, EitherDType | type(self.own)):
            return bool(self.own == getattr(other, "own", other))
        return bool(self.dtype == other)

    def __hash__(self) -> int:
        return hash(self.own)

    def __repr__(self) -> str:
        return repr(self.own)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Without this, torch would refuse it as an argument."""
        args, kwargs = substituted((args, kwargs or {}), lambda one: one.own if isinstance(one, cls) else one)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own if hasattr(self.own, name) else self.dtype, name)


_either = cache(EitherDType)


def dtype_for_this_line(numpy: np.dtype[Any], own: Any) -> Any:
    """`is`, a set and torch.finfo ask no object for its opinion. A line with one gets the real type that it means."""
    frame = user_frame()
    line = current_line(frame)
    ops, names = {i.opname for i in line}, {i.argval for i in line if isinstance(i.argval, str)}
    needs_a_real_one = "IS_OP" in ops or not names.isdisjoint(("finfo", "iinfo"))
    if needs_a_real_one or "CONTAINS_OP" in ops:
        named = [found for name in names for found in _values_of(name, frame)]
        library = sys.modules[type(own).__module__.partition(".")[0]]
        means_own = any(value is library or isinstance(value, type(own)) for value in named)
        means_numpy = any(map(_is_numpy_like, named))
        if means_numpy and not means_own:
            return numpy
        if needs_a_real_one and (means_own or not means_numpy):
            return own
    return _either(numpy, own)


def _values_of(name: str, frame: FrameType) -> list[Any]:
    value = frame.f_locals.get(name, frame.f_globals.get(name))
    return list(value) if isinstance(value, set | frozenset | dict) else leaves(value)


def _is_numpy_like(value: Any) -> bool:
    return (
        value.__name__ in ("tilemm", "numpy", "ml_dtypes") if type(value) is ModuleType else isinstance(value, np.dtype)
    )
