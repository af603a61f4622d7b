"""The suites of `tilemm bench` that need no framework."""

from __future__ import annotations

import math
import random
from dataclasses import replace
from functools import partial

from tilemm.bench.cases import VENDOR, Case, Entrant, Function
from tilemm.ir.dtypes import E4M3, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64
from tilemm.options import FAMILIES, Config

RELU = Function("relu(a @ b)", (), "relu", lambda torch, a, b: torch.relu(a @ b))
TANH_GELU = Function(
    "gelu(a @ b + bias, approximate='tanh')",
    (("bias", "n"),),
    "bias, tanh GELU",
    lambda torch, a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh"),
)
ERF_GELU = Function(
    "gelu(a @ b + bias)",
    (("bias", "n"),),
    "bias, erf GELU",
    lambda torch, a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b)),
)
RESIDUAL = Function(
    "a @ b + bias + residual",
    (("bias", "n"), ("residual", "mn")),
    "bias, residual",
    lambda torch, a, b, bias, residual: torch.addmm(bias, a, b) + residual,
)
RBF = Function(
    "exp(-0.01 * maximum(p[:, None] + q - 2 * (a @ b), 0))",
    (("p", "m"), ("q", "n")),
    "RBF kernel",
    lambda torch, a, b, p, q: torch.exp(-0.01 * torch.clamp_min(p[:, None] + q - 2 * (a @ b), 0)),
)

TORCH_PEERS = ("eager torch", "torch.compile", "max-autotune")
_RUNGS: tuple[Entrant, ...] = (VENDOR, *map(Config, FAMILIES))
_CUBES = 128, 256, 512, 1024, 2048, 4096, 8192
_WIDE = 4096, 8192, 4096
_SMALL_FLOAT32 = (
    *((size, size, size) for size in (256, 512, 1024)),
    *((m, 4096, 4096) for m in (1, 16, 32)),
    *((64, 64, 4096), (256, 256, 65536)),
)
_SWEPT_SHAPES = 200


def sweep(seed: int) -> list[Case]:
    """Random products of the kind that models have. Two thirds are NT."""
    rng = random.Random(seed)

    def log_uniform(least: int, most: int, unit: int) -> int:
        return unit * round(least * math.pow(most / least, rng.random()) / unit)

    def drawn(number: int) -> Case:
        m, n, k = log_uniform(1, 16384, 1), log_uniform(512, 20_000, 64), log_uniform(512, 20_000, 64)
        return Case(m, n, k, layout="NN" if number % 3 == 2 else "NT", peers=())

    return list(map(drawn, range(_SWEPT_SHAPES)))


SUITES = {
    "plain": [
        *(Case(size, size, size, FLOAT16) for size in _CUBES),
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
    "unaligned": [Case(8192, 50257, 768, peers=TORCH_PEERS[:2]), Case(4095, 4097, 4093, peers=TORCH_PEERS[:2])],
    "fused": [
        Case(4096, 4096, 4096, FLOAT16, function=RELU, peers=TORCH_PEERS),
        Case(8192, 3072, 768, function=TANH_GELU, peers=TORCH_PEERS),
        Case(8192, 3072, 768, function=ERF_GELU, peers=TORCH_PEERS),
        Case(8192, 768, 3072, function=RESIDUAL, peers=TORCH_PEERS),
        Case(16384, 16384, 128, function=RBF, peers=TORCH_PEERS),
    ],
    "types": [
        *(Case(*_WIDE, FLOAT32, precision=precision, peers=()) for precision in ("ieee", "split", "tf32")),
        Case(*_WIDE, FLOAT64, peers=()),
        Case(*_WIDE, INT8, peers=("torch._int_mm",)),
        Case(*_WIDE, E4M3, peers=("torch._scaled_mm",)),
        *(Case(4096, 4096, 4096, dtype, "NN", peers=("CuPy",)) for dtype in (INT32, INT64)),
    ],
    "float32": [Case(*sizes, FLOAT32, peers=()) for sizes in _SMALL_FLOAT32],
    "ladder": [
        *(Case(size, size, size, FLOAT16, kernels=_RUNGS, peers=()) for size in _CUBES),
        Case(*_WIDE, FLOAT32, kernels=_RUNGS[:4], peers=()),
    ],
    "sweep": sweep(2030),
}
TYPES_ON_THE_CPU = [Case(1024, 1024, 1024, dtype, "NN") for dtype in (FLOAT16, INT32, FLOAT32)]


def cut_size(size: int, limit: int) -> int:
    """A size that is cut keeps its distance to the next multiple of 16, so an unaligned one stays unaligned."""
    shortfall = -size % 16
    return min(size, limit - shortfall)


def cut_down(cases: list[Case], limit: int) -> list[Case]:
    """The same problems, small enough for a slow device."""
    cut = partial(cut_size, limit=limit)
    smaller = (replace(case, m=cut(case.m), n=cut(case.n), k=cut(case.k), batch=min(case.batch, 2)) for case in cases)
    return list(dict.fromkeys(smaller))
