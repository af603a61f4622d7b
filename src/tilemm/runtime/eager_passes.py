"""Runs both passes on arrays that have their values, through their adapter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tilemm.autodiff.passes import Gradient
from tilemm.fusion.rewrites.complexes import has_complex_values
from tilemm.ir.graph import Program
from tilemm.options import Options
from tilemm.plan.tensors import Layout
from tilemm.runtime.binding import MAX_VARIANTS, Binding
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.passes import Passes
from tilemm.runtime.runner import Runner


class PreparedPasses:
    """What all calls with the same key share."""

    def __init__(self, binding: Binding, options: Options, gradient: Gradient) -> None:
        self.binding, self.gradient, self._options = binding, gradient, options
        # It cannot tell a conjugate view from the tensor itself.
        self._quick_reader = None if has_complex_values(gradient.forward) else binding.adapter.quick_reader(False)
        self._backward: dict[Any, Runner] = {}

    @cached_property
    def forward(self) -> Runner:
        return self._runner(self._lowered_forward)

    def run_backward(self, program: Program, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """The arrays' keys, which tell those that are None, also settle the program."""
        adapter, found = self.binding.adapter, self._quick_reader and self._quick_reader.read(*arrays)
        key: Any
        if found:
            key, addresses = found[0], found[2]
            for place, array in enumerate(arrays):
                if array is None:
                    addresses.insert(place, 0)
        else:
            read = [(None, 0, None) if array is None else adapter.read(array) for array in arrays]
            arrays, addresses = [entry[0] for entry in read], [entry[1] for entry in read]
            key = tuple(entry[2] for entry in read)
        if (runner := self._backward.get(key)) is None:
            layouts = [
                dense if array is None else adapter.describe(array, "a gradient").layout
                for dense, array in zip(self._dense_layouts(), arrays, strict=True)
            ]
            if len(self._backward) >= MAX_VARIANTS:
                self._backward.clear()
            runner = self._backward[key] = self._runner(self._lowered(program, layouts))
        return runner.run(addresses, runner.scalars(numbers))

    def run_recorded(self, program: Program, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        forms = [(layout.shape, layout.dtype) for layout in self.binding.lowered.arrays]
        return self.binding.adapter.call_program(program, self._options, arrays, forms, numbers)

    def lowered(self) -> dict[str, Lowered]:
        """Both passes by their names, for dense gradients of all the results."""
        backward = self._lowered(self.gradient.backward(self.gradient.differentiable).program, self._dense_layouts())
        return {"Forward": self._lowered_forward, "Backward": backward}

    @cached_property
    def _lowered_forward(self) -> Lowered:
        return self._lowered(self.gradient.forward, self.binding.lowered.arrays)

    def _dense_layouts(self) -> list[Any]:
        return self.gradient.backward_inputs(self._lowered_forward.declared)

    def _lowered(self, program: Program, layouts: Sequence[Layout]) -> Lowered:
        return Lowered.of(program, layouts, batch_invariant=self._options.batch_invariant)

    def _runner(self, lowered: Lowered) -> Runner:
        return Runner(self.binding.adapter, self.binding.device, lowered, self._options)


class EagerPasses(Passes):
    def __init__(self, prepared: PreparedPasses, addresses: list[int], numbers: Sequence[Any]) -> None:
        super().__init__(prepared.gradient)
        self._prepared, self._addresses, self._numbers = prepared, addresses, numbers

    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        runner = self._prepared.forward
        return runner.run(self._addresses, runner.scalars(self._numbers))

    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        return self._prepared.run_backward(program, arrays, self._numbers)

    def run_recorded(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        return self._prepared.run_recorded(program, arrays, self._numbers)
