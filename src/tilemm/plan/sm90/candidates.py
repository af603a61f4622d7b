"""Lists the schedules with which the Hopper kernel can run a problem."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import Kind
from tilemm.kernels.epilogue.generator import Role
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div
from tilemm.kernels.sm90.config import (
    GROUP_ROWS,
    MAX_ACCUMULATOR_REGISTERS,
    MAX_STAGES,
    PANEL_COLUMNS,
    Products,
    Tiling,
    WgmmaConfig,
)
from tilemm.options import Config
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.launch import refusal, shared_memory_limit
from tilemm.plan.problem import NO_SPLIT, Problem, SplitK
from tilemm.plan.sm90.heads import side_by_side, suits
from tilemm.plan.sm90.launches import inbox_bytes, operand_bytes
from tilemm.plan.sm90.schedules import Multicast, Schedule, Traits
from tilemm.plan.split_k import most_splits, partials_problem
from tilemm.plan.target import Target
from tilemm.plan.triangles import can_tile, mirrored

Tilings = tuple[Tiling, ...]

TILINGS: Tilings = (
    *(Tiling(128, n, 2) for n in (256, 224, 192, 160, 128, 96, 64)),
    *(Tiling(256, n, 2) for n in (192, 128)),
    *(Tiling(128, n, 2, ping_pong=True) for n in (208, 192, 160, 128)),
    *(Tiling(64, n, 2, ping_pong=True) for n in (256, 128)),
    *(Tiling(64, n, 1) for n in (128, 64, 32, 16)),
)
DECODING_TILINGS: Tilings = (
    *(Tiling(128, n, 2) for n in (256, 192, 128, 64, 32, 16, 8)),
    *(Tiling(64, n, 1) for n in (128, 64, 32, 16, 8)),
)
_SWAP_UP_TO = 96  # rows. With more, a tile of 64 or 128 wastes little.
_UNEVEN_GROUPS = 2  # a large group's size, over the mean
_SCALE_BLOCK = 128
_L2_BYTES = 50 << 20
_LARGE_TRIANGLE = 2048  # rows, which fill the device with tiles of 128
_LARGE_CLUSTER_SHARE = 0.91  # of the SMs: a cluster must fit one GPC, and their sizes differ
_INVARIANT_COLUMNS = 128  # the width that the most tilings have
_PINNED_ROWS, _WIDEST_WGMMA = (64, 128, 192, 256), 256
_NARROW_COLUMNS = 32  # a tile is never too wide up to here, and an integer wgmma can have any multiple of 8
_FEWEST_GATHERED = 16  # rows: eight for each of the loader's warps
_FEWEST_STAGES = 3  # that are worth choosing. A pinned tile can have 2.
_CLUSTER_SPLITS = 2, 4, 8  # clusters of 3 or 6 gain nothing
_LEAST_K_BLOCKS_IN_CLUSTER, _LEAST_K_BLOCKS_IN_WORKSPACE = 2, 4  # of one split, to pay for adding it

# What the epilogue needs of a thread's registers, fitted to the assembler's reports so that nothing spills.
_ALWAYS_FITS = 32  # registers of accumulators
_WORKING_REGISTERS = 12  # addresses and loop state
_PANEL_REGISTERS = {1: 16, 2: 16, 4: 32, 8: 96}  # a panel of one result on its way out, by its element's bytes
_WIDE_ACCUMULATOR_PANEL = 32  # the same for 8 bytes, where the accumulators have that width already
_ELEMENT_INPUT, _FETCHED_INPUT = 24, 14  # for each register of an input's element: its loads are in flight together
_ALL_FETCHED_INPUTS = 48  # shared memory is near, so the assembler does not start more loads than this
_CALL_REGISTERS = 96  # that outlined maths may overwrite
_INSTRUCTIONS_A_REGISTER = 4
_SEPARATING_REGISTERS = 16  # for the shuffles that separate interleaved products
_COLUMN_STATES = 20  # of a reduction down columns: a panel's 16, and those in flight


class Candidate(NamedTuple):
    schedule: Schedule
    problem: Problem  # as the main kernel sees it, but for the splits of K
    traits: Traits
    config: WgmmaConfig


class _Tile(NamedTuple):
    """What is known of a tiling whatever the problem's sizes."""

    config: WgmmaConfig
    broken_limit: str | None
    missing_registers: int
    cluster_splits: tuple[SplitK, ...]  # whose partial sums fit its stages


