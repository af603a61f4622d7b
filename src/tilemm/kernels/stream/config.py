"""The config of the streaming kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilemm.fusion.chain import Weighing
from tilemm.kernels.common.methods import Method
from tilemm.kernels.kernel import WARP_SIZE, KernelConfig, Part, round_up
from tilemm.kernels.sm90.instructions import accumulators, registers, wgmma_macros
from tilemm.kernels.sm90.tiling import GROUP_ROWS, GROUP_WARPS, Products
from tilemm.kernels.structs import Constant

CONSUMERS = 2
ROWS = CONSUMERS * GROUP_ROWS
STEP, WIDTH_STEP = 16, 32  # of the depth and of the width
_MAX_STAGES, _BARRIER_BYTES = 4, 1024
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 240, 24
_READ_AND_WRITTEN = '"+f"'
_WEIGHTS = {
    Weighing.PLAIN: "PlainWeights",
    Weighing.SOFTMAX: "SoftmaxWeights<false>",
    Weighing.SAFE_SOFTMAX: "SoftmaxWeights<true>",
}


class Majors(NamedTuple):
    """Whether each operand is contiguous along the axis that its product sums over."""

    a: bool
    b: bool
    v: bool


@dataclass(frozen=True)
class StreamConfig(KernelConfig):
    family = "stream"
    header = "stream/stream.cuh"
    struct = "Stream"

    method: Method
    steps: int  # of the first product
    width: int  # of the second
    block_n: int  # keys
    majors: Majors
    weighing: Weighing
    overlaps: bool  # the user's function runs while the tensor cores work for the same warpgroup
    span: int

    @property
    def threads(self) -> int:
        return (CONSUMERS + 1) * GROUP_WARPS * WARP_SIZE

    @property
    def depth(self) -> int:
        """That a stage holds of the first product's operands: whole lines."""
        return round_up(self.steps * STEP, self.method.line)

    @property
    def part(self) -> Part:
        return Part(GROUP_ROWS, self.width, GROUP_WARPS)

    def shared_bytes(self, stages: int) -> int:
        elements = ROWS * self.depth + stages * self.block_n * (self.depth + self.width)
        return _BARRIER_BYTES + elements * self.method.size

    def stages_within(self, shared_bytes: int) -> int:
        return sum(self.shared_bytes(stages) <= shared_bytes for stages in range(1, _MAX_STAGES + 1))

    def constants(self) -> dict[str, Constant]:
        return {
            "steps": self.steps,
            "depth": self.depth,
            "width": self.width,
            "block_n": self.block_n,
            **{f"{operand}_k_major": is_k_major for operand, is_k_major in self.majors._asdict().items()},
            "overlaps": self.overlaps,
            "span": self.span,
            "consumers": CONSUMERS,
            "consumer_registers": _CONSUMER_REGISTERS,
            "producer_registers": _PRODUCER_REGISTERS,
            "max_stages": _MAX_STAGES,
            "fixed_bytes": _BARRIER_BYTES,
            **self.method.constants(),
            # What the pipeline and the loader ask of any kernel.
            "ping_pong": False,
            "products": Products.ONE,
            "b_arrays": 1,
            "head_columns": 0,
        }

    def instance(self, has_epilogue: bool) -> str:
        return f"{self.struct}<Cfg, {_WEIGHTS[self.weighing]}, inner::Epilogue, Epilogue>"

    def macros(self) -> str:
        """Both wgmma instructions, each of which must name its accumulators."""
        count, dtype = self.width // 2, self.method.a.cuda
        return wgmma_macros([self.block_n], self.method) + (
            f'#define TM_SECOND_WGMMA_TEXT "wgmma.mma_async.sync.aligned.m64n{self.width}k16.f32.{dtype}.{dtype}" \\\n'
            f'  " {registers(0, count)}, {registers(count, 4)}, %{count + 4}, 1, 1, 1, {int(not self.majors.v)};"\n'
            f"#define TM_SECOND_WGMMA_ACCUMULATORS(d) {accumulators(_READ_AND_WRITTEN, count)}\n"
        )
