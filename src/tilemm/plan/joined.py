"""Decides whether a sum of products stays in one accumulator, and takes it apart where it does not."""

from __future__ import annotations

from dataclasses import replace

from tilemm.fusion.formula import Formula, Step
from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.methods import Method
from tilemm.options import Options
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.problem import Problem
from tilemm.plan.tensors import Tensor
from tilemm.plan.tiles import SMALL_TILE, tile_count

_FEWEST_TILES = 1  # for each SM. With fewer, splitting K matters more, and a joined K is never split.


def stays_joined(problem: Problem, family: str, method: Method | None, sms: int, options: Options) -> bool:
    if family != "wgmma" or not method or method.span(sum(product.k for product in problem.products)):
        return False
    never_splits = (
        options.batch_invariant or problem.fixed_order or bool(problem.groups) or options.kernel.tile is not None
    )
    return never_splits or tile_count(problem, SMALL_TILE) >= _FEWEST_TILES * sms


def taken_apart(builder: PlanBuilder, problem: Problem) -> list[Problem]:
    """Problems of two products at most. Each but the last hands its float32 sum to the next."""
    assert problem.joined
    scale, products, found = problem.joined.scale, problem.products, []
    carried: Tensor | None = None
    while True:
        own, products = products[:2], products[2:]
        part = replace(problem, products=own, joined=None)
        if products:
            total = builder.reserve_dense(FLOAT32, problem.sizes)
            formula = Formula.product_alone(FLOAT32)
            part = replace(part, inputs=(), results=(total,), formula=formula, scalars=(), mergings=())
        found.append(_with_terms(part, scale, carried))
        if not products:
            return found
        scale, carried = None, total


def _with_terms(problem: Problem, scale: int | None, carried: Tensor | None) -> Problem:
    """The sum of its products, and of what is carried, in the place of its formula's one product."""
    steps = [Step("product", (), FLOAT32)]
    if scale is not None:
        steps += [Step("scalar", (), FLOAT32), Step("multiply", (0, 1), FLOAT32)]
    others = [Step("product", (), FLOAT32, 1)] * (len(problem.products) - 1)
    if carried:
        others.append(Step("input", (), FLOAT32, len(problem.inputs)))
    for term in others:
        steps += [term, Step("add", (len(steps) - 1, len(steps)), FLOAT32)]
    *steps, total = steps
    scales = () if scale is None else (scale,)

    def changed(step: Step) -> Step:
        if step.op == "scalar":
            return step._replace(detail=int(step.detail) + len(scales))
        return total if step.op == "product" else step

    inputs = (*problem.inputs, carried) if carried else problem.inputs
    return replace(
        problem, inputs=inputs, scalars=(*scales, *problem.scalars), formula=problem.formula.after(steps, changed)
    )
