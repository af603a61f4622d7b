"""The suite `science`: complex and symmetric products, against cuBLAS through eager torch."""

from __future__ import annotations

import math
from functools import partial

from tilemm.bench.workloads.workload import EAGER, PEERS, Inputs, Source, Tensor, Workload

_SIZE = 4096


def product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def gram(x: Tensor) -> Tensor:
    return x @ x.T


def _operands(source: Source, m: int, n: int, k: int) -> Inputs:
    return Inputs((source.normal(m, k), source.normal(k, n, deviation=1 / math.sqrt(k))))


def _rows(source: Source, m: int, n: int, k: int) -> Inputs:
    return Inputs((source.normal(m, k, deviation=k**-0.25),))


_against_cublas = partial(Workload, peers={EAGER: PEERS[EAGER]})
WORKLOADS = [
    *(
        _against_cublas(name, product, _operands, (_SIZE,) * 3, 4, dtype=dtype, precision=precision, layout="NN")
        for name, dtype, precision in (
            ("complex64, split", "complex64", "split"),
            ("complex64", "complex64", "ieee"),
            ("complex128", "complex128", "ieee"),
        )
    ),
    *(_against_cublas(f"x @ x.T, {m} rows", gram, _rows, (m, m, k)) for m, k in ((8192, 4096), (4096, 16384))),
]
