"""A Program under torch.func's transforms, or with tangents. Each derivative and each batch is such a call again.

Which arrays want a derivative is known only when it is asked for, level by level. So nothing is saved but the arrays,
and a derivative computes again what it needs of the forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd import forward_ad

from tilemm.autodiff.derivatives import Derivative
from tilemm.errors import TraceError
from tilemm.frameworks.deferred import check_mapped_axes, pullback_of, pushforward_of
from tilemm.frameworks.torch.examples import check_guards, examples_of
from tilemm.interop.torch_internals import with_forward_mode
from tilemm.ir.graph import Program
from tilemm.ir.shapes import Shape

Batches = tuple[tuple[bool, ...], ...]  # for each leading axis, the innermost first, the arrays that have it
FIRST_GRADIENTS_ONLY = (
    "On DTensors a fused function has first gradients only: no create_graph=True, forward mode or torch.func. "
    "Call it on the local tensors, or use torch's own operations there."
)


@dataclass(frozen=True)
class Call:
    program: Program
    numbers: Sequence[Any]
    run_plainly: Callable[[Call, Sequence[Any]], list[Any]]  # on tensors that no transform wraps
    batches: Batches = ()

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        return list(_Transformed.apply(self, *tensors))

    def own_shapes(self, tensors: Sequence[Any]) -> list[Shape]:
        """Without the axes of the batches."""
        return [tuple(x.shape[sum(has[number] for has in self.batches) :]) for number, x in enumerate(tensors)]

    def gradients(self, tensors: Sequence[Any], wanted: tuple[int, ...], upstream: dict[int, Any]) -> dict[int, Any]:
        derivative = pullback_of(self.program, *self._examples(tensors), wanted, tuple(upstream))
        batches = tuple((*has, *[True] * len(upstream)) for has in self.batches)
        found = self._derived(derivative, batches, [*tensors, *upstream.values()])
        for number, gradient in found.items():
            shared = [axis for axis, has in enumerate(reversed(self.batches)) if not has[number]]
            found[number] = gradient.sum(shared) if shared else gradient
        return found

    def tangents(self, tensors: Sequence[Any], given: dict[int, Any]) -> dict[int, Any]:
        derivative = pushforward_of(self.program, *self._examples(tensors), tuple(given))
        batches = tuple((*has, *(has[number] for number in given)) for has in self.batches)
        return self._derived(derivative, batches, [*tensors, *given.values()])

    def _examples(self, tensors: Sequence[Any]) -> tuple[tuple[Shape, ...], tuple[Any, ...]]:
        return examples_of(self.program, self.own_shapes(tensors), self.numbers)

    def _derived(self, derivative: Derivative, batches: Batches, tensors: Sequence[Any]) -> dict[int, Any]:
        if not derivative.gives:
            return {}
        call = replace(self, program=derivative.program, batches=batches)
        check_guards(call.program, call.own_shapes(tensors), self.numbers)
        return dict(zip(derivative.gives, call(tensors), strict=True))


def _present(values: Sequence[Any]) -> dict[int, Any]:
    return {number: value for number, value in enumerate(values) if value is not None}


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(call: Call, *tensors: Any) -> tuple[Any, ...]:
        if any(type(tensor).__name__ == "DTensor" for tensor in tensors):  # a transform's wrapper hid that
            raise TraceError(FIRST_GRADIENTS_ONLY)
        return tuple(call.run_plainly(call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.call, *tensors = inputs
        ctx.forms = [(result.shape, result.dtype) for result in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # a gradient of zeros would cost work, and could meet an infinity

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        tensors, wanted = ctx.saved_tensors, tuple(n for n, needs in enumerate(ctx.needs_input_grad[1:]) if needs)
        found = ctx.call.gradients(tensors, wanted, _present(upstream))
        return None, *map(found.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        # torch switches forward mode off here, and an outer level's tangents would silently be lost.
        with with_forward_mode(True):
            tensors = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            found = ctx.call.tangents(tensors, _present(tangents))
        for number, (shape, dtype) in enumerate(ctx.forms):
            if number not in found and (dtype.is_floating_point or dtype.is_complex):  # torch takes no None for these
                found[number] = torch.zeros(shape, dtype=dtype, device=tensors[0].device)
        return tuple(map(found.get, range(len(ctx.forms))))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], call: Call, *tensors: Any) -> tuple[tuple[Any, ...], int]:
        axes = in_dims[1:]
        check_mapped_axes(call.program, [x.ndim for x in tensors], axes)
        batched = replace(call, batches=(*call.batches, tuple(axis is not None for axis in axes)))
        return tuple(batched([x if a is None else x.movedim(a, 0) for x, a in zip(tensors, axes, strict=True)])), 0
