"""Plans a chain, fusion by fusion: its family, its operands' copies, and its launches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilemm.errors import ShapeError
from tilemm.fusion.chain import Chain, Fusion
from tilemm.fusion.loops import Loop, every_window, sampled_windows
from tilemm.fusion.recomputing import within_bounds
from tilemm.fusion.searches import with_searches
from tilemm.fusion.streams import with_streams
from tilemm.fusion.whole_rows import with_whole_rows
from tilemm.options import Config, Options
from tilemm.plan import ladder
from tilemm.plan.codings import with_codings
from tilemm.plan.families import choose_family
from tilemm.plan.folding import fold
from tilemm.plan.groups import loader_can_gather, with_rows_copied
from tilemm.plan.joined import stays_joined, taken_apart
from tilemm.plan.launch import Plan, PlanBuilder
from tilemm.plan.loops import with_all_iterations
from tilemm.plan.operands import prepared, rounded_to_tf32
from tilemm.plan.overlaps import has_company
from tilemm.plan.pairs import with_paired_results
from tilemm.plan.pairwise import add_pairwise
from tilemm.plan.partials import in_pieces
from tilemm.plan.pointwise import add_pointwise
from tilemm.plan.problem import Problem
from tilemm.plan.rowwise import add_rowwise, suits_rowwise
from tilemm.plan.scatters import add_scatter
from tilemm.plan.selections import add_selection
from tilemm.plan.sm90 import ranking
from tilemm.plan.sm90.launches import add_wgmma
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.sm90.whole_rows import can_hold_whole_rows
from tilemm.plan.sorts import add_sort
from tilemm.plan.split_k import add_split_k
from tilemm.plan.streams import add_stream, splits_for
from tilemm.plan.target import Target
from tilemm.plan.tensors import Layout
from tilemm.plan.vectors import add_vectors, suits_vectors

# Given the problem and the Hopper schedules that suit it, the most promising first: the one to use, and why.
Chooser = Callable[[Problem, Sequence[Schedule]], tuple[Schedule, str]]

_LOWER_RUNGS = {
    "naive": ladder.add_naive,
    "shared": ladder.add_shared,
    "register": ladder.add_register,
    "mma": ladder.add_mma,
}


def trust_the_model(problem: Problem, ranked: Sequence[Schedule]) -> tuple[Schedule, str]:
    return ranked[0], "the cost model's choice of schedule"


def plan(
    chain: Chain,
    layouts: Sequence[Layout],
    target: Target,
    options: Options,
    choose: Chooser = trust_the_model,
    loop: Loop = sampled_windows,
) -> Plan:
    """`layouts` are the arrays' and the results'. `loop` changes which problems `choose` sees, and never the plan."""
    builder = PlanBuilder(target, len(layouts), options.batch_invariant)

    def workspace_of(problem: Problem) -> int:
        trial = PlanBuilder(target, len(layouts), options.batch_invariant)
        try:
            _add(trial, problem, options, trust_the_model)
        except ShapeError:  # it has too many tiles
            return sys.maxsize
        return trial.finish().workspace_bytes

    folded = list(fold(fitted(chain, layouts, target, options, loop), layouts))
    iterations: list[int | None] = []  # of each launch
    for number, (problem, temporaries) in enumerate(folded, 1):
        builder.following = folded[number][0] if number < len(folded) else None
        if not (options.batch_invariant and problem.mergings):  # the layouts at M = 1 must not change the order
            problem = problem.row_major()
        for piece in in_pieces(with_paired_results(problem), workspace_of, loop):
            builder.release_workspace(keep=temporaries)
            _add(builder, piece, options, choose)
            iterations += [piece.iteration] * (len(builder.launches) - len(iterations))
    if (launches := with_all_iterations(builder.launches, iterations)) is None:
        return plan(chain, layouts, target, options, choose, every_window)
    return replace(builder.finish(), launches=launches)


def fitted(
    chain: Chain, layouts: Sequence[Layout], target: Target, options: Options, loop: Loop = every_window
) -> Chain:
    """With the fusions joined that the target's kernels can run as one, and with its squares in chunks."""

    def holds_whole_rows(fusion: Fusion) -> bool:
        problems = fold(replace(chain, fusions=(fusion,)), layouts)
        return all(can_hold_whole_rows(problem, len(layouts), target, options) for problem, _ in problems)

    if not _can_join(target, options):
        return within_bounds(with_searches(chain, loop, sieves=True), loop)
    chain = with_streams(chain, lambda *sizes: splits_for(target, *sizes) > 1)
    chain = within_bounds(with_searches(chain, loop, sieves=True), loop)
    return with_whole_rows(chain, holds_whole_rows)


def _can_join(target: Target, options: Options) -> bool:
    """The number of rows decides what is joined, so `batch_invariant` rules it out."""
    return target.generation == 90 and options.kernel in (Config(), Config("wgmma")) and not options.batch_invariant


def _add(builder: PlanBuilder, problem: Problem, options: Options, choose: Chooser) -> None:
    if problem.sorts_among is not None:
        add_sort(builder, problem)
    elif problem.selects:
        add_selection(builder, problem)
    elif problem.stream:
        add_stream(builder, problem)
    elif suits_rowwise(builder, problem):
        add_rowwise(builder, problem)
    elif not problem.products:
        add_pointwise(builder, problem, f"{problem}, with no product")
    elif problem.pairing:
        add_pairwise(builder, problem, options.kernel)
    elif problem.scatters:
        add_scatter(builder, problem)
    else:
        _add_product(builder, problem, options, choose)


def _add_product(builder: PlanBuilder, problem: Problem, options: Options, choose: Chooser) -> None:
    target, precision = builder.target, problem.precision_under(options.precision)
    family, method, why = choose_family(problem, target, options, precision)
    if problem.joined and not stays_joined(problem, family, method, target.sms, options):
        for part in taken_apart(builder, problem):
            _add(builder, part, options, choose)
        return
    if problem.is_coded:
        problem, method = with_codings(builder, problem, family, method, options.kernel)
    if problem.gathered_side is not None and not loader_can_gather(problem, family, method):
        problem = with_rows_copied(builder, problem)
    if method:
        problem = prepared(builder, problem, method, by_tma=family == "wgmma")
    elif precision == "tf32":
        problem = rounded_to_tf32(builder, problem)
    if family == "wgmma":
        ranked = ranking.ranked(problem, target, options.kernel, options.batch_invariant, has_company(builder, problem))
        schedule, reason = choose(problem, ranked)
        add_wgmma(builder, problem, schedule, f"{why}; {reason}")
    elif not method and suits_vectors(problem, options):
        add_vectors(builder, problem)
    else:
        add_main = partial(_LOWER_RUNGS[family], builder, pinned=options.kernel, why=why)
        if (split_k := ladder.split_k_for(problem, family, target, options)).splits == 1:
            problem = ladder.with_half_the_tiles(problem, family, target, options)
        add_split_k(builder, problem, split_k, add_main)