def candidates(problem: Problem, target: Target, pinned: Config, batch_invariant: bool) -> list[Candidate]:
    """Never empty: a pinned tile that cannot run is refused."""
    # A batch-invariant reduction must cut a row into the same parts whatever M is.
    fixed_parts = batch_invariant and bool(problem.mergings)
    tilings = _tilings_of(pinned, target, problem.method.line) if pinned.tile else TILINGS
    if problem.method.decodes:
        tilings = tuple(one for one in DECODING_TILINGS if one.m == 2 * GROUP_ROWS or not fixed_parts)
    elif fixed_parts and not pinned.tile:
        tilings = tuple(tiling for tiling in tilings if tiling.n == _INVARIANT_COLUMNS)
    may_split = not batch_invariant and not problem.fixed_order and not problem.joined and not problem.groups
    may_swap = (
        problem.m <= _SWAP_UP_TO
        and problem.m < problem.n
        and not (pinned.tile or fixed_parts or problem.interleaved or problem.groups)
    )
    if problem.formula.row_reductions:
        columns = problem.n * problem.spread * (1 if problem.joined else len(problem.products))
        tilings, may_split, may_swap = tuple(tiling for tiling in tilings if tiling.n >= columns), False, False

    found: dict[int, list[Candidate]] = {}  # by the registers that they lack
    limit = None
    forms = list(_forms(problem, tilings, may_swap, may_split))
    if not batch_invariant and (triangle := mirrored(problem)):
        forms.append((triangle, False, False, tilings))
    for seen, swap, through_workspace, own_tilings in forms:
        traits, workspace_splits = Traits.of(seen), most_splits(problem) if through_workspace else 0
        typical = evenly_grouped(seen)
        for tile in _tiles(traits, own_tilings, target, pinned):
            config = tile.config
            if tile.broken_limit:  # that of the pinned tile is told, or else that of the smallest
                limit = limit if pinned.tile and limit else tile.broken_limit
            elif pinned.tile or not _is_wasteful(config, typical, swap, fixed_parts):
                for multicast, split_k in _clusters(typical, tile, target, workspace_splits, may_split):
                    schedule = Schedule(config.tiling, swap, multicast, split_k, pinned.stages, config.triangular)
                    found.setdefault(tile.missing_registers, []).append(Candidate(schedule, seen, traits, config))
    if not found:
        raise refusal(pinned, "wgmma", target, limit or "no tile suits it")
    return found[min(found)]


@lru_cache(maxsize=256)
def _tiles(traits: Traits, tilings: Tilings, target: Target, pinned: Config) -> list[_Tile]:
    tiles = []
    for tiling in tilings:
        config = traits.config(tiling, target, pinned.stages)
        missing = 0 if pinned.tile else max(0, -spare_registers(config, traits))
        splits = [SplitK(count, in_cluster=True) for count in _CLUSTER_SPLITS if tiling.splits_in_cluster]
        room = target.shared_bytes - config.fixed_bytes
        fitting = tuple(split_k for split_k in splits if inbox_bytes(split_k, config) <= room)
        tiles.append(_Tile(config, _broken_limit(config, traits, target, pinned), missing, fitting))
    return tiles


def _forms(
    problem: Problem, tilings: Tilings, may_swap: bool, may_split: bool
) -> Iterator[tuple[Problem, bool, bool, Tilings]]:
    """Each problem that the main kernel could run: whether it is swapped, whether it writes partial sums, its tiles."""
    if problem.method.decodes:
        yield problem.transposed(), True, False, tilings
        return
    if wide := side_by_side(problem):
        across_heads = tuple(tiling for tiling in tilings if suits(tiling, wide))
        yield wide, False, False, across_heads
        yield problem, False, False, tuple(tiling for tiling in tilings if tiling not in across_heads)
    else:
        yield problem, False, False, tilings
    partials = [partials_problem(problem, NO_SPLIT)] if may_split and most_splits(problem) > 1 else []
    yield from ((seen, False, True, tilings) for seen in partials)
    if may_swap:
        yield from ((seen.transposed(), True, seen is not problem, tilings) for seen in (problem, *partials))


