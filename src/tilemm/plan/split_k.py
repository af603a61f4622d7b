"""Plans split-K, for every kernel family. problem.py has its description."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilemm.fusion.formula import Formula
from tilemm.kernels.kernel import ceil_div, round_up
from tilemm.plan.codings import code_bytes
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.pointwise import add_pointwise
from tilemm.plan.problem import Operands, Problem, SplitK
from tilemm.plan.tensors import RUN, Tensor

MAX_PARTIALS_BYTES = 48 << 20


def most_splits(problem: Problem) -> int:
    """The splits take the outer batch axis, so that must be free."""
    if problem.batch[0] > 1 or problem.groups or len(problem.products) * problem.spread > 1:
        return 1
    return max(1, MAX_PARTIALS_BYTES // (_strides(problem)[0] * problem.formula.accumulator_types[0].size))


def in_whole_units(k: int, splits: int, unit: int) -> SplitK:
    """Splits whose length is a multiple of `unit`. There can be fewer than were asked for."""
    length = ceil_div(k, splits * unit) * unit
    return SplitK(ceil_div(k, length), length=length)


def partials_problem(problem: Problem, split_k: SplitK, partials: Tensor | None = None) -> Problem:
    """The first launch's, through the workspace. For ranking, its partial sums need no place."""
    partials = partials or Tensor(0, problem.formula.accumulator_types[0], 0, _strides(problem))
    formula, sizes = Formula.product_alone(partials.dtype), ((split_k.splits, problem.batch[1]), problem.m, problem.n)
    products = problem.products
    if split_k.length:
        products = (Operands(_in_splits(problem.a, split_k.length), _in_splits(problem.b, split_k.length), problem.k),)
    return Problem(*sizes, (), (partials,), formula, (), products, split_k=split_k, prepared_for=problem.prepared_for)


def _in_splits(operand: Tensor, length: int) -> Tensor:
    """Along its outer batch axis. A kernel finds a split's scales itself."""
    step = code_bytes(operand, length) if operand.coding else length * operand.column_stride
    return operand._replace(strides=(step, *operand.strides[1:]))


def add_split_k(builder: PlanBuilder, problem: Problem, split_k: SplitK, add_main: Callable[[Problem], None]) -> None:
    if not split_k.through_workspace:
        add_main(problem if split_k == problem.split_k else replace(problem, split_k=split_k))
        return
    strides, splits = _strides(problem), split_k.splits
    partials = builder.reserve(problem.formula.accumulator_types[0], splits * strides[0], strides)
    add_main(partials_problem(problem, split_k, partials))
    add_pointwise(builder, problem, f"adds the {splits} splits of K in order, then runs the epilogue", partials, splits)


def _strides(problem: Problem) -> tuple[int, int, int, int]:
    """Row-major for the problem as the user gave it, so that the launch which adds them reads along lines."""
    pitch = round_up(problem.n, RUN)
    return problem.batch[1] * problem.m * pitch, problem.m * pitch, pitch, 1
