"""The suite `layers`: parts of a transformer, written as model code is. Sizes are tokens, outputs and inputs."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F

from tilemm.bench.workloads.workload import Inputs, Source, Tensor, Workload

LORA_RANK, LORA_SCALE = 16, 2.0
HEAD_WIDTH, ROTARY_BASE = 128, 10_000.0


def lora(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return F.linear(x, weight) + F.linear(F.linear(x, down), up) * LORA_SCALE


def _lora_inputs(source: Source, m: int, n: int, k: int) -> Inputs:
    return Inputs((source.normal(m, k), source.weight(n, k), source.weight(LORA_RANK, k), source.weight(n, LORA_RANK)))


def rotated_heads(x: Tensor, gain: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    normed = F.rms_norm(x, (x.shape[-1],), gain, eps=1e-6)
    heads = F.linear(normed, weight).view(x.shape[0], -1, HEAD_WIDTH)
    first, second = heads.chunk(2, dim=-1)
    return heads * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None]


def _rotary_inputs(source: Source, m: int, n: int, k: int) -> Inputs:
    frequencies = ROTARY_BASE ** -(torch.arange(0, HEAD_WIDTH, 2, device=source.device) / HEAD_WIDTH)
    angles = (torch.arange(m, device=source.device)[:, None] * frequencies).repeat(1, 2)
    cos, sin = angles.cos().to(source.dtype), angles.sin().to(source.dtype)
    return Inputs((source.normal(m, k), source.normal(k, mean=1, deviation=0.25), source.weight(n, k), cos, sin))


def token_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def _loss_inputs(source: Source, m: int, n: int, k: int) -> Inputs:
    return Inputs((source.normal(m, k).requires_grad_(), source.weight(n, k).requires_grad_(), source.indices(m, n)))


def mlp(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    return x + F.linear(F.gelu(F.linear(x, up, up_bias), approximate="tanh"), down, down_bias)


def _mlp_inputs(source: Source, m: int, n: int, k: int) -> Inputs:
    arguments = source.normal(m, k), source.weight(n, k), source.normal(n), source.weight(k, n), source.normal(k)
    return Inputs(tuple(argument.requires_grad_() for argument in arguments), upstream=source.normal(m, k))


_head = partial(Workload, function=token_loss, inputs=_loss_inputs, products=3, by_rows=(0, 2))
WORKLOADS = [
    Workload(f"LoRA of rank {LORA_RANK}", lora, _lora_inputs, (8192, 4096, 4096)),
    Workload("norm, product, rotary", rotated_heads, _rotary_inputs, (8192, 6144, 4096)),
    _head("Llama's loss and gradients", sizes=(8192, 128256, 2048)),
    _head("GPT-2's loss and gradients", sizes=(16384, 50257, 768)),
    Workload("GPT-2's MLP and gradients", mlp, _mlp_inputs, (32768, 3072, 768), products=6, by_rows=(0,)),
    _head("Llama's loss, long batch", sizes=(65536, 128256, 2048)),
]
