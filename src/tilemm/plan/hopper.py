"""Turns one choice of schedule for the Hopper kernel into launches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache

from tilemm.kernels.epilogue import Epilogue
from tilemm.kernels.kernel import CHUNK_BYTES, Kernel, ceil_div
from tilemm.kernels.wgmma import BLOCK_K, PANEL_COLUMNS, PANEL_ROWS, Store, Tiling, WgmmaConfig, slab_length
from tilemm.plan.arguments import Packer, TensorMap, TileOrder, divisor
from tilemm.plan.launch import Draft, Launch
from tilemm.plan.passes import add_pointwise, epilogue_for, is_k_major
from tilemm.plan.problem import Problem, Tensor
from tilemm.plan.target import Target
from tilemm.program.dtypes import FLOAT32, DType
from tilemm.program.formula import Formula

_STAYS_IN_L2 = 12 << 20  # bytes: a line is held in both halves of L2, and other data streams past it
_BOX_CLOCKS, _ROW_CLOCKS, _OUTSIDE_ROW_CLOCKS = 60, 2, 6.5  # of the copy engine, roughly
ENOUGH_STAGES = 12  # to cover the latency of memory, even with the smallest tiles


class Cluster(Enum):
    """What the blocks of a cluster do together."""

    NONE = "none"
    SHARE_A = "share A"  # two tiles side by side
    SHARE_B = "share B"  # two tiles, one above the other
    SUM = "sum"  # one tile, and a slice of K each


@dataclass(frozen=True)
class Choice:
    tiling: Tiling
    swap: bool = False  # computes the transpose, so that a small M becomes wgmma's N, which can be as low as 8
    cluster: Cluster = Cluster.NONE
    slices: int = 1  # of K. Unless a cluster sums them, they go through the workspace.
    stages: int | None = None

    @property
    def through_workspace(self) -> bool:
        return self.slices > 1 and self.cluster is not Cluster.SUM

    @property
    def cluster_size(self) -> int:
        return self.slices if self.cluster is Cluster.SUM else 1 if self.cluster is Cluster.NONE else 2

    @property
    def cluster_tile(self) -> tuple[int, int]:
        tiling, cluster = self.tiling, self.cluster
        return tiling.m * (1 + (cluster is Cluster.SHARE_B)), tiling.n * (1 + (cluster is Cluster.SHARE_A))


@dataclass(frozen=True)
class Traits:
    """What the kernel's code depends on in a problem."""

    dtype: DType
    a_k_major: bool
    b_k_major: bool
    store: Store
    epilogue: Epilogue

    @staticmethod
    def of(problem: Problem) -> Traits:
        result = problem.result
        if result.suits_tma(problem.m, problem.n) and problem.n * result.dtype.size % CHUNK_BYTES == 0:
            store = Store.TMA  # it clips whole chunks only, so a row must end on one
        else:
            store = Store.ROWS if result.column_stride == 1 and result.dtype.size < 4 else Store.DIRECT
        majors = is_k_major(problem.a, problem.m, problem.k), is_k_major(problem.b, problem.n, problem.k)
        return Traits(problem.a.dtype, *majors, store, epilogue_for(problem, store_width=2, fetch=True))

    def config(self, tiling: Tiling, target: Target, stages: int | None = None) -> WgmmaConfig:
        return _config(self, tiling, target.shared_bytes, stages)


