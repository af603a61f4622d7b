"""Joins a product with reductions along short rows, and the maths that reads them, for a kernel whose tile spans a row.

A quantiser's blocks, a head's norm and a router's softmax have this form. The product then never reaches memory.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from tilemm.fusion import limits
from tilemm.fusion.chain import Chain, Fusion, Maths
from tilemm.fusion.formula import Formula, Output, Reduced, Step
from tilemm.fusion.offers import MAX_OUTPUTS
from tilemm.fusion.views import Access

LONGEST_ROW = 256


def with_whole_rows(chain: Chain, suits: Callable[[Fusion], bool]) -> Chain:
    fusions = list(chain.fusions)
    for number in reversed(range(len(fusions) - 1)):
        first, second = fusions[number : number + 2]
        if not _can_join(first, second):
            continue
        needed = {access.buffer for later in fusions[number + 2 :] for access in later.accesses}
        needed |= set(range(chain.arrays, chain.arrays + len(chain.results)))
        needed -= {x.buffer for x in second.outputs if x in first.outputs}  # a result that lent its memory
        joined = _joined(first, second, needed)
        fits = len(joined.outputs) <= MAX_OUTPUTS and len(joined.maths.inputs) <= limits.MAX_JOINED_INPUTS
        if fits and not _shares_memory(joined, chain) and suits(joined):
            fusions[number : number + 2] = [joined]
    return chain if len(fusions) == len(chain.fusions) else replace(chain, fusions=tuple(fusions))


def _can_join(first: Fusion, second: Fusion) -> bool:
    if len(first.finishes) != 1 or not first.products or second.products or second.finishes:
        return False
    if first.only_if or first.stream or second.only_if or second.selects or second.sorts_among is not None:
        return False
    product, written = first.products[0], {access.buffer for access in first.outputs}
    if product.scatters or product.pairing or product.column_axis is None or first.shape != second.shape:
        return False
    is_short = first.finishes[0].axes == (product.column_axis,) and first.shape[product.column_axis] <= LONGEST_ROW
    handed_on = [access for access in second.maths.inputs if access.buffer in written]
    reads_a_reduction = any(access in first.finishes[0].maths.outputs for access in handed_on)
    return is_short and reads_a_reduction and all(access in first.outputs for access in handed_on)


def _shares_memory(fusion: Fusion, chain: Chain) -> bool:
    """Two launches could read a buffer and then write it. See borrowing.py."""
    hosts = {alias.temporary: alias.result for alias in chain.aliases}

    def memory(accesses: Sequence[Access]) -> list[int]:
        return [hosts.get(access.buffer, access.buffer) for access in accesses if access.buffer is not None]

    written = memory(fusion.outputs)
    return len(set(written)) < len(written) or not set(written).isdisjoint(memory(fusion.reads))


def _joined(first: Fusion, second: Fusion, needed: Container[int | None]) -> Fusion:
    (finish,), joining = first.finishes, _Joining()
    place = joining.add(first.maths)
    reductions = (first.maths.formula.reductions[number] for number in finish.reductions)
    along_rows = tuple(Reduced(place[step], kind) for step, kind in reductions)
    joining.add(finish.maths)
    stored = {access: output for access, output in joining.outputs.items() if access.buffer in needed}
    joining.add(second.maths)
    stored |= {access: joining.outputs[access] for access in second.maths.outputs}

    fast = second.maths.formula.fast and all(output.dtype.is_short_float for output in stored.values())
    exact = first.maths.formula.exact or second.maths.formula.exact
    formula = Formula(tuple(joining.steps), tuple(stored.values()), fast=fast, exact=exact, row_reductions=along_rows)
    return replace(first, maths=Maths(formula, tuple(joining.inputs), tuple(stored), joining.scalars), finishes=())


class _Joining:
    """Formulas one after another, in which what an earlier one would store stands for the later ones' input."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.inputs: dict[Access, int] = {}
        self.outputs: dict[Access, Output] = {}
        self.scalars: tuple[int, ...] = ()

    def add(self, maths: Maths) -> list[int]:
        """The new number of each step."""
        place: list[int] = []
        for step in maths.formula.steps:
            place.append(self._number_of(step._replace(args=tuple(place[arg] for arg in step.args)), maths))
        self.scalars += maths.scalars
        for access, (number, dtype) in zip(maths.outputs, maths.formula.outputs, strict=True):
            self.outputs[access] = Output(place[number], dtype)
        return place

    def _number_of(self, step: Step, maths: Maths) -> int:
        if step.op in ("input", "gather"):
            access = maths.inputs[int(step.detail)]
            if (stored := self.outputs.get(access)) is None:
                step = step._replace(detail=self.inputs.setdefault(access, len(self.inputs)))
            elif self.steps[stored.step].dtype is stored.dtype is stored.dtype.compute:  # the store would not round
                return stored.step
            else:
                step = Step("convert", (stored.step,), stored.dtype)
        elif step.op == "scalar":
            step = step._replace(detail=len(self.scalars) + int(step.detail))
        elif step.op == "reduced":
            step = step._replace(op="of_row")
        self.steps.append(step)
        return len(self.steps) - 1
