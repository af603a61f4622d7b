"""The parameters that only the mma kernel has. It shares the others with the lower rungs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from tilemm.kernels.common.params import Matrix
from tilemm.kernels.quantized.params import CodingParams
from tilemm.kernels.structs import Struct


@dataclass
class CodedSource(Struct):
    codes: Annotated[Matrix, "Matrix<u8>"]
    coding: CodingParams
