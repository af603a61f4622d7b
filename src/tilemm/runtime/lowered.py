"""A Program for one set of layouts: its chain, and the way from a call's numbers to its kernels' scalars."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilemm.fusion.borrowing import with_borrowed_results
from tilemm.fusion.chain import Chain
from tilemm.fusion.cutting import cut
from tilemm.fusion.rewrites import rewritten_for
from tilemm.ir.graph import Program
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.rounding import convert_number
from tilemm.plan.tensors import Layout


class Lowered(NamedTuple):
    chain: Chain
    layouts: list[Layout]  # of the arrays, and then of the results
    numbers: Numbers

    @staticmethod
    def of(program: Program, arrays: Sequence[Layout], outs: Sequence[Layout] = ()) -> Lowered:
        """Results beyond the `outs` are newly allocated."""
        program, shapes = rewritten_for(program, [layout.shape for layout in arrays])
        chain = cut(program, shapes, [layout.strides for layout in (*arrays, *outs)])
        chain = chain if outs else with_borrowed_results(chain)
        results = [Layout.contiguous(result.shape, result.dtype) for result in chain.results[len(outs) :]]
        return Lowered(chain, [*arrays, *outs, *results], Numbers.of(program, shapes))

    @property
    def arrays(self) -> list[Layout]:
        return self.layouts[: self.chain.arrays]

    def scalars(self, numbers: Sequence[Any]) -> list[Any]:
        values = self.numbers.evaluate(numbers)
        assert values is not None, "the call has passed the same guards"
        return self.scalars_from(values)

    def scalars_from(self, values: Mapping[int, Any]) -> list[Any]:
        """`values` are those of the program's number nodes."""
        return [convert_number(values[node], dtype) for node, dtype in self.chain.scalars]
