"""Products whose inner step is not a multiplication and an addition. rewrites/pairwise.py finds them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilemm.fusion.formula import Formula, Output, Step
from tilemm.ir.primitives import Matmul, Product
from tilemm.ir.rules import Argument
from tilemm.ir.shapes import Shape

MERGES = {"sum": "add", "max": "maximum", "min": "minimum"}  # the op that joins two terms of each reduction


class Pairing(NamedTuple):
    term: Formula  # whose products 0 and 1 stand for an element of A and one of B
    kind: str

    def swapped(self) -> Pairing:
        return self._replace(term=self.term.with_products_exchanged())

    @property
    def inner_step(self) -> Formula:
        """With the result so far as its input."""
        steps, (term, dtype) = self.term.steps, self.term.outputs[0]
        steps += Step("input", (), dtype), Step(MERGES[self.kind], (len(steps), term), dtype)
        return replace(self.term, steps=steps, outputs=(Output(len(steps) - 1, dtype),))


@dataclass(frozen=True)
class Pairwise(Product):
    """It has a Matmul's shapes. Only the cut sees it, so it is not in the table."""

    name = "pairwise"
    pairing: Pairing | None = None

    def depth(self, a: Shape) -> Shape:
        return Matmul().depth(a)

    def shape(self, *args: Argument) -> Shape:
        return Matmul().shape(*args)
