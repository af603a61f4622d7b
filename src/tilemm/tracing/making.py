"""Arrays that a function makes for itself. Each is a formula of its elements' positions, and is never stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT64, DType, Kind
from tilemm.ir.values import Scope, Value, as_number
from tilemm.tracing import arranging, functions

MOST_LISTED = 64  # numbers. Each costs every element a comparison.


def full(scope: Scope, sizes: Sequence[Any], value: Any, dtype: DType) -> Any:
    is_zero = not isinstance(value, Value) and repr(as_number(value)) in ("0", "0.0", "False")
    return scope.zeros(sizes, dtype) if is_zero else arranging.fitted(value, sizes, dtype, scope)


def arange(scope: Scope, start: Any, stop: Any, step: Any, dtype: DType) -> Any:
    if step == 0:
        raise ShapeError(f"{user_place()}: arange's step cannot be 0.")
    are_ints = all(isinstance(number, int) for number in (start, stop, step))
    if are_ints and start == 0 and step == 1 and stop >= 0:
        return scope.positions(stop).converted(dtype)
    count = -((start - stop) // step) if are_ints else math.ceil((stop - start) / step)
    positions = scope.positions(count if count > 0 else 0)
    return ((positions if are_ints else positions.converted(FLOAT64)) * step + start).converted(dtype)


def eye(scope: Scope, rows: Any, columns: Any, dtype: DType, diagonal: Any = 0) -> Any:
    return (scope.positions(rows, 0, 2) + diagonal == scope.positions(columns)).converted(dtype)


def triangle(x: Any, diagonal: Any, lower: bool) -> Any:
    """`tril` and `triu`."""
    if x.ndim < 2:
        raise ShapeError(f"{user_place()}: a triangle needs two axes, but {x.label} has {x.ndim}.")
    edge, columns = x.scope.positions(x.shape[-2], 0, 2) + diagonal, x.scope.positions(x.shape[-1])
    return functions.where(columns <= edge if lower else columns >= edge, x, False if x.type_.kind is Kind.BOOL else 0)


def listed(scope: Scope, numbers: Sequence[Any], sizes: Sequence[Any], dtype: DType) -> Any:
    """From its numbers in row-major order."""
    if len(numbers) > MOST_LISTED:
        raise TraceError(
            f"{user_place()}: an array of {len(numbers)} listed numbers is too long to make inside a fused function, "
            f"where the limit is {MOST_LISTED}. Pass it as an argument."
        )
    positions = scope.positions(len(numbers))
    values = full(scope, positions.shape, numbers[0] if numbers else 0, dtype)
    for position, number in enumerate(numbers[1:], start=1):
        values = functions.where(positions == position, full(scope, (), number, dtype), values)
    return values.reshaped(sizes)
