"""One row of a suite, its peers, and the makings of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from tilemm.bench.suites import cut_size

Tensor = Any
Function = Callable[..., Tensor]

# Each makes its own form of the workload's function.
EAGER, COMPILED = "eager torch", "torch.compile"
PEERS: Mapping[str, Callable[[Function], Function]] = {
    EAGER: lambda function: function,
    COMPILED: lambda function: torch.compile(function, dynamic=False),
}


class Inputs(NamedTuple):
    arguments: tuple[Tensor, ...]
    upstream: Tensor | None = None  # the gradient of a result that is no scalar
    fewest_bytes: int | None = None  # that a contender reads, where each reads only some of the arguments

    @property
    def trained(self) -> list[Tensor]:
        return [argument for argument in self.arguments if getattr(argument, "requires_grad", False)]

    def run(self, function: Function) -> list[Tensor]:
        """The result, and then the gradient of each argument that requires one."""
        result, trained = function(*self.arguments), self.trained
        return [result.detach(), *(torch.autograd.grad(result, trained, self.upstream) if trained else ())]


class Source:
    """Seeded random tensors, made where they are used."""

    def __init__(self, dtype: str, device: str, seed: int) -> None:
        self.dtype, self.device = getattr(torch, dtype), device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0, deviation: float = 1) -> Tensor:
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.normal_(mean, deviation, generator=self._generator)

    def weight(self, outputs: int, inputs: int) -> Tensor:
        """Its product is as large as the other operand."""
        return self.normal(outputs, inputs, deviation=1 / math.sqrt(inputs))

    def indices(self, count: int, below: int) -> Tensor:
        return torch.randint(below, (count,), device=self.device, generator=self._generator)


@dataclass(frozen=True)
class Workload:
    name: str
    function: Function
    inputs: Callable[..., Inputs]  # takes a Source, and then the sizes
    sizes: tuple[int, ...]
    products: int = 1  # of those sizes, forward and backward
    # The arguments that have a row for each row of the result, or for each term of a result that is a mean.
    # The reference takes them a chunk at a time.
    by_rows: tuple[int, ...] = ()
    dtype: str = "bfloat16"
    precision: str = "ieee"
    layout: str = "NT"
    peers: Mapping[str, Callable[[Function], Function]] = field(default_factory=lambda: PEERS)
    # Where `function` calls tilemm, torch's own best way to the same result, and a plain one for float64.
    peers_function: Function | None = None
    exact_function: Function | None = None

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.sizes))

    @property
    def flops(self) -> int:
        return 2 * self.products * math.prod(self.sizes)

    @property
    def eps(self) -> float:
        """The unit of its bounds. In a wide type no last rounding hides the error of a long sum."""
        own = torch.finfo(getattr(torch, self.dtype))
        return float(own.eps * (1 if own.bits == 16 else math.sqrt(self.sizes[-1])))

    def make_inputs(self, device: str, seed: int) -> Inputs:
        return self.inputs(Source(self.dtype, device, seed), *self.sizes)

    def cut_down(self, limit: int) -> Workload:
        return replace(self, sizes=tuple(cut_size(size, limit) for size in self.sizes))
