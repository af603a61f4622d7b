"""The one driver of the forward and the backward pass. Each library supplies a way to run a Program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tilemm.autodiff.passes import Backward, Gradient
from tilemm.ir.graph import Program


class Passes(ABC):
    """Of one call."""

    def __init__(self, gradient: Gradient) -> None:
        self.gradient, self.differentiable, self.hidden = gradient, gradient.differentiable, gradient.hidden

    @abstractmethod
    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        """Runs `gradient.forward`."""

    @abstractmethod
    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        """An array that is None lends only its shape: that of the function's array or result in its place."""

    def run_recorded(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        """As `run_backward`, but as a call that the library's autograd sees. Only torch needs it."""
        raise NotImplementedError

    def forward(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The function's results, and the residuals that `backward` needs."""
        gradient, returned = self.gradient, self.run_forward(arrays)
        residuals = [arrays[number] for number in gradient.kept] + [returned[number] for number in gradient.saved]
        return returned[: len(self.differentiable)], residuals

    def backward(self, residuals: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        """A gradient for each of the function's arrays. There and in `upstream`, None means that there is none."""
        gradient = self.gradient
        upstream = [one if has else None for one, has in zip(upstream, self.differentiable, strict=True)]
        backward = gradient.backward([one is not None for one in upstream])
        return self._gradients(self.run_backward, backward, residuals, upstream)

    def recorded_backward(self, residuals: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        """One that can be differentiated. `upstream` goes on with the gradients of the `hidden` residuals."""
        given = {number: one for number, one in enumerate(upstream) if one is not None}
        backward = self.gradient.plain_backward(tuple(given))
        return self._gradients(self.run_recorded, backward, residuals, list(given.values()))

    def _gradients(
        self, run: Callable[..., list[Any]], backward: Backward, residuals: Sequence[Any], upstream: Sequence[Any]
    ) -> list[Any]:
        gradient, (program, gives) = self.gradient, backward
        kept = dict(zip(gradient.kept, residuals, strict=False))
        arrays = [*map(kept.get, range(gradient.arrays)), *upstream, *residuals[len(kept) :]]
        found = dict(zip(gives, run(program, arrays), strict=True)) if gives else {}
        return list(map(found.get, range(gradient.arrays)))
