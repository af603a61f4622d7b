"""Runs both passes on arrays that have their values, through their adapter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tilemm.autodiff.passes import Gradient
from tilemm.ir.graph import Program
from tilemm.options import Options
from tilemm.runtime.binding import MAX_VARIANTS, Binding
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.passes import Passes
from tilemm.runtime.runner import Runner


class PreparedPasses:
    """What all calls with the same key share."""

    def __init__(self, binding: Binding, options: Options, gradient: Gradient) -> None:
        self.binding, self.gradient, self._options = binding, gradient, options
        self._backward: dict[Any, Runner] = {}

    @cached_property
    def forward(self) -> Runner:
        return self._runner(self._lowered_forward)

    def backward(self, program: Program, read: Sequence[tuple[Any, int, Any]]) -> Runner:
        """`read` has what the adapter found for each array. The keys there also settle the program."""
        if (runner := self._backward.get(key := tuple(entry[2] for entry in read))) is None:
            layouts = [
                dense if array is None else self.binding.adapter.describe(array, "a gradient").layout
                for dense, (array, _, _) in zip(self._dense_layouts(), read, strict=True)
            ]
            if len(self._backward) >= MAX_VARIANTS:
                self._backward.clear()
            runner = self._backward[key] = self._runner(Lowered.of(program, layouts))
        return runner

    def lowered(self) -> dict[str, Lowered]:
        """Both passes by their names, for dense gradients of all the results."""
        backward = Lowered.of(self.gradient.backward(self.gradient.differentiable).program, self._dense_layouts())
        return {"Forward": self._lowered_forward, "Backward": backward}

    @cached_property
    def _lowered_forward(self) -> Lowered:
        return Lowered.of(self.gradient.forward, self.binding.lowered.arrays)

    def _dense_layouts(self) -> list[Any]:
        return self.gradient.backward_inputs(self._lowered_forward.layouts)

    def _runner(self, lowered: Lowered) -> Runner:
        return Runner(self.binding.adapter, self.binding.device, lowered, self._options)


class EagerPasses(Passes):
    def __init__(self, prepared: PreparedPasses, addresses: list[int], numbers: Sequence[Any]) -> None:
        super().__init__(prepared.gradient)
        self._prepared, self._addresses, self._numbers = prepared, addresses, numbers

    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        runner = self._prepared.forward
        return runner.run(self._addresses, runner.lowered.scalars(self._numbers))

    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        adapter = self._prepared.binding.adapter
        read = [(None, 0, None) if array is None else adapter.read(array) for array in arrays]
        runner = self._prepared.backward(program, read)
        return runner.run([entry[1] for entry in read], runner.lowered.scalars(self._numbers))
