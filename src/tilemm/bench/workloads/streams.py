"""The suite `streams`: functions that make an N x N matrix only to consume it."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from tilemm.bench.workloads.workload import EAGER, PEERS, Function, Inputs, Source, Tensor, Workload

HEADS, CAP = 32, 30.0


def gaussian(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    squared = (x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * (x @ y.T)
    return torch.exp(-squared).to(v.dtype) @ v


def _points(source: Source, m: int, n: int, k: int) -> Inputs:
    x, y = (source.normal(rows, k, deviation=k**-0.5) for rows in (m, n))
    return Inputs((x, y, source.normal(n, k)))


def attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, is_causal=True)


def _on_cudnn(function: Function) -> Function:
    def call(*arguments: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return function(*arguments)

    return call


def _capped(scores: Tensor, *positions: Tensor) -> Tensor:
    return CAP * torch.tanh(scores * (1 / CAP))


def capped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _capped(q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def _flexible(function: Function) -> Function:
    return partial(torch.compile(flex_attention, dynamic=False), score_mod=_capped)


def _heads(source: Source, m: int, n: int, k: int) -> Inputs:
    return Inputs(tuple(source.normal(1, HEADS, rows, k) for rows in (m, n, n)))


def search(count: int, rounds: bool, queries: Tensor, corpus: Tensor) -> Tensor:
    """Ties leave the indices open, so only the values are checked. But each contender must still find both."""
    scores = queries @ corpus.T
    values, indices = (scores.to(corpus.dtype) if rounds else scores).topk(min(count, len(corpus)))
    return torch.where(indices >= 0, values, 0)


def _queries(source: Source, m: int, n: int, k: int) -> Inputs:
    return Inputs((source.normal(m, k), source.weight(n, k)))


def _search(name: str, count: int, sizes: tuple[int, ...], rounds: bool = False) -> Workload:
    """torch always ranks scores that are rounded to 16 bits. tilemm does so only if it is told to."""
    return Workload(name, partial(search, count, rounds), _queries, sizes, by_rows=(0,), dtype="float16")


_attention = partial(Workload, inputs=_heads, sizes=(4096, 4096, 128), dtype="float16")
_FUSED = {EAGER: PEERS[EAGER], "cuDNN": _on_cudnn}
WORKLOADS = [
    Workload("Gaussian kernel times 64 columns", gaussian, _points, (32768, 32768, 64), 2, (0,), "float16"),
    _attention("attention", attention, products=2 * HEADS, peers=_FUSED),
    _attention("causal attention", causal_attention, products=HEADS, peers=_FUSED),
    _attention("capped attention", capped_attention, products=2 * HEADS, peers={**PEERS, "flex_attention": _flexible}),
    _search("top 10", 10, (8192, 131072, 128)),
    _search("top 10 of rounded scores", 10, (8192, 131072, 128), rounds=True),
    _search("top 100", 100, (1024, 1048576, 768)),
]
