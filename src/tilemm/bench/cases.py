"""The problems that are timed, and their data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.plan.options import FAMILIES, Config
from tilemm.program import functions as tm
from tilemm.program.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

_RBF_GAMMA = 0.01


@dataclass(frozen=True)
class Function:
    """What follows the product. `inputs` has an "m", "n" or "mn" for each argument after it: the axes it varies on."""

    name: str
    epilogue: Callable[..., Any]
    in_torch: Callable[..., Any]  # takes the torch module first
    inputs: tuple[str, ...] = ()
    cublaslt: tuple[str, ...] | None = None  # the features with which cuBLASLt does all of it


PLAIN = Function("a @ b", lambda z: z, lambda torch, a, b: a @ b, cublaslt=())
RELU = Function("relu", tm.relu, lambda torch, a, b: torch.relu(a @ b), cublaslt=("relu",))
TANH_GELU = Function(
    "bias, tanh GELU",
    lambda z, bias: tm.gelu(z + bias, approximate="tanh"),
    lambda torch, a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh"),
    ("n",),
    ("bias", "gelu"),
)
ERF_GELU = Function(
    "bias, erf GELU",
    lambda z, bias: tm.gelu(z + bias),
    lambda torch, a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b)),
    ("n",),
)
RESIDUAL = Function(
    "bias, residual",
    lambda z, bias, residual: z + bias + residual,
    lambda torch, a, b, bias, residual: torch.addmm(bias, a, b) + residual,
    ("n", "mn"),
    ("bias", "residual"),
)
RBF = Function(
    "RBF kernel",
    lambda z, p, q: tm.exp(-_RBF_GAMMA * tm.maximum(p[:, None] + q - 2 * z, 0)),
    lambda torch, a, b, p, q: torch.exp(-_RBF_GAMMA * torch.clamp_min(p[:, None] + q - 2 * (a @ b), 0)),
    ("m", "n"),
)


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    dtype: DType = BFLOAT16
    layout: str = "NT"  # of A and B: N is row-major and T column-major
    function: Function = PLAIN
    batch: int = 1
    batched_b: bool = True  # otherwise one B serves the whole batch
    kernels: tuple[Config, ...] = (Config(),)
    torch_peers: tuple[str, ...] = ("eager torch",)
    products: int = 1  # of this size, in one call

    @property
    def shape(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        return sizes if self.batch == 1 else f"{self.batch} of {sizes}{', one B' * (not self.batched_b)}"

    @property
    def flops(self) -> int:
        return 2 * self.products * self.batch * self.m * self.n * self.k

    def arrays(self) -> list[NDArray[Any]]:
        """A, B and the epilogue's inputs: normal values, with B scaled so that the product's are too."""
        lead = (self.batch,) * (self.batch > 1)
        a = normal_values((*lead, self.m, self.k), self.layout[0], self.dtype, 1, 0)
        b = normal_values(
            (*lead * self.batched_b, self.k, self.n), self.layout[1], self.dtype, 1 / math.sqrt(self.k), 1
        )
        shapes = {"m": (self.m,), "n": (self.n,), "mn": (self.m, self.n)}
        return [
            a,
            b,
            *(normal_values(shapes[axes], "N", self.dtype, 1, 2 + i) for i, axes in enumerate(self.function.inputs)),
        ]


@cache
def _pool(seed: int) -> NDArray[Any]:
    """Repeating a pool is far quicker than drawing every value. Its length is prime, so rows still differ."""
    return np.random.default_rng(seed).standard_normal(1_000_003, np.float32)


def normal_values(shape: tuple[int, ...], order: str, dtype: DType, scale: float, seed: int) -> NDArray[Any]:
    values = (_pool(seed)[: math.prod(shape)] * scale).astype(dtype.numpy)
    return np.resize(values, shape) if order == "N" else np.resize(values, (*shape[:-2], shape[-1], shape[-2])).mT


ALL_TORCH_PEERS = ("eager torch", "torch.compile", "max-autotune")
_RUNGS = tuple(map(Config, FAMILIES))

DEFAULT = Case(4096, 4096, 4096, FLOAT16, function=RELU, torch_peers=())
DEFAULT_ON_CPU = Case(512, 512, 512, FLOAT16, function=RELU)

SUITES = {
    "plain": [
        *(Case(size, size, size, FLOAT16) for size in (128, 256, 512, 1024, 2048, 4096, 8192)),
        *(Case(4096, n, k) for n, k in ((8192, 4096), (6144, 4096), (14336, 4096), (4096, 14336))),
        Case(1, 4096, 4096, batch=64, batched_b=False),
        Case(8192, 3072, 768),
        Case(8192, 768, 3072),
        Case(1, 4096, 4096),
        Case(16, 14336, 4096),
        Case(64, 4096, 14336),
        Case(256, 6144, 4096),
        Case(256, 256, 65536),
        *(Case(4096, 4096, 4096, layout=layout) for layout in ("NN", "TN", "TT")),
        Case(1024, 1024, 128, batch=64),
    ],
    "unaligned": [
        Case(8192, 50257, 768, torch_peers=ALL_TORCH_PEERS[:2]),
        Case(4095, 4097, 4093, torch_peers=ALL_TORCH_PEERS[:2]),
    ],
    "fused": [
        Case(4096, 4096, 4096, FLOAT16, function=RELU, torch_peers=ALL_TORCH_PEERS),
        Case(8192, 3072, 768, function=TANH_GELU, torch_peers=ALL_TORCH_PEERS),
        Case(8192, 3072, 768, function=ERF_GELU, torch_peers=ALL_TORCH_PEERS),
        Case(8192, 768, 3072, function=RESIDUAL, torch_peers=ALL_TORCH_PEERS),
        Case(16384, 16384, 128, function=RBF, torch_peers=ALL_TORCH_PEERS),
    ],
    "ladder": [
        Case(4096, 4096, 4096, FLOAT16, kernels=_RUNGS, torch_peers=()),
        Case(4096, 8192, 4096, FLOAT32, kernels=_RUNGS[:3], torch_peers=()),
    ],
}
