"""The parameters of a quantised operand, beside its codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from tilemm.kernels.common.params import Matrix, Position
from tilemm.kernels.structs import I64, U32, Struct


@dataclass
class PartParams(Struct):
    """All in bytes."""

    firsts: Annotated[Matrix, "Matrix<const u8>"]  # of each row
    block_stride: I64  # where several rows share a block: from one row of blocks to the next
    length: U32  # of a row


@dataclass
class CodingParams(Struct):
    scales: PartParams
    zeros: PartParams
    row_scales: PartParams
    rows: Annotated[Position, "Position<u32>"]  # which of the quantised array's each is
    row_count: U32
