"""The config of the mma.sync kernel."""

from __future__ import annotations

from dataclasses import dataclass

from tilemm.fusion.chain import Ragged
from tilemm.kernels.common.methods import LINE_BYTES, Method
from tilemm.kernels.kernel import VECTOR_BYTES, WARP_SIZE, KernelConfig, Part, round_up
from tilemm.kernels.structs import Constant

_CODED_LINE_BYTES = 64
_DECODING_WARPS = 4


def largest_warp_tile(method: Method) -> tuple[int, int]:
    """A thread has 128 registers for its accumulators."""
    registers = method.accumulator_type.size // 4 + (1 if method.promotes else 0)
    return 32 if registers > 2 else 64, 32 if registers > 1 else 64


def depths(method: Method) -> list[int]:
    """The K that a tile can have."""
    if coding := method.codings[0]:
        return [_CODED_LINE_BYTES * coding.code.per_byte]
    whole_lines = method.promotes or method.size == 8
    return [method.line] if whole_lines else [method.line // 2, method.line]


@dataclass(frozen=True)
class MmaConfig(KernelConfig):
    family = "mma"
    header = "mma/gemm.cuh"
    struct = "MmaGemm"

    tile: tuple[int, int, int]
    stages: int
    method: Method
    a_k_major: bool
    b_k_major: bool
    interleaved: bool = False  # two products are the even and the odd columns of the tile
    span: int = 0
    ragged: Ragged = Ragged.NONE
    table_line_bytes: int = 0  # see kernels/quantized/pairs.cuh

    @property
    def warp_tile(self) -> tuple[int, int]:
        """64x64 reads the least shared memory for each multiplication, but a block wants at least 4 warps."""
        m, n, _ = self.tile
        if self.method.decodes:  # so that no two warps decode the same rows
            return m // _DECODING_WARPS, n
        most_m, most_n = largest_warp_tile(self.method)
        return min(most_m, m // 2), min(most_n, n // 2)

    @property
    def part(self) -> Part:
        warp_m, warp_n = self.warp_tile
        return Part(warp_m, warp_n // 2 if self.interleaved else warp_n)

    @property
    def threads(self) -> int:
        warp_m, warp_n = self.warp_tile
        return self.tile[0] // warp_m * (self.tile[1] // warp_n) * WARP_SIZE

    @property
    def stage_bytes(self) -> int:
        m, n, k = self.tile
        if not (coding := self.method.codings[0]):
            return (m + n) * k * self.method.size
        parts = round_up(m * coding.part_bytes(k), LINE_BYTES)
        return m * coding.code_bytes(k) + parts + n * k * self.method.size

    @property
    def table_bytes(self) -> int:
        return coding.table_bytes(self.table_line_bytes) if (coding := self.method.codings[0]) else 0

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.table_bytes

    def broken_limit(self) -> str | None:
        m, n, k = self.tile
        if not self.method.decodes and (m not in (32, 64, 128, 256) or n not in (32, 64, 128, 256)):
            return "its tile's M and N must each be 32, 64, 128 or 256"
        if k not in depths(self.method):
            return f"its tile's K must be {' or '.join(map(str, depths(self.method)))} for this type"
        if self.threads > 256:
            return f"it needs {self.threads} threads a block, and an SM has registers for the accumulators of 256"
        if min(m, n) * k * self.method.size < VECTOR_BYTES * self.threads:
            return f"each of its {self.threads} threads must have a whole vector of each operand to load"
        if self.stages < 2:
            return "it needs at least 2 stages"
        return None

    def constants(self) -> dict[str, Constant]:
        return {
            **dict(zip(("block_m", "block_n", "block_k"), self.tile, strict=True)),
            **dict(zip(("warp_m", "warp_n"), self.warp_tile, strict=True)),
            **self.method.constants(),
            "a_k_major": self.a_k_major,
            "b_k_major": self.b_k_major,
            "stages": self.stages,
            "shared_bytes": self.shared_bytes,
            "interleaved": self.interleaved,
            "span": self.span,
            "ragged": self.ragged,
            "vectors_ahead": 1,
            **(coding.decoder_constants(self.table_line_bytes) if (coding := self.method.codings[0]) else {}),
        }

    def headers(self) -> list[str]:
        return [self.header, "mma/coded_a.cuh"] if self.method.decodes else [self.header]

    def instance(self, has_epilogue: bool) -> str:
        return f"{self.struct}<Cfg, Epilogue, {'CodedA' if self.method.decodes else 'PlainA'}<Cfg>>"
