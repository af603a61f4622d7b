"""A Program over leading axes that it does not know of, for vmap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilemm.ir.graph import Program
from tilemm.options import Options
from tilemm.runtime.arguments import Flattened
from tilemm.runtime.binding import MAX_VARIANTS
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.placement import common_device
from tilemm.runtime.runner import Runner


class BatchedProgram:
    def __init__(self, program: Program, options: Options, batches: Sequence[Sequence[bool]]) -> None:
        """`batches` has, for each leading axis, which arrays have it. The innermost comes first."""
        self._program, self._options, self._batches = program, options, batches
        self._runners: dict[Any, Runner] = {}

    def call(self, arrays: tuple[Any, ...], numbers: Sequence[Any]) -> list[Any]:
        flat = Flattened(arrays, {})
        if (runner := self._runners.get(key := tuple(flat.key))) is None:
            if len(self._runners) >= MAX_VARIANTS:
                self._runners.clear()
            runner = self._runners[key] = self._runner(flat)
        return runner.run(flat.addresses, runner.scalars(numbers))

    def _runner(self, flat: Flattened) -> Runner:
        assert flat.adapter
        names = [f"array {number}" for number in range(len(flat.arrays))]
        layouts, devices = zip(*map(flat.adapter.describe, flat.arrays, names), strict=True)
        lowered = Lowered.over_batches(self._program, layouts, self._batches, self._options.batch_invariant)
        return Runner(flat.adapter, common_device(names, devices), lowered, self._options)
