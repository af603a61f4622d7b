"""The table of NumPy's names, and what its entries share. spellings.py has those that torch spells alike.

An entry has NumPy's own parameters, less `out`, which calls.py handles. One that is annotated `Array` or `Arrays` gets
stand-ins in place of numbers and lists, and a first one that is named `scope` gets the trace's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT64, INT64, DType, promote, resolve
from tilemm.ir.subscripts import MAX_AXES
from tilemm.ir.values import ArrayValue, NumberValue, as_number, nodes_of
from tilemm.tracing import arranging, joining, making
from tilemm.tracing.pytree import leaves, substituted

Array = Any
Arrays = Any
Scope = Any  # a TracingScope
_Entry = TypeVar("_Entry", bound=Callable[..., Any])

NAMES: dict[str, Callable[..., Any]] = {}  # as "cov", "linalg.norm", "add.reduce", or ".reshape" for a method


def named(*names: str) -> Callable[[_Entry], _Entry]:
    def enter(entry: _Entry) -> _Entry:
        NAMES.update(dict.fromkeys(names, entry))
        return entry

    return enter


def is_number(value: object) -> bool:
    return isinstance(value, NumberValue) or as_number(value) is not None


def like_number(value: Any) -> Any:
    """A plain number in place of a traced one, of the class that it stands for."""
    kind: Any = value.__class__
    return kind(0) if isinstance(value, NumberValue) else value


def has_axes(value: object) -> bool:
    return is_listed(value) or bool(getattr(value, "shape", ()))


def is_listed(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def as_array(scope: Scope, value: Any, dtype: DType | None = None) -> Any:
    """As `numpy.asarray`. `dtype` is for numbers, and an array keeps its own."""
    if isinstance(value, ArrayValue):
        return value
    if isinstance(value, range):
        return scope.made.marked(making.arange(scope, value.start, value.stop, value.step, dtype or INT64))
    numbers = leaves(value)
    if not isinstance(value, dict) and all(map(is_number, numbers)):
        # NumPy decides the type and the shape, from numbers of the same classes.
        sample = np.array(substituted(value, like_number))
        return scope.made.marked(making.listed(scope, numbers, sample.shape, dtype or type_of(sample.dtype)))
    if not is_listed(value):
        nodes_of("NumPy", scope.zeros((), INT64), value)  # raises, with what the value is
    return joining.stack([as_array(scope, item, dtype) for item in value])


def type_of(dtype: Any, default: DType = FLOAT64) -> DType:
    return default if dtype is None else resolve(dtype, f"{user_place()}: the type")


def in_type(x: Any, dtype: Any) -> Any:
    return x if dtype is None else x.converted(type_of(dtype))


def as_inexact(x: Any) -> Any:
    """For the functions that NumPy computes in float64 on integers."""
    return x if x.type_.is_inexact else x.converted(FLOAT64)


def in_double_precision(x: Any) -> Any:
    return x.converted(promote([(x.type_, 1), (FLOAT64, 1)]))


def as_tuple(sizes: Any) -> tuple[Any, ...]:
    """Of a shape or some axes, which NumPy also takes as one int."""
    return tuple(sizes) if has_axes(sizes) else (sizes,)


def flattened(x: Any) -> Any:
    return x if x.ndim == 1 else x.reshaped((-1,))


def with_axis(x: Any, axis: Any) -> tuple[Any, int]:
    """With no axis, many functions work on the flattened array."""
    return (flattened(x), 0) if axis is None else (x, arranging.axis_of(x, axis))


def check_choice(what: str, given: Any, supported: Sequence[Any]) -> None:
    if given not in supported:
        listed = ", ".join(map(repr, supported))
        raise TraceError(f"{user_place()}: {what} is {given!r}. A fused function supports {listed}.")


def check_axes(what: str, x: Any, fewest: int, most: int = MAX_AXES) -> None:
    if not fewest <= x.ndim <= most:
        wanted = f"at least {fewest}" if x.ndim < fewest else f"at most {most}"
        raise ShapeError(f"{user_place()}: np.{what} needs {wanted} axes, and {x.label} is {x.sizes}.")
