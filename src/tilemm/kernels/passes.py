"""Configs of the kernels that run before or after a product."""

from __future__ import annotations

from dataclasses import dataclass

from tilemm.kernels.kernel import CHUNK_BYTES, WARP_SIZE, Constant, KernelConfig
from tilemm.program.dtypes import DType


@dataclass(frozen=True)
class PointwiseConfig(KernelConfig):
    family = "pointwise"
    struct = "Pointwise"
    tile = (4, 4 * WARP_SIZE)  # a warp takes a row, in runs of 4

    @property
    def threads(self) -> int:
        return self.tile[0] * WARP_SIZE

    def constants(self) -> dict[str, Constant]:
        return {}


@dataclass(frozen=True)
class RealignConfig(KernelConfig):
    family = "realign"
    struct = "Realign"

    dtype: DType

    @property
    def tile(self) -> tuple[int, int]:
        return 32, WARP_SIZE * CHUNK_BYTES // self.dtype.size

    @property
    def threads(self) -> int:
        return 256

    def constants(self) -> dict[str, Constant]:
        return {"Element": self.dtype, "block_m": self.tile[0], "block_n": self.tile[1]}
