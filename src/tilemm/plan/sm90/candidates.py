"""Lists the schedules with which the Hopper kernel can run a problem."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tilemm.errors import OptionError
from tilemm.kernels.sm90.config import WgmmaConfig
from tilemm.kernels.sm90.tiling import GROUP_ROWS, LARGE_AREA, N_STEP, PANEL_COLUMNS, Tiling
from tilemm.options import Config
from tilemm.plan.groups import evenly_grouped
from tilemm.plan.launch import refusal
from tilemm.plan.problem import NO_SPLIT, Problem
from tilemm.plan.sm90.clusters import clusters, large_multicasts, suits_multicast
from tilemm.plan.sm90.heads import side_by_side, suits
from tilemm.plan.sm90.last_wave import sharing_pays
from tilemm.plan.sm90.schedules import Binary, Multicast, Schedule, Traits
from tilemm.plan.sm90.tilings import SWAP_UP_TO, Tilings, fits_of, is_wasteful, tilings_for
from tilemm.plan.sm90.trimming import TRIMMED_TILINGS, best_width, can_trim
from tilemm.plan.sm90.zones import suits_zones
from tilemm.plan.split_k import most_splits, partials_problem
from tilemm.plan.target import Target
from tilemm.plan.triangles import mirrored

_LARGE_SIDE = 256  # of a problem


class Candidate(NamedTuple):
    schedule: Schedule
    problem: Problem  # as the main kernel sees it, but for the splits of K
    traits: Traits
    config: WgmmaConfig


class Shortlist(NamedTuple):
    """Which schedules are listed."""

    menu: frozenset[Binary] | None = None  # None for every kernel
    skips_small_tiles: bool = False  # where the problem is large
    starts_early: bool = False  # and so is not in zones


EVERYTHING = Shortlist()


class _Variant(NamedTuple):
    """One of the problems that the main kernel could run in place of the user's."""

    problem: Problem
    tilings: Tilings
    swap: bool = False
    through_workspace: bool = False


class _Flaws(NamedTuple):
    """The worse one first. Only the candidates with the least are listed."""

    missing_registers: int = 0
    stores_every_score: bool = False  # of a search, whose sieve needs whole panels


_FLAWLESS = _Flaws()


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
    fixed_n = batch_invariant and bool(problem.mergings)  # a reduction must cut a row alike whatever M is
    holds_whole_rows = bool(problem.formula.row_reductions)
    may_split = not (batch_invariant or holds_whole_rows or problem.fixed_order or problem.joined or problem.groups)
    has_few_rows = problem.m <= SWAP_UP_TO and problem.m < problem.n
    may_swap = has_few_rows and not (
        pinned.tile or fixed_n or holds_whole_rows or problem.interleaved or problem.groups
    )
    tilings = tilings_for(problem, target, pinned, fixed_n)
    variants = list(_variants(problem, tilings, may_swap, may_split))
    if not batch_invariant and (triangle := mirrored(problem)):
        variants.append(_Variant(triangle, tilings))

    found: dict[_Flaws, list[Candidate]] = defaultdict(list)
    limit = None  # for a refusal: that of the first pinned tiling, or else that of the smallest
    is_large = shortlist.skips_small_tiles and not pinned.tile and _is_large(evenly_grouped(problem), target)
    for seen, own_tilings, swap, through_workspace in variants:
        traits, typical = Traits.of(seen), evenly_grouped(seen)
        workspace_splits = most_splits(problem) if through_workspace else 0
        for fit in fits_of(traits, own_tilings, target, pinned):
            config = fit.config
            if not _is_wanted(config.tiling, wanted, must_be_large=is_large and _FLAWLESS in found):
                continue
            if fit.broken_limit:
                limit = limit if pinned.tile and limit else fit.broken_limit
            elif pinned.tile or not is_wasteful(config, typical, swap, fixed_n):
                flaws = _Flaws(fit.missing_registers, problem.formula.sieves and config.tile_n % PANEL_COLUMNS > 0)
                cluster_splits = fit.cluster_splits if may_split else ()
                for multicast, split_k in clusters(typical, config, target, workspace_splits, cluster_splits):
                    schedule = Schedule(config.tiling, swap, multicast, split_k, pinned.stages, config.triangular)
                    found[flaws].append(Candidate(schedule, seen, traits, config))
    if not pinned.tile and can_trim(problem, Traits.of(problem)):
        trimmed = tuple(tiling for tiling in TRIMMED_TILINGS if _is_wanted(tiling, wanted, must_be_large=is_large))
        for candidate in _trimmed(problem.transposed(), trimmed, target, pinned):
            found[_FLAWLESS].append(candidate)
    if not found:
        raise refusal(pinned, "wgmma", target, limit or "no tile suits it")
    listed = found[min(found)]
    sharing = () if batch_invariant else _sharing_the_last_wave(listed, target)
    return [*listed, *sharing, *(() if shortlist.starts_early else _in_zones(listed, target))]


