"""Tensors that are made from numbers, and numbers that are read from those."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import TABLE, Unsupported, entry, type_of
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, DType
from tilemm.ir.values import ArrayValue, Value, as_number
from tilemm.tracing import functions, joining, making
from tilemm.tracing.pytree import leaves
from tilemm.tracing.watches import Reading, Watch


class _Defaults:
    @property
    def dtype(self) -> Any:
        return torch.get_default_dtype()


_DEFAULTS = _Defaults()


def default_float(scope: Any) -> DType:
    """The trace then holds only while that stays torch's default."""
    if (watch := Watch(Reading.ATTRIBUTE, _DEFAULTS, "dtype", _DEFAULTS.dtype)) not in scope.watches:
        scope.watches.append(watch)
    return type_of(watch.value)


def _inferred(scope: Any, *numbers: Any) -> DType:
    if not numbers:
        return default_float(scope)
    if all(isinstance(number, bool) for number in numbers):
        return BOOL
    if any(isinstance(number, complex) for number in numbers):
        return default_float(scope).complex
    return INT64 if all(isinstance(number, int) for number in numbers) else default_float(scope)


@entry("full", needs_scope=True)
def full(scope: Any, sizes: Sequence[Any], value: Any, *, dtype: DType | None) -> Any:
    return making.full(scope, sizes, value, dtype or _inferred(scope, value))


@entry("zeros", "empty", "empty_strided", "empty_permuted", "prims::empty_strided", needs_scope=True)
def zeros(scope: Any, sizes: Sequence[Any], *_: Any, dtype: DType | None) -> Any:
    return scope.zeros(sizes, dtype or default_float(scope))


@entry("ones", needs_scope=True)
def ones(scope: Any, sizes: Sequence[Any], *, dtype: DType | None) -> Any:
    return making.full(scope, sizes, 1, dtype or default_float(scope))


@entry("scalar_tensor", needs_scope=True)
def scalar(scope: Any, value: Any, *, dtype: DType | None) -> Any:
    return making.full(scope, (), value, dtype or default_float(scope))


@entry("new_full")
def new_full(x: Any, sizes: Sequence[Any], value: Any, *, dtype: DType | None) -> Any:
    return making.full(x.scope, sizes, value, dtype or x.type_)


@entry("full_like")
def full_like(x: Any, value: Any, *, dtype: DType | None) -> Any:
    return making.full(x.scope, x.shape, value, dtype or x.type_)


for _name, _value in {"empty": 0, "zeros": 0, "ones": 1}.items():
    TABLE[f"new_{_name}"], TABLE[f"{_name}_like"] = partial(new_full, value=_value), partial(full_like, value=_value)
TABLE["new_empty_strided"] = lambda x, sizes, strides, dtype: new_full(x, sizes, 0, dtype=dtype)


@entry("arange", needs_scope=True)
def arange(scope: Any, *bounds: Any, dtype: DType | None) -> Any:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = dtype or _inferred(scope, start, stop, step)
    if dtype is INT64:
        start, stop, step = (bound if isinstance(bound, int) else int(bound) for bound in (start, stop, step))
    return making.arange(scope, start, stop, step, dtype)


@entry("eye", needs_scope=True)
def eye(scope: Any, *sizes: Any, dtype: DType | None) -> Any:
    return making.eye(scope, sizes[0], sizes[-1], dtype or default_float(scope))


def _types_between(scope: Any, start: Any, end: Any, dtype: DType | None) -> tuple[DType, DType]:
    """That in which the points are worked out, and the result's."""
    if any(map(functions.is_complex, (start, end))):
        return COMPLEX128, dtype or default_float(scope).complex
    return FLOAT64, dtype or default_float(scope)


