"""Configs of the three rungs that multiply without tensor cores, and so take every type."""

from __future__ import annotations

from dataclasses import dataclass

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import DType
from tilemm.kernels.kernel import WARP_SIZE, KernelConfig, Part
from tilemm.kernels.structs import Constant

MAX_THREADS, VECTOR_THREADS = 1024, 256


@dataclass(frozen=True)
class Operand:
    """What a kernel knows of an operand when it is compiled."""

    dtype: DType
    k_major: bool = True
    wide: bool = False  # runs of 4 along the contiguous axis are whole and aligned


@dataclass(frozen=True)
class NaiveConfig(KernelConfig):
    family = "naive"
    header = "simt/naive.cuh"
    struct = "NaiveGemm"

    tile: tuple[int, int, int]
    a: Operand
    b: Operand
    accumulator_type: DType
    state_bytes: int = 0  # of the largest reduction
    ragged: Ragged = Ragged.NONE

    @property
    def threads(self) -> int:
        return self.tile[0] * self.tile[1]

    @property
    def shared_bytes(self) -> int:
        return self.threads * self.state_bytes

    @property
    def part(self) -> Part:
        return Part(*self.tile[:2])

    def broken_limit(self) -> str | None:
        if self.threads > MAX_THREADS:
            return f"it needs {self.threads} threads a block, and the limit is {MAX_THREADS}"
        if self.shared_bytes and self.threads % WARP_SIZE:
            return "its tile must be whole warps of 32 threads, since they share memory"
        return None

    def constants(self) -> dict[str, Constant]:
        return {
            **dict(zip(("block_m", "block_n", "block_k"), self.tile, strict=True)),
            "A": self.a.dtype,
            "a_k_major": self.a.k_major,
            "a_wide": self.a.wide,
            "B": self.b.dtype,
            "b_k_major": self.b.k_major,
            "b_wide": self.b.wide,
            "shared_bytes": self.shared_bytes,
            "ragged": self.ragged,
        }


@dataclass(frozen=True)
class SharedConfig(NaiveConfig):
    family = "shared"
    header = "simt/shared.cuh"
    struct = "SharedGemm"

    @property
    def shared_bytes(self) -> int:
        m, n, k = self.tile
        return max((m + n) * (k + 1) * self.accumulator_type.size, super().shared_bytes)


@dataclass(frozen=True)
class VectorConfig(NaiveConfig):
    family = "vector"
    header = "simt/vector.cuh"
    struct = "VectorGemm"

    @property
    def threads(self) -> int:
        return VECTOR_THREADS

    @property
    def shared_bytes(self) -> int:
        m, n, _ = self.tile
        slices = self.threads // (n // 4)
        return max(slices * (m * n + 4) * self.accumulator_type.size, super().shared_bytes)


@dataclass(frozen=True)
class RegisterConfig(NaiveConfig):
    family = "register"
    header = "simt/register.cuh"
    struct = "RegisterGemm"

    light_epilogue: bool = True
    thread_columns: int = 8

    @property
    def threads(self) -> int:
        return self.tile[0] * self.tile[1] // (8 * self.thread_columns)

    def constants(self) -> dict[str, Constant]:
        return super().constants() | {"thread_columns": self.thread_columns}

    @property
    def shared_bytes(self) -> int:
        m, n, k = self.tile
        return 2 * k * (m + 4 + n + 4) * self.accumulator_type.size

    @property
    def part(self) -> Part:
        return Part(32, 8 * self.thread_columns)

    @property
    def blocks_per_sm(self) -> int:
        """16 warps an SM hide the latencies best. That leaves 128 registers, which only lean variants fit."""
        m, n, k = self.tile
        held = (m + n) * k // self.threads
        lean = self.accumulator_type.size == 4 and self.a.wide and self.b.wide and self.light_epilogue and held <= 8
        return max(1, 512 // self.threads) if lean and self.thread_columns == 8 else 1

    def broken_limit(self) -> str | None:
        m, n, k = self.tile
        if m % 32 or n % 64:
            return "its tile must be whole warps of 32x64"
        if k not in (8, 16):
            return "its tile's K must be 8 or 16"
        most = 512 if self.accumulator_type.size == 4 else 256
        if self.threads > most:
            return f"it needs {self.threads} threads a block, and an SM has registers for {most} in this type"
        return None


@dataclass(frozen=True)
class PairwiseConfig(RegisterConfig):
    family = "pairwise"
    header = "simt/pairwise.cuh"

    kind: str = "sum"

    def instance(self, has_epilogue: bool) -> str:
        start = {"sum": "zero", "max": "lowest", "min": "highest"}[self.kind]
        return f"{self.struct}<Cfg, Epilogue, Pairing<inner::Epilogue, Start::{start}>>"
