"""How each number type goes through the tensor cores. methods.cuh is the kernels' side of this table."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from tilemm.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, UINT8, DType, Kind
from tilemm.kernels.common.codings import CodingForm
from tilemm.kernels.structs import Constant

LINE_BYTES = 128  # of a swizzled tile
_LONGEST_PLAIN_SUM, _SPAN = 36864, 8192
_COARSE_SPANS = 4  # in one, where a short result hides the difference. Ending a span costs a tenth of its time.
_FLOAT8_MMA = (89, 120)  # elsewhere mma.sync lacks it, or only imitates it
_FLOAT64_MMA = (80, 90, 100)


class Summing(Enum):
    WHOLE = auto()
    PROMOTED = auto()
    HALVES = auto()
    BYTES = auto()


class Form(Enum):
    """What a copy makes of an operand: see auxiliary/repack.cuh."""

    SAME = auto()
    TF32 = auto()
    HALVES = auto()
    BYTES = auto()


@dataclass(frozen=True)
class Method:
    a: DType  # as the tensor cores read it: float32 is tf32, and of several planes this is the top one's
    b: DType
    accumulator_type: DType
    summing: Summing = Summing.WHOLE
    form: Form = Form.SAME
    planes: int = 1
    is_swapped: bool = False  # its operands are, and it must still add in the same order
    codings: tuple[CodingForm | None, CodingForm | None] = (None, None)  # of operands that stay quantised

    @property
    def decodes(self) -> bool:
        """Whether one operand is decoded in registers. Two are float8, which the tensor cores take."""
        return self.codings.count(None) == 1

    @property
    def size(self) -> int:
        return self.a.size

    @cached_property
    def line(self) -> int:
        """The elements along k of one line."""
        return LINE_BYTES // self.size

    @property
    def promotes(self) -> bool:
        """Whether accumulators leave the tensor cores in the main loop, and so need a second set of registers."""
        return self.summing is not Summing.WHOLE

    @property
    def needs_k_major(self) -> bool:
        """Tensor cores transpose 16-bit operands only, and float64 is read one element at a time."""
        return self.promotes or self.size not in (2, 8)

    @cached_property
    def terms(self) -> int:
        """The products of planes that make one product."""
        return sum(a + b < self.accumulator_type.size for a in range(self.planes) for b in range(self.planes))

    def span(self, depth: int, coarse: bool = False) -> int:
        """The length of the spans in which a sum this long is made, or 0."""
        truncates = self.accumulator_type is FLOAT32 and not self.promotes
        return _SPAN * (_COARSE_SPANS if coarse else 1) if truncates and depth > _LONGEST_PLAIN_SUM else 0

    def swapped(self) -> Method:
        is_swapped = self.summing is Summing.HALVES and not self.is_swapped
        return replace(self, a=self.b, b=self.a, is_swapped=is_swapped, codings=self.codings[::-1])

    def constants(self) -> dict[str, Constant]:
        types = {"A": self.a, "B": self.b, "Accumulator": self.accumulator_type}
        return {**types, "summing": self.summing, "planes": self.planes, "mirrored": self.is_swapped}

    def __str__(self) -> str:
        if self.summing is Summing.HALVES:
            return "as 3 products of float16 halves"
        if self.planes > 1:
            return f"as {self.terms} products of bytes"
        names = dict.fromkeys("tf32" if dtype is FLOAT32 else dtype.name for dtype in (self.a, self.b))
        decoded = "".join(f", decoding {coding.name}" for coding in self.codings if coding)
        return f"in {' by '.join(names)}{', with block scales' if all(self.codings) else decoded}"


class Lack(NamedTuple):
    reason: str


def method_for(
    family: str, generation: int, a: DType, b: DType, accumulator_type: DType, precision: str
) -> Method | Lack:
    """How `mma` or `wgmma` multiplies such operands on this generation of card, or why it cannot."""
    if family == "wgmma" and generation != 90:
        return Lack("only Hopper (sm_90) has wgmma")
    if a.kind is Kind.INTEGER:
        if a.size == 1:
            return Method(a, b, accumulator_type, Summing.WHOLE if accumulator_type.size == 4 else Summing.BYTES)
        top = INT8 if accumulator_type.size > a.size else UINT8  # in a sum of the same width, the sign wraps away
        return Method(top, top, accumulator_type, Summing.BYTES, Form.BYTES, a.size)
    if a.size == 1:
        if family == "wgmma" or generation in _FLOAT8_MMA:
            return Method(a, b, accumulator_type, Summing.PROMOTED)
        return Method(FLOAT16, FLOAT16, accumulator_type)  # which holds every float8 exactly
    if a is FLOAT32 and precision == "split":
        return Method(FLOAT16, FLOAT16, accumulator_type, Summing.HALVES, Form.HALVES)
    if a is FLOAT32 and precision == "ieee":
        return Lack("tensor cores take float32 only with precision='split' or precision='tf32'")
    if a is FLOAT64 and (family == "wgmma" or generation not in _FLOAT64_MMA):
        return Lack("float64 has tensor cores only through mma, on sm_80, sm_90 and sm_100")
    if a in (BFLOAT16, FLOAT32) and generation < 80:
        return Lack("tensor cores take bfloat16 and tf32 from sm_80 on")
    return Method(a, b, accumulator_type, form=Form.TF32 if a is FLOAT32 else Form.SAME)
