"""Checks any fused function against float64, or exact integers, on the CPU.

The expected values come from running the plain function on NumPy arrays, with no tracer and no op table. The Program
serves only to choose a sample of a large problem, and to work out how far each element may be off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.fusion.rewrites import rewritten
from tilemm.ir.primitives import Array
from tilemm.runtime.binding import Binder
from tilemm.testing import accuracy, bounds
from tilemm.testing.allowance import Allowance
from tilemm.testing.plain import plain
from tilemm.testing.sampling import Sample
from tilemm.tracing.pytree import leaves


class Reference:
    def __init__(
        self,
        function: Callable[..., Any],
        twin: Callable[..., Any],
        arrays: Sequence[NDArray[Any]],
        axes: Sequence[str] | None = None,
        precision: str | None = None,
    ) -> None:
        """`twin` is the function for NumPy arrays, perhaps the same one. For `axes`, see sampling.py."""
        bound = Binder(function).bind(tuple(arrays), {}, None, None)
        program = rewritten(bound.trace.program)
        numbers = bound.lowered.numbers.evaluate(bound.trace.outside_numbers() or [])
        assert numbers is not None
        self.results, self._positions = bound.chain.results, program.results
        self._sample = sample = Sample(program, [array.shape for array in arrays], axes)
        inputs = {
            position: plain(sample.of(position, arrays[node.op.number]))
            for position, node in enumerate(program.nodes)
            if isinstance(node.op, Array)
        }
        with np.errstate(all="ignore"):
            exact = leaves(twin(*inputs.values()))
            allowance = Allowance(program, sample, numbers | {p: np.asarray(x) for p, x in inputs.items()}, precision)
            self._expected = [allowance.around(*pair) for pair in zip(program.results, exact, strict=True)]

    def check(self, results: Sequence[NDArray[Any]]) -> accuracy.Accuracy:
        found = []
        for position, got, buffer, (value, error) in zip(
            self._positions, results, self.results, self._expected, strict=True
        ):
            found.append(accuracy.compare(self._sample.of(position, got), bounds.saturated(value, buffer.dtype), error))
        return accuracy.worst(found)