@lru_cache(maxsize=1024)
def _config(traits: Traits, tiling: Tiling, shared_bytes: int, stages: int | None) -> WgmmaConfig:
    """Gives the epilogue as many panels as leave the ring its stages."""
    epilogue = traits.epilogue
    store = traits.store if tiling.n >= PANEL_COLUMNS else Store.DIRECT
    store_slots = {Store.TMA: range(min(2, tiling.panels), 0, -1), Store.ROWS: [1], Store.DIRECT: [0]}[store]
    fetch_slots = range(tiling.panels, 0, -1) if epilogue.fetched_bytes else [0]
    configs = [
        WgmmaConfig(
            tiling, traits.dtype, traits.a_k_major, traits.b_k_major,
            store, stores, fetches, epilogue.formula.result.size, epilogue.fetched_bytes,
        )
        for fetches in fetch_slots
        for stores in store_slots
    ]  # fmt: skip
    wanted = min(stages or 4, configs[-1].stages_within(shared_bytes))
    return next(config for config in configs if config.stages_within(shared_bytes) >= wanted)


def partials_problem(problem: Problem, slices: int, partials: Tensor) -> Problem:
    """The first half of a split: plain sums, with the slices of K as the outer batch axis."""
    return replace(problem, batch=(slices, problem.batch[1]), inputs=(), result=partials, formula=Formula.product_alone(FLOAT32))


def partials_strides(problem: Problem) -> tuple[int, int, int, int]:
    """Row-major for the problem as the user gave it, so that the launch which adds them reads along lines."""
    pitch = ceil_div(problem.n, 4) * 4
    return problem.batch[1] * problem.m * pitch, problem.m * pitch, pitch, 1


def inbox_bytes(choice: Choice) -> int:
    """The ring must hold the partial sums that a block receives: see cuda/wgmma_partials.cuh."""
    tiling = choice.tiling
    warps = ceil_div(tiling.warps, choice.slices) * choice.slices
    return warps * 32 * tiling.sums * FLOAT32.size if choice.cluster is Cluster.SUM else 0


def add_wgmma(draft: Draft, problem: Problem, choice: Choice, why: str) -> None:
    """The operands must be aligned already."""
    main = problem
    if choice.through_workspace:
        strides = partials_strides(problem)
        main = partials_problem(problem, choice.slices, draft.reserve(FLOAT32, choice.slices * strides[0], strides))
    draft.launches.append(_main_launch(draft.target, main.transposed() if choice.swap else main, choice, why))
    if choice.through_workspace:
        add_pointwise(draft, problem, f"adds the {choice.slices} slices in order, then runs the epilogue", main.result, choice.slices)


