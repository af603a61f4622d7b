"""A Program for one set of layouts: its chain, and the way from a call's numbers to its kernels' scalars."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilemm.fusion.batching import with_batch
from tilemm.fusion.borrowing import with_borrowed_results
from tilemm.fusion.chain import Chain
from tilemm.fusion.cutting import cut
from tilemm.fusion.rewrites import rewritten_for
from tilemm.fusion.rewrites.complexes import Strided, has_complex_values, in_real_arithmetic
from tilemm.ir.dtypes import Kind
from tilemm.ir.graph import Program
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.rounding import convert_number
from tilemm.ir.shapes import Shape
from tilemm.plan.tensors import Layout


def as_reals(layout: Layout) -> Layout:
    """The same memory. A complex array has its parts along one more axis."""
    if layout.dtype.kind is not Kind.COMPLEX:
        return layout
    strides = (*(2 * stride for stride in layout.strides), 1)
    return Layout((*layout.shape, 2), strides, layout.dtype.real, layout.misalignment)


def batch_sizes(shapes: Sequence[Shape], batches: Sequence[Sequence[bool]]) -> list[int]:
    """The leading axes of every result."""
    sizes = []
    for level, has_axis in enumerate(batches):
        array = has_axis.index(True)
        outer_axes = sum(outer[array] for outer in batches[level + 1 :])
        sizes.append(shapes[array][outer_axes])
    return sizes[::-1]


class Lowered(NamedTuple):
    chain: Chain
    layouts: list[Layout]  # of the arrays, and then of the results, as the chain sees them
    numbers: Numbers
    declared: list[Layout]  # and as the caller does, for whom a pair of reals can be one complex element

    @staticmethod
    def of(
        program: Program, arrays: Sequence[Layout], outs: Sequence[Layout] = (), batch_invariant: bool = False
    ) -> Lowered:
        """Results beyond the `outs` are newly allocated."""
        if not has_complex_values(program):
            return Lowered._of_reals(program, arrays, outs, batch_invariant)
        strided = [Strided(x.shape, x.strides, x.conjugated) for x in (*arrays, *outs)]
        real = in_real_arithmetic(program, strided[: len(arrays)], strided[len(arrays) :], batch_invariant)
        lowered = Lowered._of_reals(real, [*map(as_reals, arrays)], [*map(as_reals, outs)], batch_invariant)
        declared = [*arrays, *outs]
        for result, layout in zip(program.results[len(outs) :], lowered.layouts[len(declared) :], strict=True):
            node = program.nodes[result]
            declared.append(Layout.contiguous(layout.shape[: node.ndim], node.dtype))
        return lowered._replace(declared=declared)

    @staticmethod
    def over_batches(
        program: Program, arrays: Sequence[Layout], batches: Sequence[Sequence[bool]], batch_invariant: bool
    ) -> Lowered:
        """`batches` has, for each leading axis, which arrays have it. The innermost comes first."""
        counts = [sum(has_axis[number] for has_axis in batches) for number in range(len(arrays))]
        own = [x._replace(shape=x.shape[n:], strides=x.strides[n:]) for x, n in zip(arrays, counts, strict=True)]
        lowered = Lowered.of(program, own, (), batch_invariant)
        chain, sizes = lowered.chain, batch_sizes([x.shape for x in arrays], batches)
        for size, has_axis in zip(reversed(sizes), batches, strict=True):
            chain = with_batch(chain, size, has_axis)
        declared = [*arrays, *(Layout.contiguous((*sizes, *x.shape), x.dtype) for x in lowered.results)]
        return Lowered(chain, [*map(as_reals, declared)], lowered.numbers, declared)

    @staticmethod
    def _of_reals(program: Program, arrays: Sequence[Layout], outs: Sequence[Layout], batch_invariant: bool) -> Lowered:
        program, shapes = rewritten_for(program, [layout.shape for layout in arrays], batch_invariant)
        chain = cut(program, shapes, [layout.strides for layout in (*arrays, *outs)])
        chain = chain if outs else with_borrowed_results(chain)
        results = [Layout.contiguous(result.shape, result.dtype) for result in chain.results[len(outs) :]]
        layouts = [*arrays, *outs, *results]
        return Lowered(chain, layouts, Numbers.of(program, shapes), layouts)

    @property
    def arrays(self) -> list[Layout]:
        return self.declared[: self.chain.arrays]

    @property
    def results(self) -> list[Layout]:
        return self.declared[self.chain.arrays :]

    @property
    def has_complex_arrays(self) -> bool:
        return any(layout.dtype.kind is Kind.COMPLEX for layout in self.declared)

    def scalars(self, numbers: Sequence[Any]) -> list[Any]:
        values = self.numbers.evaluate(numbers)
        assert values is not None, "the call has passed the same guards"
        return self.scalars_from(values)

    def scalars_from(self, values: Mapping[int, Any]) -> list[Any]:
        """`values` are those of the program's number nodes."""
        return [convert_number(values[node], dtype) for node, dtype in self.chain.scalars]
