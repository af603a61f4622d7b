"""The one driver of the forward and the backward pass. Each library supplies a way to run a Program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any

from tilemm.autodiff.passes import Gradient
from tilemm.ir.graph import Program


class Passes(ABC):
    """Of one call."""

    def __init__(self, gradient: Gradient) -> None:
        self.gradient, self.differentiable = gradient, gradient.differentiable

    @abstractmethod
    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        """Runs `gradient.forward`."""

    @abstractmethod
    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        """An array that is None lends only its shape: that of the function's array or result in its place."""

    def forward(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The function's results, and the residuals that `backward` needs."""
        gradient, returned = self.gradient, self.run_forward(arrays)
        residuals = [arrays[number] for number in gradient.kept] + [returned[number] for number in gradient.saved]
        return returned[: len(self.differentiable)], residuals

    def backward(
        self, residuals: Sequence[Any], upstream: Sequence[Any], wanted: Container[int] | None = None
    ) -> list[Any]:
        """A gradient for each of the function's arrays. There and in `upstream`, None means that there is none."""
        gradient = self.gradient
        upstream = [one if has else None for one, has in zip(upstream, self.differentiable, strict=True)]
        backward = gradient.backward([one is not None for one in upstream])
        program, gives = backward if wanted is None else backward.only(wanted)
        kept = dict(zip(gradient.kept, residuals, strict=False))
        arrays = [*map(kept.get, range(gradient.arrays)), *upstream, *residuals[len(kept) :]]
        found = dict(zip(gives, self.run_backward(program, arrays), strict=True)) if gives else {}
        return list(map(found.get, range(gradient.arrays)))