def _tilings_of(pinned: Config, target: Target, line: int) -> Tilings:
    assert pinned.tile
    m, n, k = pinned.tile
    if m not in _PINNED_ROWS or n % 8 or n > _WIDEST_WGMMA or k != line:
        limit = f"its tile's M must be 64, 128, 192 or 256, its N a multiple of 8 up to 256, and its K {line} here"
        raise refusal(pinned, "wgmma", target, limit)
    return Tiling(m, n, 1 if m % (2 * GROUP_ROWS) else 2), Tiling(m, n, 2, ping_pong=True)


def _broken_limit(config: WgmmaConfig, traits: Traits, target: Target, pinned: Config) -> str | None:
    tiling = config.tiling
    if config.loop_registers > MAX_ACCUMULATOR_REGISTERS:
        return f"its accumulators take {config.loop_registers} registers, and the limit is {MAX_ACCUMULATOR_REGISTERS}"
    if config.triangular and not can_tile((tiling.m, config.tile_n)):
        return "its tile's sides must be powers of two for a triangle"
    if config.gathered_side == 1 and config.loop_n < _FEWEST_GATHERED:
        return f"its tile's N must be at least {_FEWEST_GATHERED} where B is gathered"
    if tiling.ping_pong and config.method.promotes:
        return "these types need both consumers at each tile"
    if config.method.a.kind is Kind.INTEGER and config.loop_n > _NARROW_COLUMNS and config.loop_n % 16:
        return f"its tile's N must be a multiple of {16 * config.products.loops} for integers"
    if config.tile_n % 8:
        return "its tile's N must be a multiple of 16 where two products share it"
    if any(config.tile_n * dtype.size % VECTOR_BYTES for dtype in traits.moved_by_tma(config)):
        return f"its tile's N must be a multiple of {16 * config.products.count} where TMA moves single bytes"
    if not config.b_k_major and config.loop_n % 32:
        return f"its tile's N must be a multiple of {32 * config.products.loops} where B is not contiguous along K"
    if pinned.stages and not 2 <= pinned.stages <= MAX_STAGES:
        return f"it needs from 2 to {MAX_STAGES} stages"
    stages = pinned.stages or (2 if pinned.tile else _FEWEST_STAGES)
    return shared_memory_limit(config.fixed_bytes + stages * config.stage_bytes, target)


