"""The forward and the backward pass of a call whose arrays want gradients. A library's autograd drives them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from tilemm.autodiff.passes import Gradient
from tilemm.fusion.chain import Chain
from tilemm.ir.graph import Program
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.shapes import infer_shapes
from tilemm.options import Options
from tilemm.plan.tensors import Layout
from tilemm.runtime.binding import MAX_VARIANTS, Binding, chain_for
from tilemm.runtime.placement import backend_for
from tilemm.runtime.runner import Runner


class Passes:
    def __init__(self, binding: Binding, options: Options, values: Mapping[int, Any], wanted: Collection[int]) -> None:
        self._binding, self._options = binding, options
        self._gradient = gradient = Gradient(binding.trace.program, binding.shapes, values, wanted)
        self.differentiable = gradient.differentiable
        self._backward: dict[Any, tuple[Runner, Numbers, tuple[int, ...]]] = {}

    @cached_property
    def _forward(self) -> tuple[Runner, Numbers]:
        return self._prepare(self._gradient.forward, self._binding.layouts[: self._binding.chain.arrays])

    def forward(
        self, arrays: Sequence[Any], addresses: list[int], numbers: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """The function's results, and the arrays that `backward` needs."""
        results = _run(*self._forward, addresses, numbers)
        return results[: len(self.differentiable)], self._gradient.residuals(arrays, results)

    def backward(self, saved: Sequence[Any], upstream: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """A gradient for each of the function's arrays. There and in `upstream`, None means that there is none."""
        binding, arrays = self._binding, self._gradient.backward_arrays(saved, upstream)
        read = [(None, 0, None) if array is None else binding.adapter.read(array) for array in arrays]
        key = tuple(entry[2] for entry in read)
        if (ready := self._backward.get(key)) is None:
            layouts = [
                binding.layouts[number] if array is None else binding.adapter.describe(array, "a gradient").layout
                for number, (array, _, _) in enumerate(read)
            ]
            program, gives = self._gradient.backward([gradient is not None for gradient in upstream])
            if len(self._backward) >= MAX_VARIANTS:
                self._backward.clear()
            ready = self._backward[key] = (*self._prepare(program, layouts), gives)
        runner, number_nodes, gives = ready
        found = dict(zip(gives, _run(runner, number_nodes, [entry[1] for entry in read], numbers), strict=True))
        return [found.get(number) for number in range(binding.chain.arrays)]

    def explain(self) -> str:
        """The launches of both passes, for dense gradients of all the results."""
        binding, gradient = self._binding, self._gradient
        forward, layouts = self._lower(gradient.forward, binding.layouts[: binding.chain.arrays])
        results = layouts[forward.arrays :]
        arrays = [*binding.layouts, *(results[number] for number in gradient.saved)]
        passes = {
            "Forward": (forward, layouts),
            "Backward": self._lower(gradient.backward(self.differentiable).program, arrays),
        }
        backend = backend_for(self._options.device, binding.device)
        return "\n".join(f"{name}: {backend.explain(*lowered, self._options)}" for name, lowered in passes.items())

    @staticmethod
    def _lower(program: Program, arrays: list[Layout]) -> tuple[Chain, list[Layout]]:
        return chain_for(program, infer_shapes(program, [layout.shape for layout in arrays]), arrays)

    def _prepare(self, program: Program, arrays: list[Layout]) -> tuple[Runner, Numbers]:
        binding, shapes = self._binding, infer_shapes(program, [layout.shape for layout in arrays])
        runner = Runner(binding.adapter, binding.device, *chain_for(program, shapes, arrays), self._options)
        return runner, Numbers(program, shapes)


def _run(runner: Runner, number_nodes: Numbers, addresses: list[int], numbers: Sequence[Any]) -> list[Any]:
    values = number_nodes.evaluate(numbers)
    assert values is not None, "the call has passed the same guards"
    return runner.run(addresses, runner.scalars(values))