@entry("linspace", needs_scope=True)
def linspace(scope: Any, start: Any, end: Any, count: Any, *, dtype: DType | None) -> Any:
    """Each from the nearer end, so that both are exact."""
    wide, dtype = _types_between(scope, start, end, dtype)
    start, end = (functions.detach(x).converted(wide) if isinstance(x, ArrayValue) else x for x in (start, end))
    if not dtype.is_inexact:
        return NotImplemented
    positions, step = scope.positions(count).converted(FLOAT64), (end - start) / (count - 1 if count > 1 else 1)
    from_end = end - step * (count - 1 - positions) if count > 1 else start
    return functions.where(positions < count // 2, start + step * positions, from_end).converted(dtype)


@entry("logspace", needs_scope=True)
def logspace(scope: Any, start: Any, end: Any, count: Any, base: Any, *, dtype: DType | None) -> Any:
    wide, dtype = _types_between(scope, start, end, dtype)
    return (base ** linspace(scope, start, end, count, dtype=wide)).converted(dtype)


def from_data(scope: Any, name: str, /, *args: Any, dtype: Any = None, copy: Any = None, **kwargs: Any) -> Any:
    """`torch.tensor` and its kin, which read their data before any op is dispatched."""
    owner, args = (args[0], args[1:]) if name == "new_tensor" else (None, args)
    data = args[0] if args else kwargs["obj" if name == "asarray" else "data"]
    dtype = args[1] if len(args) > 1 else dtype
    inherited = None if owner is None else owner.type_
    wanted = inherited if dtype is None else type_of(dtype)
    if isinstance(data, ArrayValue):
        if name in ("tensor", "new_tensor"):
            return functions.detach(data).converted(wanted or data.type_)
        return data.converted(wanted or data.type_) if copy or wanted not in (None, data.type_) else data
    data, sizes = _nested(data)
    numbers, arrays = leaves(data), [x for x in leaves(data) if isinstance(x, ArrayValue)]
    if not all(isinstance(number, Value) or as_number(number) is not None for number in numbers):
        raise Unsupported("its data are not numbers")
    if not arrays:
        return making.listed(scope, numbers, sizes, wanted or _inferred(scope, *numbers))
    parts = [
        functions.detach(x).reshaped(()) if isinstance(x, ArrayValue) else full(scope, (), x, dtype=wanted)
        for x in numbers
    ]
    joined = joining.stack(parts)
    return joined.reshaped(sizes).converted(wanted or joined.type_)


def _nested(data: Any) -> tuple[Any, tuple[int, ...]]:
    """As lists, with their shape."""
    if not isinstance(data, list | tuple | range):
        return data, ()
    items = [_nested(item) for item in data]
    if len(shapes := {shape for _, shape in items}) > 1:
        raise ShapeError(f"{user_place()}: the rows of a tensor's data differ in length. Give them all the same.")
    return [item for item, _ in items], (len(items), *(shapes.pop() if shapes else ()))


def known_values(x: Any) -> Any:
    """As a NumPy array. The program is specialised to the sizes and numbers that they follow from."""
    if x.scope.made.depends_on_arguments(x.node):
        raise Unsupported(
            f"Python would need the values of {x.label}, and arguments have none while a function is traced",
            "Keep it as a tensor, and use torch.where in place of `if`.",
        )
    return x.scope.made.value(x.node)


@entry("_is_all_true")
def passes_check(x: Any) -> Any:
    if x.scope.made.depends_on_arguments(x.node):
        raise Unsupported("torch would check values that a trace lacks", "Give a distribution validate_args=False.")
    return full(x.scope, (), bool(known_values(x).all()), dtype=BOOL)


@entry("equal")
def are_equal(x: Any, other: Any) -> bool:
    return bool(x.shape == other.shape and known_values(x == other).all())


@entry("item", "_local_scalar_dense")
def item(x: Any) -> Any:
    values = known_values(x)
    if math.prod(x.shape) != 1:
        raise ShapeError(f"{user_place()}: {x.label} is {x.sizes}, and so is not one number. Select one first.")
    return as_number(values.reshape(())[()])
