"""Plans rungs 1 to 4, which all give each block one tile and read their operands through pointers."""

from __future__ import annotations

from dataclasses import replace

from tilemm.kernels.epilogue import Epilogue, Role
from tilemm.kernels.kernel import CHUNK_BYTES, Kernel, ceil_div
from tilemm.kernels.mma import MmaConfig
from tilemm.kernels.scalar_rungs import NaiveConfig, Operand, RegisterConfig, SharedConfig
from tilemm.plan.arguments import Packer, TileOrder
from tilemm.plan.launch import Draft, Launch, refusal, shared_memory_limit
from tilemm.plan.options import Config
from tilemm.plan.passes import epilogue_for, is_k_major, with_aligned_operands
from tilemm.plan.problem import Problem, Tensor
from tilemm.plan.target import Target

Tile = tuple[int, int, int]


def add_naive(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    assert problem.formula.sum_type
    operands = Operand(problem.a.dtype), Operand(problem.b.dtype)
    config = NaiveConfig(pinned.tile or (8, 32, 1), *operands, problem.formula.sum_type)
    _add(draft, problem, config, epilogue_for(problem), pinned, 1, why)


def add_shared(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    assert problem.formula.sum_type
    a, b = (replace(operand, wide=False) for operand in _operands(problem))
    config = SharedConfig(pinned.tile or (32, 32, 32), a, b, problem.formula.sum_type)
    _add(draft, problem, config, epilogue_for(problem), pinned, 1, why)


def add_register(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    assert problem.formula.sum_type
    epilogue = epilogue_for(problem, store_width=4)
    light = not epilogue.outlined and epilogue.registers(*Role) <= 4
    tile = pinned.tile or _largest_that_fills(problem, draft.target, [(128, 128, 8), (64, 128, 8), (64, 64, 8)])
    _add(draft, problem, RegisterConfig(tile, *_operands(problem), problem.formula.sum_type, light), epilogue, pinned, 2, why)


def add_mma(draft: Draft, problem: Problem, pinned: Config, why: str) -> None:
    target = draft.target
    problem = with_aligned_operands(draft, problem)
    epilogue = epilogue_for(problem, store_width=2)
    tiles = [(128, 128, 32), (64, 128, 32), (64, 64, 32), (32, 64, 32)]
    if epilogue.outlined or epilogue.registers(*Role) > 6:
        tiles = tiles[2:]
    elif target.shared_bytes > 128 << 10:
        tiles.insert(0, (128, 256, 32))
    tile = pinned.tile or _largest_that_fills(problem, target, tiles)
    a, b = _operands(problem)
    config = MmaConfig(tile, 2, problem.a.dtype, a.k_major, b.k_major)
    if target.generation >= 80:
        # Half of the shared memory leaves room for a second block, whose main loop hides this one's epilogue.
        most = target.shared_bytes // config.stage_bytes
        stages = min(4, most, max(3, most // 2))
        config = replace(config, stages=pinned.stages or max(2, stages))
    _add(draft, problem, config, epilogue, pinned, config.stages, why)


def tile_count(problem: Problem, tile: Tile) -> int:
    return problem.batches * ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1])


def _largest_that_fills(problem: Problem, target: Target, tiles: list[Tile]) -> Tile:
    """The first tile that gives every SM work, and is not half empty."""
    for tile in tiles:
        if tile_count(problem, tile) >= target.sms and 2 * problem.m > tile[0] and 2 * problem.n > tile[1]:
            return tile
    return tiles[-1]


def _operands(problem: Problem) -> tuple[Operand, Operand]:
    def describe(tensor: Tensor, rows: int) -> Operand:
        k_major = is_k_major(tensor, rows, problem.k)
        lines, length = (tensor, problem.k) if k_major else (tensor.transposed(), rows)
        wide = length % 4 == 0 and lines.has_aligned_rows(length, min(4 * tensor.dtype.size, CHUNK_BYTES))
        return Operand(tensor.dtype, k_major, wide)

    return describe(problem.a, problem.m), describe(problem.b, problem.n)


def _add(
    draft: Draft, problem: Problem, config: NaiveConfig | MmaConfig, epilogue: Epilogue, pinned: Config, stages: int, why: str
) -> None:  # fmt: skip
    limit = config.broken_limit() or shared_memory_limit(config.shared_bytes, draft.target)
    if not limit and pinned.stages not in (None, stages):
        limit = f"it always has {stages} stage{'s' * (stages > 1)} there"
    if limit:
        raise refusal(pinned, config.family, draft.target, limit)
    order = TileOrder.covering(problem.batch, problem.m, problem.n, config.tile[:2])
    packer = Packer().matrix(problem.a).matrix(problem.b).words(problem.m, problem.n, problem.k)
    arguments = packer.tile_order(order).epilogue(epilogue, problem).finish()
    description = f"{problem}, tile {'x'.join(map(str, config.tile))}, {stages} stage{'s' * (stages > 1)}\n   why: {why}"
    kernel = Kernel(config, epilogue, draft.target.generation)
    draft.launches.append(Launch(kernel, order.count, arguments, description, config.shared_bytes))
