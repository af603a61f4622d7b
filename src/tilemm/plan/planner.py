"""Chooses a kernel family for each stage of a chain, and has that family plan its launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilemm.plan import ladder, ranking
from tilemm.plan.epilogues import add_pointwise
from tilemm.plan.folding import fold
from tilemm.plan.hopper import add_wgmma
from tilemm.plan.launch import Draft, Plan, refusal
from tilemm.plan.operands import with_aligned_operands
from tilemm.plan.options import Options
from tilemm.plan.problem import Problem
from tilemm.plan.schedules import Choice
from tilemm.plan.target import Target
from tilemm.plan.tensors import Layout
from tilemm.program.dtypes import BFLOAT16, FLOAT16, DType
from tilemm.program.stages import Chain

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
        family, why = _family(problem, target, options)
        if family in _LOWER_RUNGS:
            _LOWER_RUNGS[family](draft, problem, options.kernel, why)
            continue
        problem = with_aligned_operands(draft, problem)
        choice, reason = choose(problem, ranking.ranked(problem, target, options.kernel, options.batch_invariant))
        add_wgmma(draft, problem, choice, f"{why}; {reason}")
    return draft.finish()


def _family(problem: Problem, target: Target, options: Options) -> tuple[str, str]:
    pinned, dtype = options.kernel, problem.a.dtype
    if pinned.kernel != "auto":
        if lack := _lack(pinned.kernel, dtype, target):
            raise refusal(pinned, pinned.kernel, target, lack)
        return pinned.kernel, "it was asked for"
    for family in ("wgmma", "mma"):
        if not _lack(family, dtype, target):
            return family, f"the highest rung for {dtype} on {target.arch}"
    # Both of these add along k in the same order, so choosing by size keeps a row's bits. They reduce differently.
    is_free = not (pinned.tile or pinned.stages or (options.batch_invariant and problem.mergings))
    if is_free and 2 * ladder.tile_count(problem, (64, 64, 0)) < target.sms:
        return "shared", "too few tiles to fill the device with the register kernel's"
    return "register", f"the highest rung for {dtype} on {target.arch}"


def _lack(family: str, dtype: DType, target: Target) -> str | None:
    if family in ("mma", "wgmma") and dtype not in (FLOAT16, BFLOAT16):
        return f"it multiplies float16 and bfloat16, and these operands are {dtype}"
    if family == "wgmma" and target.generation != 90:
        return "only Hopper (sm_90) has wgmma"
    if family == "mma" and dtype is BFLOAT16 and target.generation < 80:
        return "tensor cores take bfloat16 from sm_80 on"
    return None
