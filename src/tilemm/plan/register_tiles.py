"""Chooses the register kernel's tile, and into how many splits it cuts K."""

from __future__ import annotations

from typing import NamedTuple

from tilemm.kernels.epilogue.description import Role
from tilemm.kernels.kernel import WARP_SIZE, ceil_div, round_up
from tilemm.plan.epilogues import epilogue_for
from tilemm.plan.operands import pointer_operands
from tilemm.plan.problem import Problem
from tilemm.plan.split_k import in_whole_units, most_splits
from tilemm.plan.target import Target
from tilemm.plan.tensors import RUN
from tilemm.plan.tiles import tile_count

SPLIT_UNIT = 16  # of k
_LEAN_INPUTS = 4  # registers for the epilogue's inputs. With more, a thread cannot keep to 128.
_FULL_WARPS = 8  # that keep an SM busy
# In the time of one multiplication on each of an SM's lanes.
_SECOND_LAUNCH, _A_SPLIT, _A_PARTIAL_SUM = 700, 50, 0.0042
_LANES, _SCHEDULERS = 128, 4  # of an SM
_IDLENESS_EXPONENT = 0.48  # with fewer warps than _FULL_WARPS, an SM's speed falls as this power of their number
_LONE_BLOCK = 1.16  # no other block's work hides its barriers
_WARPS_AN_SM = 4, 8, 12, 16  # to which splitting K may fill it
_MOST_SPREAD = 4  # blocks on an SM. More need the L1 cache, whose place the padding would take.


class RegisterTile(NamedTuple):
    rows: int
    columns: int
    thread_columns: int
    efficiency: float  # the share of the lanes' time that goes to multiplying, on an H100

    @property
    def warps(self) -> int:
        return self.rows * self.columns // (8 * self.thread_columns * WARP_SIZE)


_LARGEST, _WIDE_THREADS = RegisterTile(256, 128, 16, 0.775), RegisterTile(128, 128, 16, 0.76)
_TILES = RegisterTile(128, 128, 8, 0.745), RegisterTile(64, 64, 8, 0.64), RegisterTile(32, 64, 8, 0.56)


def is_light(problem: Problem) -> bool:
    """Whether its epilogue leaves the registers to the main loop."""
    epilogue = epilogue_for(problem, width=RUN)
    is_plain = epilogue.products == 1 and not epilogue.reductions and not epilogue.outlined
    return is_plain and epilogue.registers(*Role) <= _LEAN_INPUTS


def best_tile(problem: Problem, target: Target) -> RegisterTile:
    """For a problem that is split already, if it is to be."""
    tiles = _tiles(problem, problem.split_k.splits > 1)
    return min(tiles, key=lambda tile: _multiplying_time(problem, target, tile, problem.split_k.length or problem.k, 1))


def best_splits(problem: Problem, target: Target) -> int:
    most = min(most_splits(problem), problem.k // (2 * SPLIT_UNIT))
    ways: list[tuple[RegisterTile, int]] = []
    for tile in _tiles(problem, is_split=True):
        blocks = _blocks(problem, tile)
        filling = (min(most, target.sms * warps // (tile.warps * blocks)) for warps in _WARPS_AN_SM)
        ways += [(tile, splits) for splits in filling if splits > 1]
    ways.append((best_tile(problem, target), 1))
    _, fastest_splits = min(ways, key=lambda way: _time(problem, target, *way))
    return fastest_splits


def bytes_that_spread(blocks: int, target: Target) -> int:
    """The shared memory to ask for, so that no SM takes more than its share of a split's blocks.

    On Hopper a launch starts while the one before is ending, and the SMs that are free first would take all that fit.
    """
    share = ceil_div(blocks, target.sms)
    if target.generation < 90 or share > _MOST_SPREAD:
        return 0
    return target.shared_bytes // (share + 1)  # with the KiB that is reserved for each block, one more cannot fit


def _tiles(problem: Problem, is_split: bool) -> tuple[RegisterTile, ...]:
    """The first launch of a split has no epilogue."""
    operands = pointer_operands(problem)
    is_lean = problem.formula.accumulator_types[0].size == 4 and all(operand.wide for operand in operands)
    if not (is_lean and (is_split or is_light(problem))) or problem.pairing or problem.groups:
        return _TILES
    gains_from_size = not is_split and all(operand.k_major for operand in operands)
    return (_LARGEST, _WIDE_THREADS, *_TILES) if gains_from_size else (_WIDE_THREADS, *_TILES)


def _blocks(problem: Problem, tile: RegisterTile) -> int:
    return ceil_div(tile_count(problem, (tile.rows, tile.columns)), 2 if problem.mirrors else 1)


def _multiplying_time(problem: Problem, target: Target, tile: RegisterTile, depth: int, splits: int) -> float:
    blocks_an_sm = ceil_div(_blocks(problem, tile) * splits, target.sms)
    warps = round_up(blocks_an_sm * tile.warps, _SCHEDULERS)  # the busiest scheduler sets the pace
    busy = min(1, (warps / _FULL_WARPS) ** _IDLENESS_EXPONENT)
    if blocks_an_sm == 1 and tile.warps >= _SCHEDULERS and tile is not _LARGEST:
        busy /= _LONE_BLOCK
    return float(warps / tile.warps * tile.rows * tile.columns * depth / (_LANES * tile.efficiency * busy))


def _time(problem: Problem, target: Target, tile: RegisterTile, splits: int) -> float:
    split_k = in_whole_units(problem.k, splits, SPLIT_UNIT)
    splits, depth = split_k.splits, split_k.length
    adding = _SECOND_LAUNCH + splits * (_A_SPLIT + _A_PARTIAL_SUM * problem.batches * problem.m * problem.n)
    return _multiplying_time(problem, target, tile, depth, splits) + (adding if splits > 1 else 0)
