"""The ops from which quantisers are built."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemm.ir.dtypes import E4M3
from tilemm.ir.ops.arithmetic import QUOTIENT_GRADIENTS
from tilemm.ir.ops.op import Op, Rule
from tilemm.ir.rounding import convert


def _binade(x: Any) -> Any:
    """The largest power of two that is not above abs(x), nor below the normal numbers. It is 1 unless x is finite."""
    size = np.maximum(np.abs(np.where(np.isfinite(x), x, 1)), np.finfo(x.dtype).smallest_normal)
    return np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1)


def _e4m3_code(x: Any) -> Any:
    """The bits of the nearest float8_e4m3fn, as a number. Zero and NaN have no sign."""
    codes = convert(x + 0, E4M3).view(np.uint8)
    return np.where(np.isnan(x), 0x7F, codes).astype(x.dtype)


TABLE = (
    Op("binade", rule=Rule.FLOAT, numpy=_binade, cuda="binade(x)", cost=4),
    Op(  # x / y with no branch, given z = 1 / y. It is rounded right where none of them is near an end of the range.
        "quotient",
        arity=3,
        rule=Rule.FLOAT,
        numpy=lambda x, y, z: x / y,
        cuda="fma(fma(-(x * z), y, x), z, x * z)",
        gradients=(*QUOTIENT_GRADIENTS, None),
        cost=3,
    ),
    Op(
        "e4m3_code",
        rule=Rule.FLOAT,
        numpy=_e4m3_code,
        # 0x4b000000 is 2^23, in whose last bits the code becomes a float with no conversion.
        cuda="T(bit_cast<float>(0x4b000000u | bit_cast<u16>(convert_pair<e4m3>(x + T(0), T(0)))) - 8388608.0f)",
        cost=4,
    ),
)
