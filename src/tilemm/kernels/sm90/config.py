"""The config of the Hopper kernel: its sizes, and the structs that it is built from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.kernels.common.codings import CodingForm
from tilemm.kernels.common.methods import LINE_BYTES, Method, Summing
from tilemm.kernels.kernel import WARP_SIZE, KernelConfig, Part, round_up
from tilemm.kernels.sm90.instructions import wgmma_macros
from tilemm.kernels.sm90.registers import FITS_GROWN_SHARE, LARGEST_SHARE, consumer_share, is_grown, producer_share
from tilemm.kernels.sm90.tiling import (
    GROUP_ROWS,
    GROUP_WARPS,
    LARGE_AREA,
    NO_HEADS,
    ONE_TERM,
    PANEL_COLUMNS,
    PANEL_ROWS,
    Heads,
    Products,
    Store,
    Terms,
    Tiling,
)
from tilemm.kernels.structs import Constant

BARRIER_BYTES = 1024
MAX_STAGES, MAX_FETCH_SLOTS = 32, 7  # their barriers must fit BARRIER_BYTES
_SWIZZLE_PERIOD = 1024  # bytes, on which each stage starts
_PRODUCER_WARPS = 2
_DEEP_UP_TO = 64  # columns. Beside so few, a k-block of 4-bit codes can be a whole line.
_BATCH_STEPS = 4  # that are decoded together: see decoding_loop.cuh
_VECTORS_AHEAD = 2
_DECODING_REGISTERS = 2 * 4 * _BATCH_STEPS


class _Component(NamedTuple):
    """A struct that the kernel is built from: see parts.cuh."""

    struct: str
    header: str  # its name in this folder, without .cuh


_MAIN_LOOPS = {
    Summing.WHOLE: _Component("PipelinedLoop", "pipelined_loop"),
    Summing.PROMOTED: _Component("PromotingLoop", "promoting_loop"),
    Summing.HALVES: _Component("PromotingLoop", "promoting_loop"),
    Summing.BYTES: _Component("BytePlaneLoop", "byte_plane_loop"),
}
_SCHEDULERS = {
    Ragged.NONE: _Component("DenseScheduler", "dense_scheduler"),
    Ragged.ROWS: _Component("RaggedRowsScheduler", "ragged_rows"),
    Ragged.COLUMNS: _Component("RaggedColumnsScheduler", "ragged_columns"),
    Ragged.DEPTH: _Component("RaggedDepthScheduler", "ragged_depth"),
}


@dataclass(frozen=True)
class WgmmaConfig(KernelConfig):
    family = "wgmma"
    header = "sm90/gemm.cuh"
    struct = "WgmmaGemm"

    tiling: Tiling
    method: Method
    a_k_major: bool
    b_k_major: bool
    products: Products
    stores: tuple[Store, ...]  # of each result
    store_slots: int  # a warp's panels for results
    fetch_slots: int  # and for each fetched input
    result_bytes: int  # an element of a panel
    fetched_bytes: int
    terms: Terms = ONE_TERM
    heads: Heads = NO_HEADS
    ragged: Ragged = Ragged.NONE
    gathered_side: int | None = None  # 0 for A
    rows_sharing_scales: int = 1  # of a block-scaled B: see plan/codings.py
    triangular: bool = False
    span: int = 0
    conditional: bool = False
    shares_last_wave: bool = False

    @cached_property
    def tile_n(self) -> int:
        """The columns of the result that a tile covers."""
        return self.tiling.n // self.products.count

    @cached_property
    def loop_n(self) -> int:
        """The columns of one wgmma."""
        return self.tiling.n // self.products.loops

    @property
    def decoded(self) -> CodingForm | None:
        return self.method.codings[0] if self.method.decodes else None

    @cached_property
    def block_k(self) -> int:
        if not (coding := self.decoded):
            return self.method.line
        return LINE_BYTES * (coding.code.per_byte if self.loop_n <= _DEEP_UP_TO else 1)

    @property
    def columns_share_scales(self) -> bool:
        return self.rows_sharing_scales % self.tile_n == 0 and self.ragged is not Ragged.COLUMNS

    @cached_property
    def store(self) -> Store:
        """The best that any result has."""
        return next((way for way in Store if way in self.stores), Store.DIRECT)

    @property
    def is_trimmed(self) -> bool:
        return self.store is Store.TRANSPOSED

    @property
    def a_arrays(self) -> int:
        return self.products.loops * self.terms.number

    @cached_property
    def part(self) -> Part:
        return Part(self.tiling.strips * GROUP_ROWS, self.tile_n, GROUP_WARPS)

    @cached_property
    def accumulator_registers(self) -> int:
        """That a thread's accumulators take."""
        return self.tiling.accumulators * self.method.accumulator_type.size // 4

    @property
    def loop_registers(self) -> int:
        """And with the partial sums of the main loop."""
        if self.method.decodes:
            return self.accumulator_registers + _DECODING_REGISTERS
        if not self.method.promotes:
            return self.accumulator_registers
        strips = self.tiling.strips if self.method.summing is Summing.BYTES else 1
        return self.accumulator_registers + strips * self.loop_n // 2

    @property
    def registers(self) -> int:
        """The most that a consumer thread can have."""
        return consumer_share(self.tiling.consumers, self.loop_registers, self.method.summing)

    @property
    def producers_have_the_least(self) -> bool:
        return self.registers == LARGEST_SHARE

    @property
    def moves_registers(self) -> bool:
        return is_grown(self.tiling.consumers, self.registers)

    @property
    def threads(self) -> int:
        # Only a whole warpgroup can give its registers away, and a loader that is not TMA's alone needs two warps.
        is_whole = self.moves_registers or self.gathered_side is not None or any(self.method.codings)
        return (self.tiling.warps + (GROUP_WARPS if is_whole else _PRODUCER_WARPS)) * WARP_SIZE

    @cached_property
    def stage_bytes(self) -> int:
        depth, (a, b) = self.block_k, self.method.codings
        total = self.tiling.m * (a.code_bytes(depth) + a.part_bytes(depth) if a else depth * self.method.size)
        total += self.loop_n * depth * self.method.size
        if b:
            total += b.part_bytes(depth) * (1 if self.columns_share_scales else self.loop_n)
        return round_up(total, _SWIZZLE_PERIOD)

    @cached_property
    def fixed_bytes(self) -> int:
        """The shared memory before the stages, whose number is chosen at launch."""
        slot_bytes = self.store_slots * self.result_bytes + self.fetch_slots * self.fetched_bytes
        table_bytes = self.decoded.table_bytes() if self.decoded else 0
        return BARRIER_BYTES + self.tiling.warps * PANEL_ROWS * PANEL_COLUMNS * slot_bytes + table_bytes

    @cached_property
    def suits_one_wave(self) -> bool:
        """Whether it has the code for large clusters, and for stages over the panels, which serve a single wave."""
        is_plain = self.ragged is Ragged.NONE and not (any(self.method.codings) or self.triangular)
        has_one_tile = not (self.tiling.ping_pong or self.shares_last_wave)
        return is_plain and has_one_tile and (self.is_trimmed or self.loop_registers <= FITS_GROWN_SHARE)

    @cached_property
    def clears_edges(self) -> bool:
        """Whether its loaders have the code to fill what lies outside with zeros. Small tiles have no time for it."""
        is_plain = self.ragged is Ragged.NONE and not any(self.method.codings) and self.method.planes == 1
        return is_plain and self.tiling.m * self.tiling.n >= LARGE_AREA

    def stages_within(self, shared_bytes: int) -> int:
        return min(MAX_STAGES, (shared_bytes - self.fixed_bytes) // self.stage_bytes)

    def constants(self) -> dict[str, Constant]:
        tiling, moves_registers = self.tiling, self.moves_registers
        return {
            "block_m": tiling.m,
            "block_n": tiling.n,
            "block_k": self.block_k,
            "strips": tiling.strips,
            "consumers": tiling.consumers,
            "ping_pong": tiling.ping_pong,
            "splits_in_cluster": tiling.splits_in_cluster and not self.is_trimmed,
            "shares_last_wave": self.shares_last_wave,
            "is_trimmed": self.is_trimmed,
            "suits_one_wave": self.suits_one_wave,
            "clears_edges": self.clears_edges,
            "consumer_registers": self.registers if moves_registers else 0,
            "producer_registers": producer_share(tiling.consumers, self.registers) if moves_registers else 0,
            **self.method.constants(),
            "a_k_major": self.a_k_major,
            "b_k_major": self.b_k_major,
            "tma_results": self._results_by(Store.TMA),
            "row_results": self._results_by(Store.ROWS),
            "result_bytes": self.result_bytes,
            "store_slots": self.store_slots,
            "fetch_slots": self.fetch_slots,
            "products": self.products,
            "a_arrays": self.a_arrays,
            "b_arrays": self.products.b_arrays * self.terms.number,
            "main_loops": self.products.loops,
            "tile_n": self.tile_n,
            "span": self.span,
            "head_columns": self.heads.columns,
            "heads_share_fetches": self.heads.share_fetches,
            "ragged": self.ragged,
            "gathers": self.gathered_side is not None,
            "max_stages": MAX_STAGES,
            "stage_bytes": self.stage_bytes,
            "fixed_bytes": self.fixed_bytes,
            **self._coding_constants(),
        }

    def _results_by(self, way: Store) -> int:
        """A bit for each result that leaves this way."""
        return sum(1 << number for number, own in enumerate(self.stores) if own is way)

    def _coding_constants(self) -> dict[str, Constant]:
        a, b = self.method.codings
        common: dict[str, Constant] = {
            "a_bits": a.code.bits if a else 8 * self.method.size,
            "table_bytes": 0,
            "columns_share_scales": self.columns_share_scales,
            "threads_read_stages": bool(a or b),
        }
        if a and b:
            return common | {"CodingA": a, "CodingB": b}
        if a:
            return common | a.decoder_constants() | {"batch_steps": _BATCH_STEPS, "vectors_ahead": _VECTORS_AHEAD}
        return common

    @property
    def _main_loop(self) -> _Component:
        if self.decoded:
            return _Component("DecodingLoop", "decoding_loop")
        if any(self.method.codings):
            return _Component("BlockScaledLoop", "block_scaled_loop")
        if self.is_trimmed:
            return _Component("TrimmedLoop", "trimmed_loop")
        if self.terms.first_is_scaled:
            return _Component("ScalingLoop", "joined")
        return _MAIN_LOOPS[self.method.summing]

    @property
    def _scheduler(self) -> _Component:
        return _Component("LastWaveScheduler", "last_wave") if self.shares_last_wave else _SCHEDULERS[self.ragged]

    @property
    def _epilogue(self) -> _Component:
        if self.is_trimmed:
            return _Component("TransposingEpilogue", "transposing_epilogue")
        return _Component("WarpEpilogue", "epilogue")

    def _loader(self, side: int) -> str:
        operand = "AB"[side]
        if side == self.gathered_side:
            loader = f"GatheringLoader<Cfg, Shared{operand}<Cfg>>"
        elif self.method.codings[side]:
            loader = f"CodedLoader<Cfg, Shared{operand}<Cfg>, Cfg::Coding{operand}>"
        elif self.ragged is Ragged.DEPTH:
            loader = f"TmaLoader<Cfg, Shared{operand}<Cfg>, RaggedDepth>"
        else:
            loader = f"TmaLoader<Cfg, Shared{operand}<Cfg>>"
        return f"JoinedLoader<Cfg, {loader}>" if self.terms.number > 1 else loader

    def headers(self) -> list[str]:
        names = [self._scheduler.header, "tma_loader", self._main_loop.header, self._epilogue.header]
        if self.gathered_side is not None:
            names.append("gathering_loader")
        if self.terms.number > 1:
            names.append("joined")
        if self.conditional:
            names.append("conditional_scheduler")
        return [self.header, *(f"sm90/{name}.cuh" for name in names)]

    def instance(self, has_epilogue: bool) -> str:
        scheduler = self._scheduler.struct + ("<Cfg, TriangularOrder>" if self.triangular else "<Cfg>")
        if self.conditional:
            scheduler = f"ConditionalScheduler<{scheduler}>"
        main_loop, epilogue = f"{self._main_loop.struct}<Cfg>", f"{self._epilogue.struct}<Cfg, Epilogue>"
        return f"{self.struct}<Cfg, {scheduler}, {self._loader(0)}, {self._loader(1)}, {main_loop}, {epilogue}>"

    def macros(self) -> str:
        return wgmma_macros(self.tiling.widths if self.is_trimmed else [self.loop_n], self.method)