def _main_launch(target: Target, problem: Problem, choice: Choice, why: str) -> Launch:
    tiling, traits = choice.tiling, Traits.of(problem)
    config = traits.config(tiling, target, choice.stages)
    shares_a, shares_b = choice.cluster is Cluster.SHARE_A, choice.cluster is Cluster.SHARE_B
    resident = max(1, target.sms // choice.cluster_size)
    order = TileOrder.covering(problem.batch, problem.m, problem.n, choice.cluster_tile, _band(problem, choice, resident))
    clusters = order.count if choice.cluster is Cluster.SUM else min(order.count, resident)

    k_blocks = ceil_div(problem.k, BLOCK_K)
    slice_blocks = ceil_div(k_blocks, choice.slices)
    useful_stages = max(2, slice_blocks * ceil_div(order.count, clusters))
    stages = choice.stages or min(config.stages_within(target.shared_bytes), useful_stages, ENOUGH_STAGES)
    ring_bytes = max(stages * config.stage_bytes, inbox_bytes(choice))

    # When all tiles run at once, each part of an operand is needed for one moment only.
    a_streams, b_streams = (order.count == clusters and size > _STAYS_IN_L2 for size in operand_bytes(problem))
    a_box, b_box = boxes(problem, choice, config)

    packer = Packer()
    packer.tensor_map(_operand_map(problem, problem.a, problem.m, a_box, config.a_k_major))
    packer.tensor_map(_operand_map(problem, problem.b, problem.n, b_box, config.b_k_major))
    packer.tensor_map(_result_map(problem) if config.store is Store.TMA else None)
    packer.words(
        shares_a, a_streams, *(stride != 0 for stride in problem.a.strides[:2]), *divisor(a_box),
        shares_b, b_streams, *(stride != 0 for stride in problem.b.strides[:2]), *divisor(b_box),
        *divisor(stages), choice.slices, *divmod(k_blocks, choice.slices),
        *divisor(choice.slices if choice.cluster is Cluster.SUM else 1),
    )  # fmt: skip
    packer.words(problem.m, problem.n, problem.k).tile_order(order).epilogue(traits.epilogue, problem)

    notes = [f"tile {tiling}", f"{stages} stages", f"{config.store.name.lower()} stores"]
    notes += ["operands swapped"] * choice.swap + [f"pairs {choice.cluster.value}"] * (shares_a or shares_b)
    notes += [f"K in {choice.slices} slices"] * (choice.slices > 1)
    return Launch(
        Kernel(config, traits.epilogue, target.generation), clusters * choice.cluster_size, packer.finish(),
        f"{problem}, {', '.join(notes)}\n   why: {why}", config.fixed_bytes + ring_bytes, choice.cluster_size,
    )  # fmt: skip


def operand_bytes(problem: Problem) -> tuple[int, int]:
    def size(operand: Tensor, rows: int) -> int:
        batches = math.prod(count for count, stride in zip(problem.batch, operand.strides, strict=False) if stride)
        return batches * rows * problem.k * operand.dtype.size

    return size(problem.a, problem.m), size(problem.b, problem.n)


def _band(problem: Problem, choice: Choice, resident: int) -> int:
    """The height, in tiles, of a band of the tile order."""
    rows, columns = choice.cluster_tile
    line_bytes = problem.k * problem.a.dtype.size
    # At this height the tiles that run together cover a square, and so need the least of the operands.
    square = max(1, round(math.sqrt(resident * columns / rows)))
    if problem.n * line_bytes <= _STAYS_IN_L2:
        return min(square, 3)  # B is never read twice anyway, and flat bands write longer runs of the result
    return max(square, min(_STAYS_IN_L2 // (rows * line_bytes), resident // 4))


def boxes(problem: Problem, choice: Choice, config: WgmmaConfig) -> tuple[int, int]:
    """The rows of a TMA box of A, and of B."""
    tiling, cluster = choice.tiling, choice.cluster
    return (
        _box_rows(problem.m, tiling.m, cluster is Cluster.SHARE_A) if config.a_k_major else slab_length(tiling.m, config.dtype),
        _box_rows(problem.n, tiling.n, cluster is Cluster.SHARE_B) if config.b_k_major else slab_length(tiling.n, config.dtype),
    )


@lru_cache(maxsize=4096)
def _box_rows(rows: int, tile_rows: int, shared: bool) -> int:
    """Large boxes are quicker to issue, and small ones overhang the matrix less."""
    if rows <= tile_rows and not shared:
        return rows

    def slowest_tile(box: int) -> float:
        def clocks(covered: int) -> float:
            count = ceil_div(covered, box)
            own = ceil_div(count, 1 + shared)
            return own * (_BOX_CLOCKS + _ROW_CLOCKS * box) + (_OUTSIDE_ROW_CLOCKS - _ROW_CLOCKS) * (count * box - covered)

        return max(clocks(min(rows, tile_rows)), clocks(rows % tile_rows))

    return min((box for box in range(tile_rows, 0, -8) if tile_rows % box == 0), key=slowest_tile)


def _operand_map(problem: Problem, operand: Tensor, rows: int, box_rows: int, k_major: bool) -> TensorMap:
    if k_major:
        return TensorMap.of(operand, problem.batch, rows, problem.k, (BLOCK_K, box_rows))
    return TensorMap.of(operand.transposed(), problem.batch, problem.k, rows, (box_rows, BLOCK_K))


def _result_map(problem: Problem) -> TensorMap:
    box = slab_length(PANEL_COLUMNS, problem.result.dtype), PANEL_ROWS
    return TensorMap.of(problem.result, problem.batch, problem.m, problem.n, box)
