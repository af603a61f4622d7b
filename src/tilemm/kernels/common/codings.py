"""What a kernel's code depends on in a quantised operand."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

from tilemm.ir.codes import E2M1, E8M0, INT4, Code
from tilemm.ir.dtypes import BFLOAT16, DType
from tilemm.kernels.structs import Constant

BANKS_BYTES = 128  # a line of a table that has these gives each lane its own bank
WORD_BYTES, _VECTOR_BYTES = 4, 16  # the least and the most that a loader copies of a part at once


class Way(Enum):
    """From codes to values: see quantized/pairs.cuh."""

    ARITHMETIC = auto()
    SHORT_TABLE = auto()
    TABLE = auto()
    CONVERSION = auto()


class PartForm(NamedTuple):
    """See quantized/codes.cuh."""

    code: Code | DType
    block_rows: int
    block_depth: int
    alignment: int

    @property
    def size(self) -> int:
        return self.code.size if isinstance(self.code, DType) else 1

    @property
    def cuda(self) -> str:
        code = f"Float<{self.code.cuda}>" if isinstance(self.code, DType) else self.code.cuda
        return f"Part<{code}, {self.block_rows}, {self.block_depth}, {self.alignment}>"

    def row_bytes(self, depth: int) -> int:
        """In a stage: see PartTile."""
        used = max(1, depth // (self.block_depth or depth)) * self.size
        grain = min(self.alignment, used, _VECTOR_BYTES)
        piece = max(grain, WORD_BYTES)
        return math.ceil((used + piece - grain) / piece) * piece


class CodingForm(NamedTuple):
    name: str  # the format's
    code: Code
    rounded: DType  # the 16-bit type to which an element is rounded first
    scales: PartForm
    zeros: PartForm | None = None
    row_scales: PartForm | None = None

    @property
    def parts(self) -> tuple[PartForm | None, ...]:
        return self.scales, self.zeros, self.row_scales

    @property
    def cuda(self) -> str:
        parts = ", ".join(part.cuda if part else "NoPart" for part in self.parts)
        return f"Coding<{self.code.cuda}, {self.rounded.cuda}, {parts}>"

    @property
    def way(self) -> Way:
        """16-bit arithmetic rounds as float32's does, if both factors are exact in 16 bits."""
        if self.code.bits == 8:
            return Way.CONVERSION
        exact_scales = self.scales.code is self.rounded or (self.scales.code is E8M0 and self.rounded is BFLOAT16)
        if not exact_scales or self.row_scales or self.code not in (INT4, E2M1):
            return Way.TABLE
        return Way.ARITHMETIC if self.code == INT4 else Way.SHORT_TABLE

    def table_bytes(self, line_bytes: int = BANKS_BYTES) -> int:
        return 256 * line_bytes if self.way in (Way.SHORT_TABLE, Way.TABLE) else 0

    def code_bytes(self, depth: int) -> int:
        return depth * self.code.bits // 8

    def part_bytes(self, depth: int) -> int:
        """Of a row in a stage."""
        return sum(part.row_bytes(depth) for part in self.parts if part)

    def decoder_constants(self, line_bytes: int = BANKS_BYTES) -> dict[str, Constant]:
        return {"CodingA": self, "way": self.way, "table_bytes": self.table_bytes(line_bytes)}
