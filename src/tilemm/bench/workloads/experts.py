"""The suite `experts`: grouped products, and whole layers of SwiGLU experts, against torch's `grouped_mm`."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F

from tilemm.bench.workloads.workload import Inputs, Source, Tensor, Workload
from tilemm.built_ins import grouped_matmul, mixture

EXPERTS, CHOICES = 128, 8
_FAVOURITISM = 0.3  # of a router: the deviation of each expert's bias, beside scores of deviation 1


def _routed(source: Source, tokens: int, experts: int, choices: int) -> tuple[Tensor, Tensor]:
    scores = source.normal(tokens, experts).float() + _FAVOURITISM * source.normal(experts).float()
    best, ids = scores.topk(choices)
    return ids, best.softmax(-1).to(source.dtype)


def _stacked(source: Source, count: int, outputs: int, inputs: int) -> Tensor:
    return source.weight(count * outputs, inputs).view(count, outputs, inputs)


def product(x: Tensor, weights: Tensor, sizes: Tensor, ends: Tensor) -> Tensor:
    return grouped_matmul(x, weights.mT, sizes)


def torchs_product(x: Tensor, weights: Tensor, sizes: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, weights.mT, offs=ends)


def exact_product(x: Tensor, weights: Tensor, sizes: Tensor, ends: Tensor) -> Tensor:
    return torch.cat([rows @ weight.T for rows, weight in zip(x.split(sizes.tolist()), weights, strict=True)])


def _product_inputs(groups: int, choices: int, source: Source, m: int, n: int, k: int) -> Inputs:
    sizes = _routed(source, m // choices, groups, choices)[0].flatten().bincount(minlength=groups).int()
    return Inputs((source.normal(m, k), _stacked(source, groups, n, k), sizes, sizes.cumsum(0, dtype=torch.int32)))


def swiglu(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return (F.silu(gate) * up) @ down.T


def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return mixture(swiglu, x, ids, weights, gate_up, down)


def torchs_layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """It never waits for the host."""
    in_order, order = ids.flatten().sort()
    ends = torch.searchsorted(in_order, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[places].view(*ids.shape, -1) * weights[..., None]).sum(1)


def exact_layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    in_order, order = ids.flatten().sort()
    groups = x[order // ids.shape[1]].split(in_order.bincount(minlength=len(down)).tolist())
    results = torch.cat([swiglu(*own) for own in zip(groups, gate_up, down, strict=True)])
    return (results[order.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1)


def layer_inputs(trains: bool, source: Source, tokens: int, width: int, hidden: int) -> Inputs:
    ids, weights = _routed(source, tokens, EXPERTS, CHOICES)
    params = _stacked(source, EXPERTS, 2 * hidden, width), _stacked(source, EXPERTS, width, hidden)
    x, *others = (one.requires_grad_(trains) for one in (source.normal(tokens, width), weights, *params))
    return Inputs((x, ids, *others), source.normal(tokens, width) if trains else None)


def _product(groups: int, choices: int, sizes: tuple[int, ...]) -> Workload:
    name, inputs = f"product in {groups} groups", partial(_product_inputs, groups, choices)
    return Workload(name, product, inputs, sizes, peers_function=torchs_product, exact_function=exact_product)


def _layer(name: str, sizes: tuple[int, ...], trains: bool = False) -> Workload:
    products = 3 * CHOICES  # gate, up and down
    if trains:
        name, products = f"{name}, with gradients", 3 * products
    inputs = partial(layer_inputs, trains)
    return Workload(name, layer, inputs, sizes, products, peers_function=torchs_layer, exact_function=exact_layer)


WORKLOADS = [
    _product(EXPERTS, CHOICES, (65536, 1536, 2048)),
    _product(8, 2, (8192, 14336, 4096)),
    *(_layer("layer of wide experts", (8192, 2048, 768), trains) for trains in (False, True)),
    *(_layer("layer of narrow experts", (24576, 1536, 256), trains) for trains in (False, True)),
    _layer("layer at 16 tokens", (16, 2048, 768)),
]
