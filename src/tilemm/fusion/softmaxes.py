"""Finds a softmax in a fusion's formula, so that a kernel can take its maximum and its sum as it goes."""

from __future__ import annotations

from dataclasses import replace

from tilemm.fusion.chain import Chain, Fusion, Maths, Weighing
from tilemm.fusion.formula import Output
from tilemm.fusion.pruning import pruned
from tilemm.ir.dtypes import FLOAT32


def without_softmax(chain: Chain, fusion: Fusion, axis: int) -> tuple[Maths, Weighing] | None:
    """The maths of the scores, if the fusion's one output is their softmax along this axis."""
    formula, names = fusion.maths.formula, _Names()
    steps = formula.steps

    def bare(number: int) -> int:
        while steps[number].op == "convert" and steps[number].dtype is steps[steps[number].args[0]].dtype is FLOAT32:
            number = steps[number].args[0]
        return number

    def args(number: int, op: str) -> list[int]:
        return [bare(arg) for arg in steps[number].args] if steps[number].op == op else []

    def is_literal(number: int, value: float) -> bool:
        return steps[number].op == "literal" and steps[number].detail == repr(value)

    def is_reduction(number: int, kind: str, of: int) -> bool:
        """Whether that step reads this reduction of the other."""
        if steps[number].op != "input":
            return False
        read, wanted = fusion.maths.inputs[int(steps[number].detail)], names.of(fusion)[of]
        for other in (other for other in chain.fusions if other.shape == fusion.shape):
            for axes, reductions, (after, _, outputs, _) in other.finishes:
                if axes == (axis,) and read in outputs and read.dtype is FLOAT32:
                    stored = after.steps[after.outputs[outputs.index(read)].step]
                    if stored.op == "reduced":
                        step, own_kind = other.maths.formula.reductions[reductions[int(stored.detail)]]
                        return own_kind == kind and names.of(other)[step] == wanted
        return False

    shares, guarded = bare(formula.outputs[0].step), None
    if (choice := args(shares, "where")) and (compared := args(choice[0], "equal")):
        if not is_literal(choice[1], 0.0) or not is_literal(compared[1], float("-inf")):
            return None
        shares, guarded = choice[2], compared[0]
    parts = args(shares, "divide")
    if (
        (factors := args(shares, "multiply"))
        and (inverse := args(factors[1], "divide"))
        and is_literal(inverse[0], 1.0)
    ):
        parts = [factors[0], inverse[1]]
    if not parts or not (exponent := args(parts[0], "exp")) or not (difference := args(exponent[0], "subtract")):
        return None
    (exponentials, total), (scores, largest) = parts, difference
    is_total = is_reduction(total, "exp_sum", scores) or is_reduction(total, "sum", exponentials)
    if not is_total or not all(is_reduction(one, "max", scores) for one in (largest, guarded) if one is not None):
        return None
    maths, products = pruned(
        fusion.maths._replace(formula=replace(formula, outputs=(Output(scores, FLOAT32),))), [0], ()
    )
    return (maths, Weighing.SOFTMAX if guarded is None else Weighing.SAFE_SOFTMAX) if products else None


class _Names:
    """Gives the same number to steps that compute the same, in any fusions of one shape."""

    def __init__(self) -> None:
        self._known: dict[object, int] = {}

    def of(self, fusion: Fusion) -> list[int]:
        maths, names = fusion.maths, list[int]()
        sources = {"input": maths.inputs, "gather": maths.inputs, "scalar": maths.scalars, "product": fusion.products}
        for op, args, dtype, detail in maths.formula.steps:
            if op == "convert" and dtype is maths.formula.steps[args[0]].dtype is FLOAT32:
                names.append(names[args[0]])
                continue
            source = sources[op][int(detail)] if op in sources else detail  # type: ignore[index]
            key = op, tuple(names[arg] for arg in args), dtype, source, op == "product" and fusion.joined
            names.append(self._known.setdefault(key, len(self._known)))
        return names
