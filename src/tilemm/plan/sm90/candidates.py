"""Lists the schedules with which the Hopper kernel can run a problem."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tilemm.errors import OptionError
from tilemm.fusion.chain import Ragged
from tilemm.kernels.common.methods import Form
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.tiling import GROUP_ROWS, PANEL_COLUMNS, Tiling
from tilemm.options import Config
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.launch import refusal
from tilemm.plan.problem import NO_SPLIT, Problem, SplitK
from tilemm.plan.sm90.clusters import clusters, suits_multicast
from tilemm.plan.sm90.heads import side_by_side, suits
from tilemm.plan.sm90.last_wave import shared_wave
from tilemm.plan.sm90.limits import FEWEST_GATHERED, NARROW_COLUMNS, broken_limit, spare_registers
from tilemm.plan.sm90.schedules import Binary, Multicast, Schedule, Traits
from tilemm.plan.sm90.stages import inbox_bytes
from tilemm.plan.sm90.trimming import TRIMMED_TILINGS, best_width, can_trim
from tilemm.plan.split_k import most_splits, partials_problem
from tilemm.plan.target import Target
from tilemm.plan.triangles import mirrored

Tilings = tuple[Tiling, ...]

TILINGS: Tilings = (
    *(Tiling(128, n, 2) for n in (256, 224, 192, 160, 128, 96, 64)),
    *(Tiling(192, n, 3) for n in (192, 128)),
    *(Tiling(256, n, 2) for n in (192, 128)),
    *(Tiling(128, n, 2, ping_pong=True) for n in (208, 192, 176, 160, 128)),
    *(Tiling(64, n, 2, ping_pong=True) for n in (256, 128)),
    *(Tiling(64, n, 1) for n in (160, 128, 96, 80, 64, 32, 16, 8)),
)
DECODING_TILINGS: Tilings = (
    *(Tiling(128, n, 2) for n in (256, 192, 128, 64, 32, 16, 8)),
    *(Tiling(64, n, 1) for n in (128, 64, 32, 16, 8)),
)
_SWAP_UP_TO = 96  # rows. With more, a tile of 64 or 128 wastes little.
_UNEVEN_GROUPS = 2  # a large group's size, over the mean
_SCALE_BLOCK = 128
_LARGE_AREA = 128 * 128
_FLAWLESS = 0, False
_LEAST_SHARED_AREA, _LEAST_SHARED_BLOCKS = 128 * 128, 32  # of a tile, for sharing a last wave to pay
_LEAST_SAVED = 0.05  # of the time, for the same. Blocks that start late fall out of step, and share less in L2.
_LARGE_TRIANGLE = 2048  # rows, which fill the device with tiles of 128
_INVARIANT_COLUMNS = 128  # the width that the most tilings have
_PINNED_ROWS, _WIDEST_WGMMA = (64, 128, 192, 256), 256
_CLUSTER_SPLITS = 2, 4, 8  # clusters of 3 or 6 gain nothing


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


class Shortlist(NamedTuple):
    """Which schedules are listed."""

    menu: frozenset[Binary] | None = None  # None for every kernel
    skips_small_tiles: bool = False  # where the problem is large


EVERYTHING = Shortlist()


def candidates(
    problem: Problem, target: Target, pinned: Config, batch_invariant: bool, shortlist: Shortlist = EVERYTHING
) -> list[Candidate]:
    """Never empty: a menu that has nothing for it is passed over, and a pinned tile that cannot run is refused."""
    if menu := shortlist.menu:
        with suppress(OptionError):
            listed = _listed(problem, target, pinned, batch_invariant, {binary.tiling for binary in menu}, shortlist)
            if on_menu := [candidate for candidate in listed if candidate.schedule.binary in menu]:
                return on_menu
    return _listed(problem, target, pinned, batch_invariant, None, shortlist)


def _listed(
    problem: Problem,
    target: Target,
    pinned: Config,
    batch_invariant: bool,
    wanted: set[Tiling] | None,
    shortlist: Shortlist,
) -> list[Candidate]:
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

    # By the registers that they lack, and by whether a search would store every score. Only the best are listed.
    found: dict[tuple[int, bool], list[Candidate]] = {}
    limit = None
    is_large = shortlist.skips_small_tiles and not pinned.tile and _is_large(evenly_grouped(problem), target)
    forms = list(_forms(problem, tilings, may_swap, may_split))
    if not batch_invariant and (triangle := mirrored(problem)):
        forms.append((triangle, False, False, tilings))
    for seen, swap, through_workspace, own_tilings in forms:
        traits, workspace_splits = Traits.of(seen), most_splits(problem) if through_workspace else 0
        typical = evenly_grouped(seen)
        for tile in _tiles(traits, own_tilings, target, pinned):
            config = tile.config
            if not _is_wanted(config.tiling, wanted, is_large and _FLAWLESS in found):
                continue
            if tile.broken_limit:  # that of the pinned tile is told, or else that of the smallest
                limit = limit if pinned.tile and limit else tile.broken_limit
            elif pinned.tile or not _is_wasteful(config, typical, swap, fixed_parts):
                flaws = tile.missing_registers, problem.formula.sieves and config.tile_n % PANEL_COLUMNS > 0
                splits = tile.cluster_splits if may_split else ()
                for multicast, split_k in clusters(typical, config, target, workspace_splits, splits):
                    schedule = Schedule(config.tiling, swap, multicast, split_k, pinned.stages, config.triangular)
                    found.setdefault(flaws, []).append(Candidate(schedule, seen, traits, config))
    if not pinned.tile and can_trim(problem, Traits.of(problem)):
        trimmed = (tiling for tiling in TRIMMED_TILINGS if _is_wanted(tiling, wanted, is_large))
        for candidate in _trimmed(problem.transposed(), tuple(trimmed), target, pinned):
            found.setdefault(_FLAWLESS, []).append(candidate)
    if not found:
        raise refusal(pinned, "wgmma", target, limit or "no tile suits it")
    listed = found[min(found)]
    return listed if batch_invariant else [*listed, *_sharing_the_last_wave(listed, target)]


def _is_large(problem: Problem, target: Target) -> bool:
    """Whether large tiles fill the device twice over. Small ones are then not worth the time to cost them."""
    elements = problem.batches * problem.m * problem.n
    return min(problem.m, problem.n) >= 4 * GROUP_ROWS and elements >= 2 * target.sms * _LARGE_AREA


def _is_wanted(tiling: Tiling, wanted: set[Tiling] | None, must_be_large: bool) -> bool:
    return (not wanted or tiling in wanted) and (not must_be_large or tiling.m * tiling.n >= _LARGE_AREA)


def _sharing_the_last_wave(listed: list[Candidate], target: Target) -> Iterator[Candidate]:
    for candidate in listed:
        schedule, problem, _, config = candidate
        is_large = schedule.tiling.m * schedule.tiling.n >= _LEAST_SHARED_AREA and not schedule.tiling.ping_pong
        is_deep = problem.k >= _LEAST_SHARED_BLOCKS * config.block_k
        is_split = config.method.form in (Form.HALVES, Form.BYTES)  # their copies are all the workspace they may take
        wave = shared_wave(problem, schedule, config, target) if is_large and is_deep and not is_split else None
        if wave and wave.saved_share > _LEAST_SAVED:
            yield candidate._replace(schedule=schedule._replace(shares_last_wave=True))


def _trimmed(transposed: Problem, tilings: Tilings, target: Target, pinned: Config) -> Iterator[Candidate]:
    traits = Traits.of(transposed).trimmed()
    for tile in _tiles(traits, tilings, target, pinned):
        tiling = tile.config.tiling
        is_too_large = tiling.widths[-1] >= transposed.n + 8 or tiling.m >= 2 * max(transposed.m, GROUP_ROWS)
        for multicast in () if tile.broken_limit or tile.missing_registers or is_too_large else Multicast:
            width = best_width(transposed, tiling, multicast, target)
            if multicast.size > 2 and not tile.config.suits_one_wave:
                continue
            if suits_multicast(multicast, transposed, (tiling.m, width), target):
                schedule = Schedule(tiling, True, multicast, stages=pinned.stages, width=width)
                yield Candidate(schedule, transposed, traits, tile.config)


@lru_cache(maxsize=256)
def _tiles(traits: Traits, tilings: Tilings, target: Target, pinned: Config) -> list[_Tile]:
    tiles = []
    for tiling in tilings:
        config = traits.config(tiling, target, pinned.stages)
        missing = 0 if pinned.tile else max(0, -spare_registers(config, traits))
        splits = [SplitK(count, in_cluster=True) for count in _CLUSTER_SPLITS if tiling.splits_in_cluster]
        room = target.shared_bytes - config.fixed_bytes
        fitting = tuple(split_k for split_k in splits if inbox_bytes(split_k, config) <= room)
        tiles.append(_Tile(config, broken_limit(config, traits, target, pinned), missing, fitting))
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


def _is_wasteful(config: WgmmaConfig, problem: Problem, swap: bool, fixed_n: bool) -> bool:
    """Whether a tile of half the size, or of a head's width, would do as well. The smallest ones are always kept."""
    m, n = config.tiling.m, config.tile_n
    if config.method.decodes:
        return n > FEWEST_GATHERED and n >= 2 * problem.n * (_UNEVEN_GROUPS if config.ragged is Ragged.COLUMNS else 1)
    if config.triangular and problem.m >= _LARGE_TRIANGLE and min(m, config.tiling.n) == GROUP_ROWS:
        return True
    if all(config.method.codings) and config.rows_sharing_scales % _SCALE_BLOCK == 0 and _SCALE_BLOCK % n:
        return True  # it would need a scale for each column
    if config.ragged is not Ragged.NONE and config.tiling.consumers > 2:
        return True  # more of a group's last tile is empty than with 128 rows
    if swap and not problem.n <= n <= _SWAP_UP_TO:
        return True
    if config.tiling.ping_pong and n % PANEL_COLUMNS and problem.results and problem.mergings:
        return True  # such an epilogue sets the pace, and takes as long for a narrower last panel as for a whole one
    too_wide = n >= 2 * problem.n or (problem.n % PANEL_COLUMNS == 0 and n > problem.n and problem.heads > 1)
    return (m > GROUP_ROWS and m >= 2 * problem.m) or (n > NARROW_COLUMNS and too_wide and not fixed_n)
