"""Plans rungs 1 to 4, which all give each block one tile and read their operands through pointers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilemm.kernels.epilogue.generator import Epilogue, Role
from tilemm.kernels.kernel import CHUNK_BYTES, Kernel, ceil_div
from tilemm.kernels.mma.config import MmaConfig, depths, largest_warp_tile
from tilemm.kernels.simt.config import NaiveConfig, Operand, RegisterConfig, SharedConfig
from tilemm.options import Config, Options
from tilemm.plan.epilogues import add_finishes, epilogue_for, reserve_partials
from tilemm.plan.launch import Draft, Launch, refusal, shared_memory_limit
from tilemm.plan.operands import majors
from tilemm.plan.parameters import Packer, TileOrder
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.split_k import add_in_slices, most_slices
from tilemm.plan.target import Target
from tilemm.plan.tensors import Tensor

Tile = tuple[int, int, int]


def add_naive(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    epilogue, operands = epilogue_for(problem), (Operand(problem.a.dtype), Operand(problem.b.dtype))
    config = NaiveConfig(pinned.tile or (8, 32, 1), *operands, problem.formula.sum_types[0], epilogue.state_bytes)
    _add(draft, problem, config, epilogue, pinned, 1, why)


def add_shared(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    epilogue, (a, b) = epilogue_for(problem), (replace(operand, wide=False) for operand in _operands(problem))
    config = SharedConfig(pinned.tile or (32, 32, 32), a, b, problem.formula.sum_types[0], epilogue.state_bytes)
    _add(draft, problem, config, epilogue, pinned, 1, why)


def slice_length(problem: Problem, family: str, target: Target, options: Options) -> int:
    """For `register` and `mma`: the K of each slice, where the tiles alone would leave the device idle. Otherwise 0."""
    # A rung that is asked for by name runs as one plain kernel.
    if (
        family not in ("register", "mma")
        or options.kernel != Config()
        or options.batch_invariant
        or problem.fixed_order
    ):
        return 0
    # The blocks that keep an SM busy, and the least k that is worth one.
    blocks, unit = (4, 32) if family == "register" else (2, 2 * problem.method.line)
    slices = min(blocks * target.sms // tile_count(problem, (64, 64, 0)), problem.k // unit, most_slices(problem))
    return ceil_div(problem.k, slices * unit) * unit if slices > 1 and problem.k >= 4 * unit else 0


def add_sliced(draft: Draft, problem: Problem, length: int, add: Callable[..., None], pinned: Config, why: str) -> None:
    def add_main(partial: Problem) -> None:
        a, b = (replace(x, strides=(length * x.column_stride, *x.strides[1:])) for x in (partial.a, partial.b))
        add(draft, replace(partial, products=(Operands(a, b, partial.k),), slice_k=length), pinned, why)

    add_in_slices(draft, problem, ceil_div(problem.k, length), add_main)


def add_register(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    epilogue = epilogue_for(problem, width=4)
    plain = epilogue.products == 1 and not epilogue.reductions and not epilogue.outlined
    light = plain and epilogue.registers(*Role) <= 4
    tiles = [(128, 128, 8), (64, 128, 8), (64, 64, 8)] if problem.m > 32 else [(32, 64, 8)]
    tile = pinned.tile or _largest_that_fills(problem, draft.target, tiles)
    config = RegisterConfig(tile, *_operands(problem), problem.formula.sum_types[0], light_epilogue=light)
    _add(draft, problem, config, epilogue, pinned, 2, why)


def add_mma(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    """The operands must be staged already."""
    target, method, epilogue = draft.target, problem.method, epilogue_for(problem, width=2)
    span = method.span(problem.slice_k or max(product.k for product in problem.products))
    sizes = [(128, 128), (64, 128), (64, 64), (32, 64)]
    wide_sums = largest_warp_tile(method) != (64, 64)
    if largest_warp_tile(method)[0] < 64:
        sizes = sizes[1:]
    if epilogue.outlined or epilogue.registers(*Role) > 6:
        sizes = sizes[-2:]
    elif len(problem.products) > 1 or len(epilogue.reductions) > 1 or span:
        sizes = sizes[-2:] if wide_sums else sizes[1:]
    elif target.shared_bytes > 128 << 10 and not wide_sums:
        sizes.insert(0, (128, 256))
    if draft.batch_invariant and epilogue.reductions:  # a row must be cut into the same parts whatever M is
        sizes = [size for size in sizes if min(size[1], 128) == min(sizes[0][1], 128)]
    tile = pinned.tile or _largest_that_fills(problem, target, [(*size, depths(method)[0]) for size in sizes])
    config = MmaConfig(tile, 2, method, *majors(problem), problem.interleaved, span)
    if target.generation >= 80:
        # Half of the shared memory leaves room for a second block, whose main loop hides this one's epilogue.
        most = target.shared_bytes // config.stage_bytes
        stages = min(4, most, max(3, most // 2))
        config = replace(config, stages=pinned.stages or max(2, stages))
    _add(draft, problem, config, epilogue, pinned, config.stages, why)


def tile_count(problem: Problem, tile: Tile) -> int:
    return problem.batches * ceil_div(problem.m, tile[0]) * ceil_div(problem.b_rows, tile[1])


def _largest_that_fills(problem: Problem, target: Target, tiles: list[Tile]) -> Tile:
    """The first tile that gives every SM work, and is not half empty."""
    for tile in tiles:
        if tile_count(problem, tile) >= target.sms and 2 * problem.m > tile[0] and 2 * problem.b_rows > tile[1]:
            return tile
    return tiles[-1]


def _operands(problem: Problem) -> tuple[Operand, Operand]:
    def is_wide(tensor: Tensor, rows: int, depth: int, k_major: bool) -> bool:
        lines, length = (tensor, depth) if k_major else (tensor.transposed(), rows)
        return length % 4 == 0 and lines.has_aligned_rows(length, min(4 * tensor.dtype.size, CHUNK_BYTES))

    a_k_major, b_k_major = majors(problem)
    return (
        Operand(problem.a.dtype, a_k_major, all(is_wide(a, problem.m, k, a_k_major) for a, _, k in problem.products)),
        Operand(problem.b.dtype, b_k_major, all(is_wide(b, problem.n, k, b_k_major) for _, b, k in problem.products)),
    )


def _add(
    draft: Draft,
    problem: Problem,
    config: NaiveConfig | MmaConfig,
    epilogue: Epilogue,
    pinned: Config,
    stages: int,
    why: str,
) -> None:
    limit = config.broken_limit() or shared_memory_limit(config.shared_bytes, draft.target)
    counted = f"{stages} stage{'s' * (stages > 1)}"
    if not limit and pinned.stages not in (None, stages):
        limit = f"it always has {counted} there"
    if limit:
        raise refusal(pinned, config.family, draft.target, limit)
    tile = config.tile[0], config.tile[1] // (1 + problem.interleaved)
    order = TileOrder.covering(problem.batch, problem.m, problem.n, tile)
    partials = reserve_partials(draft, problem, config.part)
    packer = Packer()
    for a, b, k in problem.products:
        packer.matrix(a).matrix(b).words(k, problem.slice_k)
    arguments = packer.words(problem.m, problem.n).tile_order(order).epilogue(epilogue, problem, partials).finish()
    sliced = f", K in slices of {problem.slice_k}" * bool(problem.slice_k)
    description = f"{problem}, tile {'x'.join(map(str, config.tile))}, {counted}{sliced}\n   why: {why}"
    kernel = Kernel(config, epilogue, draft.target.generation)
    draft.launches.append(Launch(kernel, order.count, arguments, description, config.shared_bytes))
    add_finishes(draft, problem, config.part, partials)
