"""Finds a softmax in a fusion's formula, so that a kernel can take its maximum and its sum as it goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilemm.fusion.chain import Chain, Fusion, Maths, Weighing
from tilemm.fusion.formula import Output, Step
from tilemm.fusion.pruning import pruned
from tilemm.ir.dtypes import FLOAT32


def without_softmax(chain: Chain, fusion: Fusion, axis: int) -> tuple[Maths, Weighing] | None:
    """The maths of the scores, if the fusion's one output is their softmax along this axis."""
    formula, steps = fusion.maths.formula, _Steps(chain, fusion, axis)
    shares, guarded = steps.bare(formula.outputs[0].step), None
    # A safe softmax is `where(largest == -inf, 0, shares)`.
    if (choice := steps.args(shares, "where")) and (compared := steps.args(choice[0], "equal")):
        if not steps.is_literal(choice[1], 0.0) or not steps.is_literal(compared[1], float("-inf")):
            return None
        shares, guarded = choice[2], compared[0]
    if not (quotient := steps.quotient(shares)):
        return None
    exponentials, total = quotient
    if not (exponent := steps.args(exponentials, "exp")) or not (difference := steps.args(exponent[0], "subtract")):
        return None
    scores, largest = difference
    if not (steps.is_reduction(total, "exp_sum", scores) or steps.is_reduction(total, "sum", exponentials)):
        return None
    if not all(steps.is_reduction(one, "max", scores) for one in (largest, guarded) if one is not None):
        return None
    of_scores = fusion.maths._replace(formula=replace(formula, outputs=(Output(scores, FLOAT32),)))
    maths, products = pruned(of_scores, [0], ())
    return (maths, Weighing.SOFTMAX if guarded is None else Weighing.SAFE_SOFTMAX) if products else None


def _changes_nothing(step: Step, steps: Sequence[Step]) -> bool:
    return step.op == "convert" and step.dtype is steps[step.args[0]].dtype is FLOAT32


class _Steps:
    """Answers questions about a fusion's steps, by their numbers."""

    def __init__(self, chain: Chain, fusion: Fusion, axis: int) -> None:
        self._chain, self._fusion, self._axis = chain, fusion, axis
        self._steps, self._names = fusion.maths.formula.steps, _Names()

    def bare(self, number: int) -> int:
        while _changes_nothing(self._steps[number], self._steps):
            number = self._steps[number].args[0]
        return number

    def args(self, number: int, op: str) -> list[int]:
        """It gives none unless the step is this op."""
        step = self._steps[number]
        return list(map(self.bare, step.args)) if step.op == op else []

    def is_literal(self, number: int, value: float) -> bool:
        return self._steps[number].op == "literal" and self._steps[number].detail == repr(value)

    def quotient(self, number: int) -> list[int]:
        """x and y, if it is `x / y` or `x * (1 / y)`."""
        factors = self.args(number, "multiply")
        if factors and (inverse := self.args(factors[1], "divide")) and self.is_literal(inverse[0], 1.0):
            return [factors[0], inverse[1]]
        return self.args(number, "divide")

    def is_reduction(self, number: int, kind: str, of: int) -> bool:
        """Whether that step reads this reduction of the other, which an earlier fusion has stored."""
        fusion, step = self._fusion, self._steps[number]
        if step.op != "input":
            return False
        read, wanted = fusion.maths.inputs[int(step.detail)], self._names.of(fusion)[of]
        for other in (other for other in self._chain.fusions if other.shape == fusion.shape):
            for axes, reductions, (after, _, outputs, _) in other.finishes:
                if axes == (self._axis,) and read in outputs and read.dtype is FLOAT32:
                    stored = after.steps[after.outputs[outputs.index(read)].step]
                    if stored.op == "reduced":
                        reduced = other.maths.formula.reductions[reductions[int(stored.detail)]]
                        return reduced.kind == kind and self._names.of(other)[reduced.step] == wanted
        return False


class _Names:
    """Gives the same number to steps that compute the same, in any fusions of one shape."""

    def __init__(self) -> None:
        self._known: dict[object, int] = {}

    def of(self, fusion: Fusion) -> list[int]:
        maths, names = fusion.maths, list[int]()
        sources = {"input": maths.inputs, "gather": maths.inputs, "scalar": maths.scalars, "product": fusion.products}
        for step in maths.formula.steps:
            op, args, dtype, detail = step
            if _changes_nothing(step, maths.formula.steps):
                names.append(names[args[0]])
                continue
            source = sources[op][int(detail)] if op in sources else detail  # type: ignore[index]
            key = op, tuple(names[arg] for arg in args), dtype, source, op == "product" and fusion.joined
            names.append(self._known.setdefault(key, len(self._known)))
        return names
