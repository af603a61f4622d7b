"""A grouped product on the CPU: a dense problem for each group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import DType
from tilemm.ir.primitives.groups import group_slices
from tilemm.plan.problem import Problem
from tilemm.plan.tensors import Tensor

Array = NDArray[Any]
Multiply = Callable[[Array, Array], Array]


class CpuGroups:
    def __init__(self, problem: Problem, vector: Callable[[Tensor], Array]) -> None:
        """`vector` reads one of the groups' arrays."""
        assert problem.groups
        self._ragged, self._gather = problem.ragged, problem.groups.gather
        length = problem.m if problem.ragged is Ragged.ROWS else problem.k
        self._groups = group_slices(vector(problem.groups.sizes), length)
        self._indices = self._gather and vector(self._gather.indices)

    def multiply(self, a: Array, b: Array, block: tuple[slice, ...], dtype: DType, dense: Multiply) -> Array:
        """One block of the result. The operands are whole, with the groups as their inner batches."""
        outer, inner, rows, columns = block
        sums = np.zeros([cut.stop - cut.start for cut in block], dtype.numpy)
        for number, group in enumerate(self._groups):
            own = slice(number, number + 1)
            if self._ragged is Ragged.ROWS:
                if (start := max(group.start, rows.start)) < (end := min(group.stop, rows.stop)):
                    left = self._lines(0, a[outer, own], slice(start, end), axis=2)
                    sums[:, :, start - rows.start : end - rows.start] = dense(left, b[outer, own, columns])
            elif inner.start <= number < inner.stop and group.start < group.stop:
                left = self._lines(0, a[outer, own, rows], group, axis=3)
                right = self._lines(1, b[outer, own, columns], group, axis=3)
                sums[:, number - inner.start] = dense(left, right)[:, 0]
        return sums

    def _lines(self, side: int, operand: Array, wanted: slice, axis: int) -> Array:
        before: tuple[Any, ...] = (slice(None),) * axis
        if self._gather is None or self._indices is None or side != self._gather.side:
            return operand[*before, wanted]
        indices = self._indices[wanted]
        exists = (indices >= 0) & (indices < self._gather.lines)
        lines: Array = operand[*before, np.where(exists, indices, 0)]
        lines[*before, ~exists] = 0
        return lines
