"""Turns one choice of schedule for the Hopper kernel into launches."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.kernels.kernel import WARP_SIZE, Kernel, ceil_div
from tilemm.kernels.sm90.config import PANEL_COLUMNS, PANEL_ROWS, Products, Store, WgmmaConfig, slab_length
from tilemm.plan.epilogues import add_finishes, reserve_partials
from tilemm.plan.launch import Draft, Launch
from tilemm.plan.parameters import Packer, TensorMap, TileOrder, divisor
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.schedules import Choice, Cluster, Traits
from tilemm.plan.split_k import add_in_slices
from tilemm.plan.tensors import Tensor

_STAYS_IN_L2 = 12 << 20  # bytes: a line is held in both halves of L2, and other data streams past it
_BOX_CLOCKS, _ROW_CLOCKS, _OUTSIDE_ROW_CLOCKS = 60, 2, 6.5  # of the copy engine, roughly
ENOUGH_STAGES = 12  # to cover the latency of memory, even with the smallest tiles


def inbox_bytes(choice: Choice, config: WgmmaConfig) -> int:
    """The ring must hold the partial sums that a block receives: see cuda/wgmma_partials.cuh."""
    tiling = choice.tiling
    warps = ceil_div(tiling.warps, choice.slices) * choice.slices
    return warps * WARP_SIZE * config.sum_registers * 4 if choice.cluster is Cluster.SUM else 0


def add_wgmma(draft: Draft, problem: Problem, choice: Choice, why: str) -> None:
    """The operands must be staged already."""

    def add_main(main: Problem) -> None:
        _add_main(draft, main.transposed() if choice.swap else main, choice, why)

    if choice.through_workspace:
        add_in_slices(draft, problem, choice.slices, add_main)
    else:
        add_main(problem)


def _add_main(draft: Draft, problem: Problem, choice: Choice, why: str) -> None:
    target, traits = draft.target, Traits.of(problem)
    span = problem.method.span(max(product.k for product in problem.products) // choice.slices)
    config = replace(traits.config(choice.tiling, target, choice.stages), span=span)
    resident, tile = choice.resident_clusters(target), choice.cluster_tile(config)
    order = TileOrder.covering(problem.batch, problem.m, problem.n, tile, _band(problem, tile, resident))
    clusters = order.count if choice.cluster is Cluster.SUM else min(order.count, resident)

    useful_stages = max(2, tile_blocks(problem, choice, config) * ceil_div(order.count, clusters))
    stages = choice.stages or min(config.stages_within(target.shared_bytes), useful_stages, ENOUGH_STAGES)
    shared_bytes = config.fixed_bytes + max(stages * config.stage_bytes, inbox_bytes(choice, config))

    partials = reserve_partials(draft, problem, config.part)
    packer = Packer()
    _pack_maps(packer, problem, choice, config)
    _pack_schedule(packer, problem, choice, config, stages, one_wave=order.count == clusters)
    packer.words(problem.m, problem.n).tile_order(order).epilogue(traits.epilogue, problem, partials)

    notes = [f"tile {choice.tiling}", f"{stages} stages"]
    notes += [f"{config.store.name.lower()} stores"] * bool(problem.results)
    notes += [f"products {config.products.name.lower().replace('_', ' ')}"] * (config.products.count > 1)
    notes += ["operands swapped"] * choice.swap + [f"K in {choice.slices} slices"] * (choice.slices > 1)
    notes += [f"pairs {choice.cluster.value}"] * (choice.cluster in (Cluster.SHARE_A, Cluster.SHARE_B))
    kernel, size = Kernel(config, traits.epilogue, target.generation), choice.cluster_size
    description = f"{problem}, {', '.join(notes)}\n   why: {why}"
    draft.launches.append(Launch(kernel, clusters * size, packer.finish(), description, shared_bytes, size))
    add_finishes(draft, problem, config.part, partials)


def _pack_maps(packer: Packer, problem: Problem, choice: Choice, config: WgmmaConfig) -> None:
    (a_box, b_box), planes = boxes(problem, choice, config), config.method.planes
    for a, _, k in problem.products[: config.products.loops]:
        packer.tensor_map(_operand_map(a, problem.batch, problem.m, k * planes, a_box, config.a_k_major))
    for _, b, k in problem.products:
        packer.tensor_map(_operand_map(b, problem.batch, problem.b_rows, k * planes, b_box, config.b_k_major))
    for number in range(max(1, len(problem.results))):
        by_tma = config.store is Store.TMA and config.panelled_results >> number & 1
        packer.tensor_map(_result_map(problem, problem.results[number]) if by_tma else None)


def _pack_schedule(
    packer: Packer, problem: Problem, choice: Choice, config: WgmmaConfig, stages: int, one_wave: bool
) -> None:
    words: list[int] = []
    sides = zip((Cluster.SHARE_A, Cluster.SHARE_B), operand_bytes(problem), boxes(problem, choice, config), strict=True)
    for side, (sharing, size, box) in enumerate(sides):
        # When all tiles run at once, each part of an operand is needed for one moment only.
        words += [choice.cluster is sharing, one_wave and size > _STAYS_IN_L2]
        for product in (problem.products[0], problem.products[-1]):
            words += [stride != 0 for stride in (product.a, product.b)[side].strides[:2]]
        words += divisor(box)
    k_blocks = _loop_blocks(problem, config)
    words += [*divisor(stages), choice.slices, *divmod(k_blocks[0], choice.slices)]
    packer.words(*words, *divisor(choice.slices if choice.cluster is Cluster.SUM else 1), k_blocks[-1])


def _loop_blocks(problem: Problem, config: WgmmaConfig) -> list[int]:
    """The k-blocks of each of a tile's main loops."""
    return [ceil_div(product.k, config.method.line) for product in problem.products[: config.products.loops]]