def spare_registers(config: WgmmaConfig, traits: Traits) -> int:
    """An estimate, on the safe side. Below zero the epilogue would spill."""
    tiling, epilogue, panels = config.tiling, traits.epilogue, ceil_div(config.tile_n, PANEL_COLUMNS)
    if config.accumulator_registers <= _ALWAYS_FITS:
        return 0
    registers = config.accumulator_registers + _WORKING_REGISTERS
    for size in (output.dtype.size for output in set(epilogue.formula.outputs)):  # a mirror often has the same values
        registers += (
            _WIDE_ACCUMULATOR_PANEL if size == config.method.accumulator_type.size == 8 else _PANEL_REGISTERS[size]
        )
    registers += _ELEMENT_INPUT * epilogue.registers(Role.ELEMENT)
    registers += min(_FETCHED_INPUT * epilogue.registers(Role.FETCHED), _ALL_FETCHED_INPUTS)
    registers += epilogue.cost // _INSTRUCTIONS_A_REGISTER
    if epilogue.outlined:
        registers += _CALL_REGISTERS
    if config.products is Products.INTERLEAVED:
        registers += _SEPARATING_REGISTERS
    for reducer in epilogue.reductions:
        registers += (2 * tiling.strips + 1 if reducer.across else _COLUMN_STATES) * reducer.state_bytes // 4
    registers += sum(2 * (reducer.state_bytes // 4 + 1) for reducer in epilogue.row_reductions)
    held = 2 * tiling.strips * epilogue.registers(Role.ROW) + 2 * panels * epilogue.registers(Role.COLUMN)
    in_main_loop = (
        config.loop_registers + 2 * _WORKING_REGISTERS + held
        if config.loop_registers > config.accumulator_registers
        else 0
    )
    return config.registers - max(registers + held, in_main_loop)


def _is_wasteful(config: WgmmaConfig, problem: Problem, swap: bool, fixed_n: bool) -> bool:
    """Whether a tile of half the size, or of a head's width, would do as well. The smallest ones are always kept."""
    m, n = config.tiling.m, config.tile_n
    if config.method.decodes:
        return n > _FEWEST_GATHERED and n >= 2 * problem.n * (_UNEVEN_GROUPS if config.ragged is Ragged.COLUMNS else 1)
    if config.triangular and problem.m >= _LARGE_TRIANGLE and min(m, config.tiling.n) == GROUP_ROWS:
        return True
    if all(config.method.codings) and config.rows_sharing_scales % _SCALE_BLOCK == 0 and _SCALE_BLOCK % n:
        return True  # it would need a scale for each column
    if swap and not problem.n <= n <= _SWAP_UP_TO:
        return True
    if config.tiling.ping_pong and n % PANEL_COLUMNS and problem.results and problem.mergings:
        return True  # such an epilogue sets the pace, and takes as long for a narrower last panel as for a whole one
    too_wide = n >= 2 * problem.n or (problem.n % PANEL_COLUMNS == 0 and n > problem.n and problem.heads > 1)
    return (m > GROUP_ROWS and m >= 2 * problem.m) or (n > _NARROW_COLUMNS and too_wide and not fixed_n)


def _clusters(
    problem: Problem, tile: _Tile, target: Target, workspace_splits: int, may_split: bool
) -> list[tuple[Multicast, SplitK]]:
    """`workspace_splits` is the most that fit, or 0 if the problem does not go through the workspace."""
    config, tiling = tile.config, tile.config.tiling
    down, across = ceil_div(problem.m, tiling.m), ceil_div(problem.n, config.tile_n)
    multicasts = [Multicast.NONE]
    is_square = problem.mirrors and tiling.m == config.tile_n  # either would do, and A is a little faster
    if down > 1 and config.gathered_side != 1 and not is_square:
        multicasts.append(Multicast.B)
    if across > 1 and config.gathered_side != 0:
        multicasts.append(Multicast.A)
    if config.method.decodes:  # the codes are small, and ragged columns have no neighbours
        multicasts = multicasts[: 2 if Multicast.B in multicasts and config.ragged is Ragged.NONE else 1]
    k_blocks = min(ceil_div(product.k, config.block_k) for product in problem.products)
    share = 0.5 + 0.5 / max(down, across) if problem.mirrors else 1
    room = target.sms / (problem.batches * down * across * share)  # how many splits would run at once

    is_a_long_triangle = problem.mirrors and operand_bytes(problem)[0] > _L2_BYTES
    if (config.method.planes > 1 or is_a_long_triangle) and room < 2 and len(multicasts) > 1:
        # L2 is the limit for these, and the cost model was not fitted to them.
        multicasts.remove(Multicast.NONE)

    if workspace_splits:
        splits = min(int(room), k_blocks // _LEAST_K_BLOCKS_IN_WORKSPACE, workspace_splits)
        return [(multicast, SplitK(splits)) for multicast in multicasts] if splits > 1 and not tiling.ping_pong else []
    found = [(multicast, NO_SPLIT) for multicast in multicasts]
    for split_k in tile.cluster_splits if may_split else ():
        splits = split_k.splits
        if splits <= min(room * (_LARGE_CLUSTER_SHARE if splits > 2 else 1), k_blocks // _LEAST_K_BLOCKS_IN_CLUSTER):
            found.append((Multicast.NONE, split_k))
    return found
