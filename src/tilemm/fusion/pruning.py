"""The part of a fusion that some of its outputs need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilemm.fusion.chain import Finish, Fusion, Maths
from tilemm.fusion.views import Access


def with_outputs(fusion: Fusion, is_wanted: Callable[[Access], bool]) -> Fusion | None:
    """None if it has no such output."""
    if all(map(is_wanted, fusion.outputs)):
        return fusion
    if not any(map(is_wanted, fusion.outputs)):
        return None
    if fusion.sorts_among is not None:
        return fusion

    def wanted(maths: Maths) -> list[int]:
        return [number for number, output in enumerate(maths.outputs) if is_wanted(output)]

    if fusion.selects:
        (number,) = wanted(fusion.maths)
        selects = fusion.selects._replace(parts=(fusion.selects.parts[number],))
        return replace(fusion, maths=fusion.maths._replace(outputs=(fusion.outputs[number],)), selects=selects)
    finishes, reductions = [], list[int]()
    for finish in fusion.finishes:
        if outputs := wanted(finish.maths):
            maths, merged = pruned(finish.maths, outputs, ())
            finishes.append(Finish(finish.axes, tuple(range(len(reductions), len(reductions) + len(merged))), maths))
            reductions += [finish.reductions[number] for number in merged]
    maths, used = pruned(fusion.maths, wanted(fusion.maths), reductions)
    products = fusion.products if fusion.joined and used else tuple(fusion.products[number] for number in used)
    joined, stream = (fusion.joined, fusion.stream) if used else (None, None)
    return replace(fusion, products=products, maths=maths, finishes=tuple(finishes), joined=joined, stream=stream)


def pruned(maths: Maths, outputs: Sequence[int], reductions: Sequence[int]) -> tuple[Maths, list[int]]:
    """It comes with the products, or the merged reductions, that are still read."""
    formula, inputs, scalars, sums = maths.formula.only(outputs, reductions)
    read, written = tuple(maths.inputs[n] for n in inputs), tuple(maths.outputs[n] for n in outputs)
    return Maths(formula, read, written, tuple(maths.scalars[n] for n in scalars)), sums
