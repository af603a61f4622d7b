"""Tells whether the Hopper kernel should finish a problem's reductions itself: see fusion/whole_rows.py."""

from __future__ import annotations

from tilemm.errors import OptionError
from tilemm.options import Options
from tilemm.plan.codings import with_codings
from tilemm.plan.epilogues import epilogue_for
from tilemm.plan.families import choose_family
from tilemm.plan.joined import stays_joined
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.operands import prepared
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.candidates import candidates
from tilemm.plan.sm90.limits import spare_registers
from tilemm.plan.target import Target
from tilemm.plan.tiles import SMALL_TILE, tile_count

_SHORT_DEPTH = 1024  # up to which splitting K, as it then cannot, would gain less than the two launches cost


def can_hold_whole_rows(problem: Problem, buffers: int, target: Target, options: Options) -> bool:
    family, method, _ = choose_family(problem, target, options, problem.precision_under(options.precision))
    if family != "wgmma" or epilogue_for(problem).outlined or problem.gathered_side is not None:
        return False
    if problem.joined and not stays_joined(problem, family, method, target.sms, options):
        return False
    if max(product.k for product in problem.products) > _SHORT_DEPTH and tile_count(problem, SMALL_TILE) < target.sms:
        return False
    trial = PlanBuilder(target, buffers, options.batch_invariant)
    if problem.is_coded:
        problem, method = with_codings(trial, problem, family, method, options.kernel)
    if not method or method.decodes:  # which transposes the result
        return False
    try:
        first, *_ = candidates(prepared(trial, problem, method, by_tma=True), target, options.kernel, False)
    except OptionError:  # no tile is wide enough
        return False
    return spare_registers(first.config, first.traits) >= 0
