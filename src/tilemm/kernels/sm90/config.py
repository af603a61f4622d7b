"""The config of the Hopper kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import DType
from tilemm.kernels.common.codings import CodingForm
from tilemm.kernels.common.methods import LINE_BYTES, Method, Summing
from tilemm.kernels.kernel import WARP_SIZE, KernelConfig, Part, ceil_div
from tilemm.kernels.sm90.instructions import wgmma_macros
from tilemm.kernels.structs import Constant

MAX_STAGES, MAX_FETCH_SLOTS = 32, 7  # their barriers must fit BARRIER_BYTES
GROUP_ROWS = 64  # of one wgmma
GROUP_WARPS = 4
PANEL_ROWS, PANEL_COLUMNS = 16, 64
MAX_ACCUMULATOR_REGISTERS = 208  # of a thread's 240
_PRODUCER_WARPS = 2
BARRIER_BYTES = _SWIZZLE_PERIOD = 1024
_DEEP_UP_TO = 64  # columns. Beside so few, a k-block of 4-bit codes can be a whole line.
_MAIN_LOOPS = {  # the header, and the struct
    Summing.WHOLE: ("pipelined_loop", "PipelinedLoop"),
    Summing.PROMOTED: ("promoting_loop", "PromotingLoop"),
    Summing.HALVES: ("promoting_loop", "PromotingLoop"),
    Summing.BYTES: ("byte_plane_loop", "BytePlaneLoop"),
}
_SCHEDULERS = {
    Ragged.NONE: ("dense_scheduler", "DenseScheduler"),
    Ragged.ROWS: ("ragged_rows", "RaggedRowsScheduler"),
    Ragged.COLUMNS: ("ragged_columns", "RaggedColumnsScheduler"),
    Ragged.DEPTH: ("ragged_depth", "RaggedDepthScheduler"),
}

# Registers of a thread. A block's warpgroups start with an even share, and the consumers then take more.
_MOST_REGISTERS, _EVEN_SHARES = 255, {2: 168, 3: 128}  # by the number of consumers
_GROWN_SHARE, _LARGEST_SHARE = 232, 240  # of two, which leave the producers 40, and the least that they can have, 24
_SHARE_OF_THREE = 160
_FITS_EVEN_SHARE, _FITS_GROWN_SHARE = 64, 160  # accumulators that leave any epilogue its room
_BATCH_STEPS = 4  # that are decoded together: see decoding_loop.cuh
_VECTORS_AHEAD = 2
_DECODING_REGISTERS = 2 * 4 * _BATCH_STEPS


class Store(Enum):
    """How a result leaves, the best way first: see panels.cuh."""

    TMA = auto()
    ROWS = auto()
    TRANSPOSED = auto()  # by TMA too, from a trimmed tile: see transposing_epilogue.cuh
    DIRECT = auto()  # from registers, with no panel


class Products(Enum):
    """How a tile's accumulators are filled: see parts.cuh."""

    ONE = auto()
    STACKED = auto()
    INTERLEAVED = auto()
    IN_TURN = auto()

    @property
    def count(self) -> int:
        return 1 if self is Products.ONE else 2

    @property
    def loops(self) -> int:
        return 2 if self is Products.IN_TURN else 1

    @property
    def b_arrays(self) -> int:
        return 2 if self in (Products.STACKED, Products.IN_TURN) else 1


class Terms(NamedTuple):
    """Of a product that is joined along K: see joined.cuh."""

    number: int = 1
    first_is_scaled: bool = False


class Heads(NamedTuple):
    """Of a matrix that is tiled across its heads: see common/tile_order.cuh."""

    columns: int = 0
    share_fetches: bool = False  # all the panels of a strip have the same fetched inputs

    @property
    def piece(self) -> int:
        """Tiles and slabs start on multiples of this."""
        return math.gcd(self.columns, PANEL_COLUMNS)


ONE_TERM, NO_HEADS = Terms(), Heads()


