"""Takes a call of a NumPy function, ufunc or method to its entry in the table, or else to spellings.py."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import Kind
from tilemm.ir.values import ArrayValue, Value
from tilemm.tracing import arranging, functions, making, spellings
from tilemm.tracing.dialect import Library
from tilemm.tracing.numpy import (
    differences,
    elementwise,
    joins,
    makers,
    norms,
    products,
    reductions,
    selecting,
    shapes,
    sorting,
    spectra,
    statistics,
)
from tilemm.tracing.numpy.table import NAMES, as_array, in_type, is_listed, is_number, type_of
from tilemm.tracing.pytree import leaves, substituted

# Importing these fills the table.
__all__ = [
    "differences",
    "elementwise",
    "joins",
    "makers",
    "norms",
    "products",
    "reductions",
    "selecting",
    "shapes",
    "sorting",
    "spectra",
    "statistics",
]

_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "flat": shapes.Flat,
    "itemsize": lambda x: x.type_.size,
    "nbytes": lambda x: math.prod(x.shape) * x.type_.size,
}


def function(scope: Any, real: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    module = (getattr(real, "__module__", None) or "").partition(".")[2]
    name = f"{module}.{real.__name__}" if module in ("linalg", "fft") else real.__name__
    return _or_on_host(scope, real, partial(_with_out, scope, name), args, kwargs)


def ufunc(scope: Any, real: np.ufunc, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if method == "outer":
        first, second = (as_array(scope, arg) for arg in args)
        method, args = "__call__", (first[(...,) + (None,) * second.ndim], second)
    if method == "__call__":
        return _or_on_host(scope, real, partial(_ufunc, scope, real.__name__), args, kwargs)
    traced = partial(_with_out, scope, f"{real.__name__}.{method}")
    return _or_on_host(scope, getattr(real, method), traced, args, kwargs)


def attribute(x: Any, name: str) -> Any:
    """Of an array of any library but torch."""
    scope = x.scope
    if name in _PROPERTIES:
        return _PROPERTIES[name](x)
    if name == "at" and scope.dialect.library is Library.JAX:
        return selecting.At(x)
    if name == "device" and scope.dialect.library is Library.NUMPY:
        return "cpu"
    if f".{name}" not in NAMES:
        spellings.method(x, name, getattr(scope.dialect.array_class, name, None))  # raises if there is no such method
    real, traced = getattr(np.ndarray, name, None), partial(_with_out, scope, f".{name}")
    return lambda *args, **kwargs: _or_on_host(scope, real, traced, (x, *args), kwargs)


def _or_on_host(scope: Any, real: Any, traced: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """What cannot be traced is left to NumPy, if no argument of the fused function has a part in it."""
    try:
        return traced(args, dict(kwargs))
    except TraceError:
        given = leaves((args, kwargs))
        arrays = [value for value in given if isinstance(value, ArrayValue)]
        if real is None or not all(x.node in scope.made for x in arrays):
            raise
    on_host = substituted((args, kwargs), lambda one: scope.made.value(one.node) if isinstance(one, Value) else one)
    result = real(*on_host[0], **on_host[1])
    # Anything else may hold values from outside, which could change.
    is_own = all(is_number(one) or isinstance(one, Value | str | type | np.dtype | range | None) for one in given)
    return substituted(result, partial(_adopted, scope)) if is_own else result


def _adopted(scope: Any, value: Any) -> Any:
    is_small = type(value) is np.ndarray and value.size <= making.MOST_LISTED and value.dtype.kind in "biufc"
    if not (is_small and value.flags.writeable and scope.dialect.library is Library.NUMPY):
        return value
    return scope.made.marked(making.listed(scope, value.ravel().tolist(), value.shape, type_of(value.dtype)))


def _traced(scope: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    bare = name.removeprefix(".")
    if bare in reductions.MASKED and not kwargs.keys().isdisjoint(("where", "initial")):
        entry: Any = reductions.MASKED[bare]
    elif (entry := NAMES.get(name)) is None:
        return spellings.call("np" if name == bare else "", bare, args, kwargs)
    parameters = inspect.signature(entry).parameters
    leading = [scope] if "scope" in parameters else []
    try:
        bound = inspect.signature(entry).bind(*leading, *args, **kwargs)
    except TypeError as error:
        raise TraceError(
            f"{user_place()}: {'np.' if name == bare else ''}{name} is not supported with these arguments in a fused "
            f"function ({error}). It takes ({', '.join(list(parameters)[len(leading) :])})."
        ) from None
    for key, value in bound.arguments.items():
        if parameters[key].annotation == "Array" and value is not None:
            bound.arguments[key] = as_array(scope, value)
        elif parameters[key].annotation == "Arrays":
            bound.arguments[key] = tuple(as_array(scope, item) for item in value)
    return entry(*bound.args, **bound.kwargs)


def _with_out(scope: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out", None)
    result = _traced(scope, name, args, kwargs)
    return result if out is None else _stored(result, out[0] if isinstance(out, tuple) else out)


def _ufunc(scope: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    outs, mask, dtype = kwargs.pop("out", None), kwargs.pop("where", True), kwargs.pop("dtype", None)
    casting = kwargs.pop("casting", "same_kind")
    if dtype is not None and type_of(dtype).kind is not Kind.BOOL:  # which a comparison gives, but does not take
        args = [in_type(as_array(scope, arg), dtype) for arg in args]
    args = [as_array(scope, arg) if is_listed(arg) else arg for arg in args]
    result = _traced(scope, name, args, kwargs)
    if dtype is not None:
        result = substituted(result, lambda one: in_type(one, dtype))
    if outs is None:  # NumPy leaves it open what lies outside a mask
        return result
    pairs = zip(leaves(result), outs, strict=True)
    stored = tuple(value if out is None else _stored(value, out, mask, casting) for value, out in pairs)
    return stored if len(stored) > 1 else stored[0]


def _stored(value: Any, out: Any, mask: Any = True, casting: str = "same_kind") -> Any:
    if not isinstance(out, ArrayValue):
        raise TraceError(
            f"{user_place()}: this writes into an array that the function captured from outside, or made where a "
            "trace cannot follow. Pass it as an argument, or make it with np.zeros_like."
        )
    if value.type_.kind > out.type_.kind and casting != "unsafe":
        kind = {Kind.COMPLEX: "complex values", Kind.FLOAT: "floats"}.get(value.type_.kind, "integers")
        raise DTypeError(f"{user_place()}: the result has {kind}, and out is {out.type_}. Use .astype() first.")
    if getattr(value, "ndim", 0) > out.ndim:
        raise ShapeError(f"{user_place()}: the result is {value.sizes}, and out is {out.sizes}. Give it that shape.")
    fitted = arranging.fitted(value, out.shape, out.type_, out.scope)
    out.assign(fitted if mask is True else functions.where(mask, fitted, out))  # type: ignore[attr-defined]
    return out
