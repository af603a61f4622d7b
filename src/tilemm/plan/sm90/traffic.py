"""How much a launch reads, and the choices that spare L2 and memory: the order of its tiles, and its look ahead."""

from __future__ import annotations

import itertools
import math

from tilemm.ir.dtypes import Kind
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
_WORK_IN_STEP, _MOST_STRETCHES = 128 * 256 * 1024, 1024  # the first takes about 0.7 ms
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


def stretches(problem: Problem, tiles: int, resident: int, tile_work: int) -> list[range]:
    """The tiles of each launch. `tile_work` is a tile's area times its k-blocks.

    Over a few milliseconds the SMs drift apart, and each reads from memory what they could have shared in L2. That
    takes power from the tensor cores. A new launch starts them together again.
    """
    waves = tiles // resident
    count = min(round(waves * tile_work / _WORK_IN_STEP), waves, _MOST_STRETCHES)
    if count < 2 or problem.groups or problem.method.planes > 1 or sum(operand_bytes(problem)) <= 2 * STAYS_IN_L2:
        return [range(tiles)]
    starts = [number * waves // count * resident for number in range(count)]
    return list(itertools.starmap(range, itertools.pairwise([*starts, tiles])))


def alternates(problem: Problem, batch_invariant: bool) -> bool:
    """Whether every second wave takes K backwards. Equal rows can then differ in their last bits."""
    method = problem.method
    if problem.groups or problem.is_coded or method.planes > 1 or min(operand_bytes(problem)) <= STAYS_IN_L2:
        return False
    is_compared = problem.mergings or problem.fixed_order or problem.formula.sieves
    return method.a.kind is Kind.INTEGER or not (batch_invariant or is_compared)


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
