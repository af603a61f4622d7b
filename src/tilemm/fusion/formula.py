"""A Formula: what a launch computes for one element, as straight-line steps with explicit types.

It holds no shapes and no layout. The CPU backend interprets it and the code generator turns it into CUDA.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tilemm.ir.dtypes import DType
from tilemm.ir.ops import OPS, Rule

SIEVE_COLUMNS = 64  # that share a flag: see searches.py


class Step(NamedTuple):
    """`op` is an entry of the op table, or one of:

    product   the finished sum of product number `detail`. Arguments are the amax by which each operand was scaled.
    reduced   the finished value of reduction number `detail`, after its partials are merged
    of_row    the finished value of row reduction number `detail`
    input     input number `detail`, widened to its compute type
    gather    the element of input number `detail` that the argument indexes, or else NaN or 0
    scalar    run-time scalar number `detail`
    literal   the number whose repr is `detail`
    convert   the argument, rounded to `dtype` and widened to that type's compute type
    fma       the first argument times the second, plus the third, rounded once
    pair      the bits of both arguments, rounded to the 16-bit type that CUDA calls `detail`
    """

    op: str
    args: tuple[int, ...]
    dtype: DType
    detail: int | str = 0


class Output(NamedTuple):
    step: int
    dtype: DType  # that it is rounded to on its way to memory


class Reduced(NamedTuple):
    step: int
    kind: str


class Pruned(NamedTuple):
    """A part of a formula, with the numbers that its inputs, scalars and sums had in the whole."""

    formula: Formula
    inputs: list[int]
    scalars: list[int]
    sums: list[int]  # its products, or the reductions that it finishes


_NUMBERED = {"input": "input", "gather": "input", "scalar": "scalar", "product": "sum", "reduced": "sum"}


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    reductions: tuple[Reduced, ...] = ()
    fast: bool = False  # all that comes of it is short enough to hide the error of the approximate instructions
    exact: bool = False  # it uses none of them, since a copy of it with other outputs must give the same bits
    sieves: bool = False  # its second output says whether the first must be stored: see kernels/epilogue/sieve.cuh
    row_reductions: tuple[Reduced, ...] = ()  # that the kernel finishes itself: see whole_rows.py

    @staticmethod
    def product_alone(accumulator_type: DType) -> Formula:
        return Formula((Step("product", (), accumulator_type),), (Output(0, accumulator_type),))

    @cached_property
    def accumulator_types(self) -> list[DType]:
        """One for each product. They are all the same."""
        return [step.dtype for step in self.steps if step.op == "product"]

    @cached_property
    def compared(self) -> set[int]:
        """The steps behind a comparison of two arrays, such as `z == z.max()`, where the last bit counts."""
        constant = ("literal", "scalar")
        return steps_behind(
            self.steps,
            (
                number
                for number, step in enumerate(self.steps)
                if is_comparison(step) and all(self.steps[arg].op not in constant for arg in step.args)
            ),
        )

    @cached_property
    def deciding(self) -> set[int]:
        """The steps on which a comparison or an extreme rests. No rounding would hide an error in them."""
        comparisons = [number for number, step in enumerate(self.steps) if is_comparison(step)]
        extremes = (step for step, kind in (*self.reductions, *self.row_reductions) if kind != "sum")
        return steps_behind(self.steps, [*comparisons, *extremes])

    @cached_property
    def approximable(self) -> set[int]:
        """The steps whose every use is short enough to hide the error of the approximate instructions."""
        if self.exact:
            return set()
        long = [step for step, dtype in self.outputs if not dtype.is_short_float]
        reduced = (step for step, _ in (*self.reductions, *self.row_reductions))
        exact = set() if self.fast else steps_behind(self.steps, [*long, *reduced])
        return set(range(len(self.steps))) - exact - self.deciding

    def with_scaled_products(self, first_input: int) -> Formula:
        """Each product gets two new inputs, numbered from `first_input`: the amax of its row, and of its column."""
        count = 2 * len(self.accumulator_types)
        inputs = [Step("input", (), self.accumulator_types[0], first_input + number) for number in range(count)]

        def scaled(step: Step) -> Step:
            first = 2 * int(step.detail) if step.op == "product" else None
            return step if first is None else step._replace(args=(first, first + 1))

        return self.after(inputs, scaled)

    def after(self, first: Sequence[Step], change: Callable[[Step], Step]) -> Formula:
        """With these steps ahead of its own, each of which is then changed."""
        count = len(first)
        steps = (change(step._replace(args=tuple(arg + count for arg in step.args))) for step in self.steps)
        outputs = tuple(output._replace(step=output.step + count) for output in self.outputs)
        reductions, of_rows = (
            tuple(Reduced(step + count, kind) for step, kind in own) for own in (self.reductions, self.row_reductions)
        )
        return replace(self, steps=(*first, *steps), outputs=outputs, reductions=reductions, row_reductions=of_rows)

    def only(self, outputs: Sequence[int], reductions: Sequence[int]) -> Pruned:
        """With these of its outputs and reductions, and the steps that they need."""
        kept, reduced = [self.outputs[n] for n in outputs], [self.reductions[n] for n in reductions]
        behind = sorted(steps_behind(self.steps, [step for step, _ in (*kept, *reduced)]))
        place, steps = {old: new for new, old in enumerate(behind)}, []
        used: dict[str, list[int]] = {"input": [], "scalar": [], "sum": []}
        for step in (self.steps[old] for old in behind):
            if kind := _NUMBERED.get(step.op):
                if step.detail not in used[kind]:
                    used[kind].append(int(step.detail))
                step = step._replace(detail=used[kind].index(int(step.detail)))
            steps.append(step._replace(args=tuple(place[arg] for arg in step.args)))
        own_outputs = tuple(Output(place[step], dtype) for step, dtype in kept)
        own_reductions = tuple(Reduced(place[step], kind) for step, kind in reduced)
        formula = Formula(tuple(steps), own_outputs, own_reductions, self.fast, self.exact)
        return Pruned(formula, used["input"], used["scalar"], used["sum"])

    def with_products_exchanged(self) -> Formula:
        steps = (step._replace(detail=1 - int(step.detail)) if step.op == "product" else step for step in self.steps)
        return replace(self, steps=tuple(steps))


def is_comparison(step: Step) -> bool:
    return step.op in OPS and OPS[step.op].rule is Rule.COMPARE


def steps_behind(steps: Sequence[Step], roots: Iterable[int]) -> set[int]:
    """The roots, and all that they are computed from."""
    found = set(roots)
    for number in reversed(range(len(steps))):
        if number in found:
            found.update(steps[number].args)
    return found
