"""Collects the steps of one launch's formula. A term is a node, seen through a view."""

from __future__ import annotations

from collections.abc import Sequence

from tilemm.errors import TraceError
from tilemm.fusion.chain import Maths
from tilemm.fusion.formula import Formula, Output, Reduced, Step, steps_behind
from tilemm.fusion.views import Access, View
from tilemm.ir.dtypes import BOOL, INT32, INT64, DType
from tilemm.ir.graph import MAX_ARRAYS, Node
from tilemm.ir.primitives import Literal
from tilemm.ir.reductions import REDUCTIONS
from tilemm.ir.rounding import convert_number

Term = tuple[int, View]
Scalars = dict[tuple[int, DType], int]  # numbers the chain's run-time scalars: a node, and the type that it is used in
MAX_INPUTS = 2 * MAX_ARRAYS


class Emitter:
    """Equal steps are made once."""

    def __init__(self, nodes: Sequence[Node], scalars: Scalars) -> None:
        self.nodes, self._scalars = nodes, scalars
        self.steps: list[Step] = []
        self.emitted: dict[Term, int] = {}
        self.after_product: set[int] = set()  # the steps that depend on one
        self.inputs: dict[Access, int] = {}
        self.outputs: list[tuple[int, Access]] = []
        self.reductions: list[Reduced] = []
        self._numbers: dict[Step, int] = {}

    def step(self, step: Step) -> int:
        if step not in self._numbers:
            if step.op == "product" or self.after_product.intersection(step.args):
                self.after_product.add(len(self.steps))
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def literal(self, value: float, dtype: DType) -> int:
        return self.step(Step("literal", (), dtype, repr(convert_number(value, dtype).item())))

    def input(self, access: Access) -> int:
        return self.step(Step("input", (), access.dtype.compute, self._number_of(access)))

    def gather(self, table: Access, index: Term) -> int:
        return self.step(Step("gather", (self.value(index, INT64),), table.dtype.compute, self._number_of(table)))

    def _number_of(self, access: Access) -> int:
        number = self.inputs.setdefault(access, len(self.inputs))
        if number >= MAX_INPUTS:
            raise TraceError(f"This function reads more than {MAX_INPUTS} different slices in one kernel. Split it.")
        return number

    def value(self, term: Term, dtype: DType) -> int:
        """A number, or a term that has been emitted, in this compute type."""
        position, node = term[0], self.nodes[term[0]]
        if isinstance(node.op, Literal) and node.op.slot is None:
            return self.literal(node.op.numpy(), dtype)
        if node.dtype.is_number:
            return self.step(Step("scalar", (), dtype, self.scalar(position, dtype)))
        step = self.emitted[term]
        return step if self.steps[step].dtype.compute is dtype else self.step(Step("convert", (step,), dtype))

    def converted(self, term: Term, dtype: DType) -> int:
        source = self.steps[step := self.emitted[term]]
        if source.op == "input" and dtype is INT32 and (access := list(self.inputs)[int(source.detail)]).buffer is None:
            return self.input(access._replace(dtype=dtype))  # a position, in half the registers
        return self.step(Step("convert", (step,), dtype))

    def scalar(self, position: int, dtype: DType) -> int:
        """Its number in the chain."""
        return self._scalars.setdefault((position, dtype), len(self._scalars))

    def write(self, term: Term | None, target: Access) -> None:
        step = self.literal(0, target.dtype.compute) if term is None else self.emitted[term]
        if self.steps[step].op == "convert" and self.steps[step].dtype is target.dtype:  # the store rounds
            step = self.steps[step].args[0]
        self.outputs.append((step, target))

    def reduce(self, term: Term, kind: str) -> int:
        value = self.value(term, REDUCTIONS[kind].value_type(self.nodes[term[0]].dtype))
        self.reductions.append(Reduced(value, kind))
        return len(self.reductions) - 1

    @property
    def has_short_outputs(self) -> bool:
        return all(target.dtype.is_short_float or target.dtype is BOOL for _, target in self.outputs)

    def finish(self, fast: bool) -> Maths:
        """Scalars get numbers of their own here, so that equal maths makes equal kernels."""
        roots = [*(step for step, _ in self.outputs), *(reduction.step for reduction in self.reductions)]
        place = {old: new for new, old in enumerate(sorted(steps_behind(self.steps, roots)))}
        steps, scalars = [], []
        inputs = sorted({int(self.steps[old].detail) for old in place if self.steps[old].op in ("input", "gather")})
        for old in place:
            step = self.steps[old]._replace(args=tuple(place[arg] for arg in self.steps[old].args))
            if step.op == "scalar":
                scalars.append(int(step.detail))
                step = step._replace(detail=len(scalars) - 1)
            elif step.op in ("input", "gather"):
                step = step._replace(detail=inputs.index(int(step.detail)))
            steps.append(step)
        outputs = tuple(Output(place[step], target.dtype) for step, target in self.outputs)
        reductions = tuple(Reduced(place[step], kind) for step, kind in self.reductions)
        formula = Formula(tuple(steps), outputs, reductions, fast)
        read = tuple(access for access, number in self.inputs.items() if number in inputs)
        return Maths(formula, read, tuple(target for _, target in self.outputs), tuple(scalars))
