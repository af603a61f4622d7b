"""How much a launch reads, and the choices that spare L2 and memory: the order of its tiles, and its look ahead."""

from __future__ import annotations

import math

from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.plan.codings import code_bytes
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.heads import head_by_head
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.tensors import Tensor

STAYS_IN_L2 = 12 << 20  # bytes: a line is held in both halves of L2, and other data passes through
_FLAT_BAND = 3  # rows of tiles
_FEWEST_COLUMNS = 4  # of tiles that run together, so that a row of A serves several
_WORTH_OVERLAPPING = 1 << 20  # bytes of an operand
_LEAST_AHEAD, _MOST_AHEAD, _BLOCKS_FOR_ONE_AHEAD = 4, 8, 6  # k-blocks
_BOUND_BY_MEMORY_UP_TO = 256  # rows or columns


def loop_blocks(problem: Problem, config: WgmmaConfig) -> list[int]:
    """The k-blocks of each of a tile's main loops."""
    blocks = [ceil_div(product.k, config.block_k) for product in problem.products]
    return [sum(blocks)] if problem.joined else blocks[: config.products.loops]


def tile_blocks(problem: Problem, schedule: Schedule, config: WgmmaConfig) -> int:
    """The k-blocks that one block loads for one tile."""
    return ceil_div(sum(loop_blocks(problem, config)), schedule.split_k.splits) * config.method.terms


def operand_bytes(problem: Problem) -> tuple[int, int]:
    problem = head_by_head(problem)

    def size(operand: Tensor, rows: int, depth: int) -> int:
        batches = math.prod(operand.own_batch(problem.operand_batch))
        row_bytes = code_bytes(operand, depth) if operand.coding else depth * operand.dtype.size
        return batches * rows * row_bytes * problem.method.planes

    return (
        sum(size(a, problem.m, k) for a, _, k in problem.products[: 1 if problem.shares_a else None]),
        sum(size(b, problem.b_rows, k) for _, b, k in problem.products),
    )


def one_wave_runs_across(problem: Problem) -> bool:
    """Whether neighbouring blocks share A, and not B. Their requests are merged on the way to L2."""
    if problem.groups or problem.mirrors or problem.is_coded:
        return False
    a_bytes, b_bytes = operand_bytes(problem)
    return a_bytes > b_bytes


def band_height(problem: Problem, tile: tuple[int, int], resident: int) -> int:
    """In tiles, of a band of the tile order."""
    size = problem.method.size * problem.method.planes
    b_line = sum(product.k for product in problem.products) * problem.spread * size
    a_line = problem.k * size if problem.shares_a else b_line
    # At this height the tiles that run together cover a square, and so need the least of the operands.
    square = max(1, round(math.sqrt(resident * tile[1] * b_line / (tile[0] * a_line))))
    if problem.heads * problem.n * b_line <= STAYS_IN_L2:
        return min(square, _FLAT_BAND)  # B is never read twice anyway, and flat bands write longer runs of the result
    return max(square, min(STAYS_IN_L2 // (tile[0] * a_line), resident // _FEWEST_COLUMNS))


def holds_next_back(problem: Problem) -> bool:
    """For a single wave. The next launch then finds the SMs free together, and memory too for its own look ahead.

    The launch that adds splits is not held back. That was measured to cost up to a third, where blocks share operands
    without multicast.
    """
    return _reads_much(problem) and not problem.split_k.through_workspace


def _reads_much(problem: Problem) -> bool:
    return max(operand_bytes(problem)) >= _WORTH_OVERLAPPING and not problem.groups


def blocks_ahead(problem: Problem, k_blocks: int) -> int:
    """The k-blocks that a single wave brings to L2 before it may start. Elsewhere asking for them only delays it."""
    if not _reads_much(problem) or min(problem.m, problem.n) > _BOUND_BY_MEMORY_UP_TO:
        return 0
    return min(max(k_blocks // _BLOCKS_FOR_ONE_AHEAD, _LEAST_AHEAD), _MOST_AHEAD)
