"""The small number types in which quantised values and their scales are held. formats.py combines them.

Each has a NumPy meaning, and a way there and back that is written on values (see values.py), as derivatives are.
All are held in plain bytes, since not every array library has 8-bit floats.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.ir import dtypes
from tilemm.ir.dtypes import FLOAT32, INT32, UINT8, DType


class Code(ABC):
    bits: int
    dtype: DType = UINT8  # of the array that holds it

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    def packed(self, codes: Any) -> Any:
        """Along the last axis, whose length must fill whole bytes. The even position has the low bits."""
        return codes if self.per_byte == 1 else codes[..., 0::2] | codes[..., 1::2] << 4

    def unpacked(self, held: NDArray[Any]) -> NDArray[Any]:
        if self.per_byte == 1:
            return held
        return np.stack([held & 15, held >> 4], -1).reshape(*held.shape[:-1], 2 * held.shape[-1])

    @property
    def cuda(self) -> str:
        """Its struct in kernels/quantized/codes.cuh. Any type of 4 bits can be the list of its values."""
        patterns = self.numpy(np.arange(16, dtype=np.uint8)).view(np.uint32)
        return f"Levels<{', '.join(map(hex, patterns))}>"

    @abstractmethod
    def numpy(self, codes: NDArray[Any]) -> NDArray[Any]:
        """What each code means, in float32."""

    @abstractmethod
    def decoded(self, codes: Any) -> Any:
        """The same, for a traced array."""

    @abstractmethod
    def encoded(self, x: Any) -> Any:
        """The code for each element of a float32 value. What lies beyond the range gets the code at its end."""


@dataclass(frozen=True)
class Integer(Code):
    bits: int
    zero: int  # the code that means 0, unless a zero point says otherwise
    dtype: DType = UINT8

    @property
    def largest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def cuda(self) -> str:
        return f"Integer<{self.bits}, {self.zero}, {str(self.dtype is not UINT8).lower()}>"

    def numpy(self, codes: NDArray[Any]) -> NDArray[Any]:
        return codes.astype(np.float32) - self.zero

    def decoded(self, codes: Any) -> Any:
        return codes.converted(FLOAT32) - self.zero

    def encoded(self, x: Any) -> Any:
        f = x.ops
        return (f.clamp(f.round(x), -self.largest - 1, self.largest) + self.zero).converted(self.dtype)


@dataclass(frozen=True)
class SmallFloat(Code):
    """A sign, an exponent and a mantissa, with subnormals and no infinity. A code past the largest is NaN."""

    name: str  # in ml_dtypes
    bits: int
    mantissa_bits: int
    lowest_exponent: int  # of a normal number
    largest: float

    @property
    def cuda(self) -> str:
        return f"Float<{dtypes.ARRAY_TYPES[self.name].cuda}>" if self.bits == 8 else super().cuda

    def numpy(self, codes: NDArray[Any]) -> NDArray[Any]:
        return _as_in_ml_dtypes(codes, self.name)

    def decoded(self, codes: Any) -> Any:
        f, codes = codes.ops, codes.converted(INT32)
        sign, one = 1 << (self.bits - 1), 1 << self.mantissa_bits
        exponent, mantissa = (codes & (sign - 1)) >> self.mantissa_bits, codes & (one - 1)
        steps = f.where(exponent == 0, mantissa, (one + mantissa) << (exponent - 1))
        size = steps.converted(FLOAT32) * (2.0**self.lowest_exponent / one)
        return f.where(size > self.largest, math.nan, f.where(codes >= sign, -size, size))

    def encoded(self, x: Any) -> Any:
        """To nearest, and a tie to the even code. NaN is left to the scale."""
        f, one = x.ops, 1 << self.mantissa_bits
        if self is E4M3:  # which is one instruction
            return f.e4m3_code(x).converted(UINT8)
        size = f.minimum(abs(x), self.largest)
        power = f.maximum(f.binade(size), 2.0**self.lowest_exponent)
        code = (_exponent_of(power) - self.lowest_exponent) * one + f.round(size / power * one)
        return f.where(x < 0, code + (1 << (self.bits - 1)), code).converted(UINT8)


class PowerOfTwo(Code):
    """2 to the power of the code less 127. 255 is NaN."""

    bits, cuda = 8, "PowerOfTwo"

    def numpy(self, codes: NDArray[Any]) -> NDArray[Any]:
        return _as_in_ml_dtypes(codes, "float8_e8m0fnu")

    def decoded(self, codes: Any) -> Any:
        f = codes.ops
        power = f.where(codes >= 128, 2.0, 2.0**-126)  # not a subnormal, which XLA's threads would read as 0
        for bit in (1 << place for place in range(7)):  # exact on every device, which exp2 need not be
            power = power * f.where((codes & bit) != 0, 2.0**bit, 1.0)
        return f.where(codes == 255, math.nan, f.where(codes >= 128, power, power / 2))

    def encoded(self, x: Any) -> Any:
        """Rounds down."""
        f = x.ops
        code = f.where(x < 2.0**-126, 0, _exponent_of(f.binade(x)) + 127)
        return f.where(x < math.inf, code, 255).converted(UINT8)


@dataclass(frozen=True)
class Table(Code):
    bits: int
    levels: tuple[float, ...]  # in rising order

    def numpy(self, codes: NDArray[Any]) -> NDArray[Any]:
        return np.array(self.levels, np.float32)[codes]  # type: ignore[no-any-return]

    def decoded(self, codes: Any) -> Any:
        value = self.levels[0]
        for code, level in enumerate(self.levels[1:], 1):
            value = codes.ops.where(codes == code, level, value)
        return value

    def encoded(self, x: Any) -> Any:
        """To nearest, and a tie to the lower level."""
        first, *others = ((x > (low + high) / 2).converted(UINT8) for low, high in itertools.pairwise(self.levels))
        return sum(others, first)


def _as_in_ml_dtypes(codes: NDArray[Any], name: str) -> NDArray[Any]:
    import ml_dtypes  # only now, since that alone takes longer than importing tilemm may

    return np.asarray(codes.view(getattr(ml_dtypes, name)), np.float32)


def _exponent_of(power_of_two: Any) -> Any:
    f = power_of_two.ops
    return f.round(f.log(power_of_two) * math.log2(math.e))


INT4 = Integer(4, zero=8)
INT8 = Integer(8, zero=0, dtype=dtypes.INT8)
E2M1 = SmallFloat("float4_e2m1fn", 4, mantissa_bits=1, lowest_exponent=0, largest=6.0)
E4M3 = SmallFloat("float8_e4m3fn", 8, mantissa_bits=3, lowest_exponent=-6, largest=448.0)
E8M0 = PowerOfTwo()
# Quantiles of the normal distribution, from QLoRA (Dettmers and others, 2023), as bitsandbytes rounds them.
NF4 = Table(
    4,
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
)