class Tiling(NamedTuple):
    """A block's accumulators, of all its products side by side, and how its consumer warpgroups share the work."""

    m: int
    n: int
    consumers: int
    ping_pong: bool = False

    @property
    def strips(self) -> int:
        """The wgmmas that a warpgroup issues for each step of k."""
        return self.m // GROUP_ROWS // (1 if self.ping_pong else self.consumers)

    @property
    def accumulators(self) -> int:
        """A thread's accumulators."""
        return self.strips * self.n // 2

    def panels(self, products: Products) -> int:
        """A warp's, in one tile."""
        return self.strips * ceil_div(self.n // products.count, PANEL_COLUMNS)

    def fetches(self, products: Products, heads: Heads) -> int:
        return self.strips if heads.share_fetches else self.panels(products)

    @property
    def widths(self) -> range:
        """To which it can be trimmed."""
        return range(self.n, self.n - PANEL_COLUMNS, -8)

    @property
    def warps(self) -> int:
        return self.consumers * GROUP_WARPS

    @property
    def splits_in_cluster(self) -> bool:
        """Whether the kernel has the code to add the splits of K within a cluster. Large tiles never need it."""
        return not self.ping_pong and self.accumulators <= _FITS_EVEN_SHARE

    def __str__(self) -> str:
        style = "ping-pong" if self.ping_pong else "cooperative" if self.consumers > 1 else "one consumer"
        return f"{self.m}x{self.n} {style}"


def slab_length(length: int, dtype: DType) -> int:
    """The elements along a line of one swizzled slab, as in common/swizzle.cuh."""
    return (128 if length * dtype.size % 128 == 0 else 64) // dtype.size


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

    def _results_by(self, way: Store) -> int:
        return sum(1 << number for number, own in enumerate(self.stores) if own is way)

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
        if self.tiling.consumers == 1:
            return _MOST_REGISTERS
        if self.tiling.consumers == 3:
            return _SHARE_OF_THREE
        if self.loop_registers <= _FITS_EVEN_SHARE:
            return _EVEN_SHARES[2]
        # The producers of byte planes need more than the least.
        spares_producers = self.method.summing is Summing.BYTES or self.loop_registers <= _FITS_GROWN_SHARE
        return _GROWN_SHARE if spares_producers else _LARGEST_SHARE

    @property
    def producers_have_the_least(self) -> bool:
        return self.registers == _LARGEST_SHARE

    @property
    def moves_registers(self) -> bool:
        return self.registers > _EVEN_SHARES.get(self.tiling.consumers, _MOST_REGISTERS)

    @property
    def producer_registers(self) -> int:
        """What the consumers leave."""
        consumers = self.tiling.consumers
        return (consumers + 1) * _EVEN_SHARES[consumers] - consumers * self.registers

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
        total += b.part_bytes(depth) * (1 if self.columns_share_scales else self.loop_n) if b else 0
        return ceil_div(total, _SWIZZLE_PERIOD) * _SWIZZLE_PERIOD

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
        return is_plain and has_one_tile and self.loop_registers <= _FITS_GROWN_SHARE

    def stages_within(self, shared_bytes: int) -> int:
        return min(MAX_STAGES, (shared_bytes - self.fixed_bytes) // self.stage_bytes)

    def constants(self) -> dict[str, Constant]:
        tiling = self.tiling
        registers = self.registers if self.moves_registers else 0
        return {
            **{"block_m": tiling.m, "block_n": tiling.n, "block_k": self.block_k, "strips": tiling.strips},
            **{
                "consumers": tiling.consumers,
                "ping_pong": tiling.ping_pong,
                "splits_in_cluster": tiling.splits_in_cluster and not self.is_trimmed,
                "shares_last_wave": self.shares_last_wave,
                "is_trimmed": self.is_trimmed,
                "suits_one_wave": self.suits_one_wave,
            },
            **{
                "consumer_registers": registers,
                "producer_registers": self.producer_registers if registers else 0,
            },
            **self.method.constants(),
            **{"a_k_major": self.a_k_major, "b_k_major": self.b_k_major},
            **{"tma_results": self._results_by(Store.TMA), "row_results": self._results_by(Store.ROWS)},
            **{"result_bytes": self.result_bytes, "store_slots": self.store_slots, "fetch_slots": self.fetch_slots},
            **{
                "products": self.products,
                "a_arrays": self.a_arrays,
                "b_arrays": self.products.b_arrays * self.terms.number,
            },
            **{"main_loops": self.products.loops, "tile_n": self.tile_n, "span": self.span},
            **{"head_columns": self.heads.columns, "heads_share_fetches": self.heads.share_fetches},
            **{"ragged": self.ragged, "gathers": self.gathered_side is not None},
            **{"max_stages": MAX_STAGES, "stage_bytes": self.stage_bytes, "fixed_bytes": self.fixed_bytes},
            **self._coding_constants(),
        }

    def _coding_constants(self) -> dict[str, Constant]:
        a, b = self.method.codings
        plain: dict[str, Constant] = {"a_bits": a.code.bits if a else 8 * self.method.size, "table_bytes": 0}
        plain |= {"columns_share_scales": self.columns_share_scales, "threads_read_stages": bool(a or b)}
        if a and b:
            return plain | {"CodingA": a, "CodingB": b}
        return (
            plain | a.decoder_constants() | {"batch_steps": _BATCH_STEPS, "vectors_ahead": _VECTORS_AHEAD}
            if a
            else plain
        )

    @property
    def _main_loop(self) -> tuple[str, str]:
        if any(self.method.codings):
            return ("decoding_loop", "DecodingLoop") if self.decoded else ("block_scaled_loop", "BlockScaledLoop")
        if self.is_trimmed:
            return "trimmed_loop", "TrimmedLoop"
        return ("joined", "ScalingLoop") if self.terms.first_is_scaled else _MAIN_LOOPS[self.method.summing]

    @property
    def _scheduler(self) -> tuple[str, str]:
        return ("last_wave", "LastWaveScheduler") if self.shares_last_wave else _SCHEDULERS[self.ragged]

    @property
    def _epilogue(self) -> tuple[str, str]:
        return ("transposing_epilogue", "TransposingEpilogue") if self.is_trimmed else ("epilogue", "WarpEpilogue")

    def headers(self) -> list[str]:
        parts = [self._scheduler[0], "tma_loader", self._main_loop[0], self._epilogue[0]]
        parts += ["gathering_loader"] * (self.gathered_side is not None)
        parts += ["joined"] * (self.terms.number > 1) + ["conditional_scheduler"] * self.conditional
        return [self.header, *(f"sm90/{part}.cuh" for part in parts)]

    def instance(self, has_epilogue: bool) -> str:
        depth = ", RaggedDepth" * (self.ragged is Ragged.DEPTH)
        loaders = [f"TmaLoader<Cfg, Shared{operand}<Cfg>{depth}>" for operand in "AB"]
        for number, operand in enumerate("AB"):
            if self.method.codings[number]:
                loaders[number] = f"CodedLoader<Cfg, Shared{operand}<Cfg>, Cfg::Coding{operand}>"
        if (side := self.gathered_side) is not None:
            loaders[side] = f"GatheringLoader<Cfg, Shared{'AB'[side]}<Cfg>>"
        if self.terms.number > 1:
            loaders = [f"JoinedLoader<Cfg, {loader}>" for loader in loaders]
        scheduler = f"{self._scheduler[1]}<Cfg{', TriangularOrder' * self.triangular}>"
        scheduler = f"ConditionalScheduler<{scheduler}>" if self.conditional else scheduler
        parts = scheduler, *loaders, f"{self._main_loop[1]}<Cfg>", f"{self._epilogue[1]}<Cfg, Epilogue>"
        return f"{self.struct}<Cfg, {', '.join(parts)}>"

    def macros(self) -> str:
        return wgmma_macros(self.tiling.widths if self.is_trimmed else [self.loop_n], self.method)
