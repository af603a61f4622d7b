"""Configs of the kernels that run before or after a product."""

from __future__ import annotations

from dataclasses import dataclass

from tilemm.kernels.kernel import CHUNK_BYTES, WARP_SIZE, Constant, KernelConfig, Part
from tilemm.program.dtypes import DType


@dataclass(frozen=True)
class PointwiseConfig(KernelConfig):
    family = "pointwise"
    struct = "Pointwise"
    warps = 4

    warp_rows: int

    @property
    def part(self) -> Part:
        return Part(self.warp_rows, 4 * WARP_SIZE)  # a thread takes a run of 4 columns

    @property
    def tile(self) -> tuple[int, int]:
        return self.warps * self.warp_rows, self.part.columns

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    def constants(self) -> dict[str, Constant]:
        return {"warp_rows": self.warp_rows, "patch_rows": min(4, self.warp_rows)}


@dataclass(frozen=True)
class FinishConfig(KernelConfig):
    family = "finish"
    struct = "Finish"

    @property
    def threads(self) -> int:
        return 256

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