def _variants(problem: Problem, tilings: Tilings, may_swap: bool, may_split: bool) -> Iterator[_Variant]:
    if problem.method.decodes:
        yield _Variant(problem.transposed(), tilings, swap=True)
        return
    if wide := side_by_side(problem):
        across_heads = tuple(tiling for tiling in tilings if suits(tiling, wide))
        yield _Variant(wide, across_heads)
        yield _Variant(problem, tuple(tiling for tiling in tilings if tiling not in across_heads))
    else:
        yield _Variant(problem, tilings)
    partials = partials_problem(problem, NO_SPLIT) if may_split and most_splits(problem) > 1 else None
    if partials:
        yield _Variant(partials, tilings, through_workspace=True)
    if may_swap:
        yield _Variant(problem.transposed(), tilings, swap=True)
    if may_swap and partials:
        yield _Variant(partials.transposed(), tilings, swap=True, through_workspace=True)


def _is_large(problem: Problem, target: Target) -> bool:
    """Whether large tiles fill the device twice over. Small ones are then not worth the time to cost them."""
    elements = problem.batches * problem.m * problem.n
    return min(problem.m, problem.n) >= _LARGE_SIDE and elements >= 2 * target.sms * LARGE_AREA


def _is_wanted(tiling: Tiling, wanted: set[Tiling] | None, must_be_large: bool) -> bool:
    return (not wanted or tiling in wanted) and (not must_be_large or tiling.m * tiling.n >= LARGE_AREA)


def _sharing_the_last_wave(listed: list[Candidate], target: Target) -> Iterator[Candidate]:
    for candidate in listed:
        if sharing_pays(candidate.problem, candidate.schedule, candidate.config, target):
            yield candidate._replace(schedule=candidate.schedule._replace(shares_last_wave=True))


def _in_zones(listed: list[Candidate], target: Target) -> Iterator[Candidate]:
    for candidate in listed:
        if suits_zones(candidate.problem, candidate.schedule, candidate.config, target):
            yield candidate._replace(schedule=candidate.schedule._replace(in_zones=True))


def _trimmed(transposed: Problem, tilings: Tilings, target: Target, pinned: Config) -> Iterator[Candidate]:
    traits = Traits.of(transposed).trimmed()
    for fit in fits_of(traits, tilings, target, pinned):
        tiling = fit.config.tiling
        is_too_large = tiling.widths[-1] >= transposed.n + N_STEP or tiling.m >= 2 * max(transposed.m, GROUP_ROWS)
        if fit.broken_limit or fit.missing_registers or is_too_large:
            continue
        for multicast in (Multicast.NONE, Multicast.A, Multicast.B, *large_multicasts(transposed, fit.config, target)):
            width = best_width(transposed, tiling, multicast, target)
            if suits_multicast(multicast, transposed, (tiling.m, width), target):
                schedule = Schedule(tiling, True, multicast, stages=pinned.stages, width=width)
                yield Candidate(schedule, transposed, traits, fit.config)
