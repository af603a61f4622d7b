"""Discrete Fourier transforms, as products with matrices of roots of unity.

A long axis is factored as Cooley and Tukey do, so the work for each element is the sum of the factors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT64, DType
from tilemm.ir.values import apply, multiply_matrices
from tilemm.tracing import arranging, functions, joining

_LARGEST_FACTOR = 128  # where a length has a choice. One tile of a product is as wide.
_LARGEST_PRIME = 2**12  # its matrix is stored


def transform(x: Any, axes: Sequence[Any], inverse: bool = False) -> Any:
    """Along each of these axes, and not scaled."""
    x = x.converted(x.type_.complex)
    for axis in axes:
        x = arranging.move_axis(_along_rows(arranging.move_axis(x, axis, -1), 1 if inverse else -1), -1, axis)
    return arranging.copied(x)


def of_reals(x: Any, axes: Sequence[Any]) -> Any:
    """Without the half of the last of these axes that mirrors the other."""
    last = axes[-1]
    return transform(resized(transform(x, [last]), last, x.shape[last] // 2 + 1), axes[:-1])


def to_reals(x: Any, axes: Sequence[Any], length: Any) -> Any:
    """The inverse of that, not scaled. The last of these axes gets this length."""
    last = arranging.axis_of(x, axes[-1])
    half = resized(transform(x, axes[:-1], inverse=True), last, length // 2 + 1)
    places = x.scope.positions(half.shape[last], last, x.ndim)
    with_mirrors = functions.where((places == 0) | (2 * places == length), half, half * 2)
    return functions.real(transform(resized(with_mirrors, last, length), [last], inverse=True))


def resized(x: Any, axis: Any, length: Any) -> Any:
    """Cut short along this axis, or filled up with zeros."""
    axis = arranging.axis_of(x, axis)
    return joining.pad(x, [(0, 0)] * axis + [(0, operator.index(length - x.shape[axis]))])


def frequencies(scope: Any, length: Any, spacing: Any, one_sided: bool) -> Any:
    """Of a transform's elements, in float64."""
    places = scope.positions(length // 2 + 1 if one_sided else length)
    turns = places if one_sided else functions.where(2 * places < length, places, places - length)
    return turns.converted(FLOAT64) * (1.0 / (length * spacing))


def _along_rows(x: Any, sign: int) -> Any:
    scope, length = x.scope, operator.index(x.shape[-1])
    if not length:
        raise ShapeError(f"{user_place()}: a Fourier transform needs at least one element, and {x.label} is {x.sizes}.")
    if (factor := _factor(length)) == length:
        return multiply_matrices(x, _roots(scope, length, length, length, sign, x.type_))
    rest = length // factor
    columns = multiply_matrices(
        _roots(scope, factor, factor, factor, sign, x.type_), arranging.unflatten(x, -1, (factor, rest))
    )
    return _along_rows(columns * _roots(scope, factor, rest, length, sign, x.type_), sign).mT.reshaped(x.shape)


def _factor(length: int) -> int:
    divisors = [number for number in range(2, math.isqrt(length) + 1) if length % number == 0]
    if length <= _LARGEST_FACTOR:
        return length
    factor = max((d for d in divisors if d <= _LARGEST_FACTOR), default=min(divisors, default=length))
    if factor > _LARGEST_PRIME:
        raise TraceError(
            f"{user_place()}: the length of a Fourier transform has the prime factor {factor}, and in a fused function "
            f"the limit is {_LARGEST_PRIME}. Pad it to another length, or transform before or after the call."
        )
    return factor


def _roots(scope: Any, rows: int, columns: int, length: int, sign: int, dtype: DType) -> Any:
    """exp(sign 2 pi i row column / length), exact at each quarter turn."""
    turns = scope.positions(rows, 0, 2) * scope.positions(columns) % length
    angles, is_real = turns.converted(FLOAT64) * (sign * 2 * math.pi / length), 2 * turns % length == 0
    real = functions.where((4 * turns % length == 0) & ~is_real, 0, functions.cos(angles))
    return apply("complex", real, functions.where(is_real, 0, functions.sin(angles))).converted(dtype)
