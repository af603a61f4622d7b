"""Plans a chain, fusion by fusion: its family, its operands' copies, and its launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilemm.fusion.chain import Chain
from tilemm.options import Options
from tilemm.plan import ladder
from tilemm.plan.epilogues import add_pointwise
from tilemm.plan.families import choose_family
from tilemm.plan.folding import fold
from tilemm.plan.launch import Draft, Plan
from tilemm.plan.operands import rounded_to_tf32, staged
from tilemm.plan.problem import Problem
from tilemm.plan.sm90 import ranking
from tilemm.plan.sm90.launches import add_wgmma
from tilemm.plan.sm90.schedules import Choice
from tilemm.plan.target import Target
from tilemm.plan.tensors import Layout

# Given the problem and the Hopper schedules that suit it, the most promising first: the one to use, and why.
Chooser = Callable[[Problem, list[Choice]], tuple[Choice, str]]

_LOWER_RUNGS = {
    "naive": ladder.add_naive,
    "shared": ladder.add_shared,
    "register": ladder.add_register,
    "mma": ladder.add_mma,
}


def trust_the_model(problem: Problem, ranked: list[Choice]) -> tuple[Choice, str]:
    return ranked[0], f"the cost model's choice among {len(ranked)} schedules"


def plan(
    chain: Chain, layouts: Sequence[Layout], target: Target, options: Options, choose: Chooser = trust_the_model
) -> Plan:
    """`layouts` are the arrays' and the results'."""
    draft = Draft(target, len(layouts), options.batch_invariant)
    for problem, temporaries in fold(chain, layouts):
        draft.release_workspace(keep=temporaries)
        if not (options.batch_invariant and problem.mergings):  # the layouts at M = 1 must not change the order
            problem = problem.row_major()
        if not problem.products:
            add_pointwise(draft, problem, f"{problem}, with no product")
            continue
        precision = problem.precision_under(options.precision)
        family, method, why = choose_family(problem, target, options, precision)
        if method:
            problem = staged(draft, problem, method, by_tma=family == "wgmma")
        elif precision == "tf32":
            problem = rounded_to_tf32(draft, problem)
        if family == "wgmma":
            choice, reason = choose(problem, ranking.ranked(problem, target, options.kernel, options.batch_invariant))
            add_wgmma(draft, problem, choice, f"{why}; {reason}")
        elif length := ladder.slice_length(problem, family, target, options):
            ladder.add_sliced(draft, problem, length, _LOWER_RUNGS[family], options.kernel, why)
        else:
            _LOWER_RUNGS[family](draft, problem, options.kernel, why)
    return draft.finish()
