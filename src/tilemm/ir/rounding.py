"""Conversions between types on the host. kernels/common/numbers.cuh follows the same rules."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.errors import DTypeError
from tilemm.ir.dtypes import E4M3, E5M2, DType, Kind

_LARGEST_FLOAT8 = {E4M3: 448, E5M2: 57344}
_FITS_FLOAT32 = 1e38


def convert(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """`values` in `dtype`, rounded once. Floats saturate on their way to float8 and to integers."""
    if values.dtype == dtype.numpy:
        return values
    if values.dtype.kind == "c" and dtype.kind in (Kind.INTEGER, Kind.FLOAT):
        return convert(values.real, dtype)
    with np.errstate(all="ignore"):
        if dtype.is_short_float:
            values = _to_float32_odd(values)
            if dtype.size == 1:
                largest = np.float32(_LARGEST_FLOAT8[dtype])
                values = np.clip(values, -largest, largest)
        elif dtype.kind is Kind.INTEGER and values.dtype.kind not in "biu":
            return _truncate(values.astype(np.float64), dtype)
        return values.astype(dtype.numpy)


def convert_number(value: float, dtype: DType) -> Any:
    """A Python number as the NumPy scalar that an operation in `dtype` sees."""
    try:
        if abs(value) < _FITS_FLOAT32:  # the usual case, without the cost of errstate
            return dtype.numpy.type(value)
        with np.errstate(over="ignore"):
            return dtype.numpy.type(value)
    except OverflowError:
        raise DTypeError(
            f"The number {value} does not fit {dtype}, the type of the array that it meets. "
            "Widen that array with .astype(), or pass a float."
        ) from None


def round_to_tf32(values: NDArray[Any]) -> NDArray[Any]:
    """float32 with 10 bits of its mantissa, to nearest even."""
    bits = values.view(np.uint32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000
    return np.where(np.isnan(values), values, rounded.view(np.float32))


def _to_float32_odd(values: NDArray[Any]) -> NDArray[Any]:
    """Rounds to odd, after which rounding to a shorter float is as good as rounding once."""
    if values.dtype.itemsize < 4 or values.dtype == np.float32:
        return values.astype(np.float32, copy=False)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        # Low bits that float64 cannot hold become one sticky bit that it can.
        sticky = np.where(values & 0xFFF, (values >> 12 << 12) | 0x800, values)
        values = np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, sticky)
    exact = values.astype(np.float64)
    nearest = np.asarray(exact.astype(np.float32))
    inexact = (nearest != exact) & ~np.isnan(exact)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
    return np.asarray(toward_zero | inexact).view(np.float32)


def _truncate(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    limits = np.iinfo(dtype.numpy)
    too_large = values >= float(limits.max)
    safe = np.where(too_large | np.isnan(values), 0, np.maximum(values, limits.min))
    return np.where(too_large, dtype.numpy.type(limits.max), safe.astype(dtype.numpy))
