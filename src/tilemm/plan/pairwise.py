"""Plans a product with a formula for its inner step, on the register kernel."""

from __future__ import annotations

from dataclasses import replace

from tilemm.fusion.formula import Formula, Step
from tilemm.ir.dtypes import Kind
from tilemm.kernels.epilogue.description import Epilogue, Input, Role
from tilemm.kernels.simt.config import PairwiseConfig, RegisterConfig
from tilemm.options import Config
from tilemm.plan.ladder import add_register
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.problem import Problem


def add_pairwise(builder: PlanBuilder, problem: Problem, pinned: Config) -> None:
    """It is launched as a product of the same operands would be."""
    assert problem.pairing
    first, step = len(builder.launches), _contracted(problem.pairing.inner_step)
    why = f"each term of its {problem.pairing.kind} is a formula, which the tensor cores cannot do"
    add_register(builder, problem, pinned if pinned.kernel == "register" else Config(), why)
    launch = builder.launches[first]
    plain, epilogue = launch.kernel.config, launch.kernel.epilogue
    assert isinstance(plain, RegisterConfig) and epilogue
    forms = plain.tile, plain.a, plain.b, plain.accumulator_type
    config = PairwiseConfig(*forms, light_epilogue=False, kind=problem.pairing.kind)
    inner = Epilogue(step, (Input(step.outputs[0].dtype, Role.ROW),), store_widths=(1,))
    kernel = replace(launch.kernel, config=config, epilogue=replace(epilogue, inner=inner))
    builder.launches[first] = replace(launch, kernel=kernel)


def _contracted(formula: Formula) -> Formula:
    """A term that ends in a multiplication joins a sum in one instruction, as a product's does."""
    *steps, merge = formula.steps
    so_far, term = merge.args
    if (merge.op, steps[term].op) != ("add", "multiply") or merge.dtype.kind is not Kind.FLOAT:
        return formula
    return replace(formula, steps=(*steps, Step("fma", (*steps[term].args, so_far), merge.dtype)))