def tile_blocks(problem: Problem, choice: Choice, config: WgmmaConfig) -> int:
    """The k-blocks that one block loads for one tile."""
    return ceil_div(sum(_loop_blocks(problem, config)), choice.slices) * config.method.terms


def operand_bytes(problem: Problem) -> tuple[int, int]:
    def size(operand: Tensor, rows: int, depth: int) -> int:
        batches = math.prod(operand.own_batch(problem.batch))
        return batches * rows * depth * problem.method.planes * operand.dtype.size

    return (
        sum(size(a, problem.m, k) for a, _, k in problem.products[: 1 if problem.shares_a else 2]),
        sum(size(b, problem.b_rows, k) for _, b, k in problem.products),
    )


def _band(problem: Problem, tile: tuple[int, int], resident: int) -> int:
    """The height, in tiles, of a band of the tile order."""
    size = problem.method.size * problem.method.planes
    b_line = sum(product.k for product in problem.products) * (1 + problem.interleaved) * size
    a_line = problem.k * size if problem.shares_a else b_line
    # At this height the tiles that run together cover a square, and so need the least of the operands.
    square = max(1, round(math.sqrt(resident * tile[1] * b_line / (tile[0] * a_line))))
    if problem.n * b_line <= _STAYS_IN_L2:
        return min(square, 3)  # B is never read twice anyway, and flat bands write longer runs of the result
    return max(square, min(_STAYS_IN_L2 // (tile[0] * a_line), resident // 4))


def b_array_rows(config: WgmmaConfig) -> int:
    """The rows that a stage holds of each array of B."""
    return config.loop_n if config.products is Products.INTERLEAVED else config.tile_n


def boxes(problem: Problem, choice: Choice, config: WgmmaConfig) -> tuple[int, int]:
    """The rows of a TMA box of A, and of B."""
    a, b = slab_length(choice.tiling.m, config.method.a), slab_length(config.loop_n, config.method.b)
    if config.a_k_major:
        a = _box_rows(problem.m, choice.tiling.m, choice.cluster is Cluster.SHARE_A)
    if config.b_k_major:
        # A pair can share two stacked arrays by taking one each.
        split = choice.cluster is Cluster.SHARE_B and config.products is not Products.STACKED
        b = _box_rows(problem.b_rows, b_array_rows(config), split)
    return a, b


@lru_cache(maxsize=4096)
def _box_rows(rows: int, tile_rows: int, shared: bool) -> int:
    """Large boxes are quicker to issue, and small ones overhang the matrix less."""
    if rows <= tile_rows and not shared:
        return rows

    def slowest_tile(box: int) -> float:
        def clocks(covered: int) -> float:
            count = ceil_div(covered, box)
            own = ceil_div(count, 1 + shared)
            return own * (_BOX_CLOCKS + _ROW_CLOCKS * box) + (_OUTSIDE_ROW_CLOCKS - _ROW_CLOCKS) * (
                count * box - covered
            )

        return max(clocks(min(rows, tile_rows)), clocks(rows % tile_rows))

    return min((box for box in range(tile_rows, 0, -8) if tile_rows % box == 0), key=slowest_tile)


def _operand_map(operand: Tensor, batch: tuple[int, int], rows: int, depth: int, box: int, k_major: bool) -> TensorMap:
    line = LINE_BYTES // operand.dtype.size
    if k_major:
        return replace(TensorMap.of(operand, batch, rows, depth, (line, box)), rounds_to_tf32=operand.dtype is FLOAT32)
    return TensorMap.of(operand.transposed(), batch, depth, rows, (box, line))


def _result_map(problem: Problem, result: Tensor) -> TensorMap:
    return TensorMap.of(
        result, problem.batch, problem.m, problem.n, (slab_length(PANEL_COLUMNS, result.dtype), PANEL_ROWS)
    )
