"""The suite `quantised`: products with quantised weights, against bfloat16 and against torch's kernel for the format.

Every contender gets the same values. Each row's arguments hold them in all the forms that its contenders read.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tilemm.api import fuse
from tilemm.bench.workloads import experts, models
from tilemm.bench.workloads.workload import EAGER, Function, Inputs, Source, Tensor, Workload
from tilemm.quant.quantized import quantize

_GROUP, _INNER_K_TILES = 128, 8
_LAYER = 14336, 4096


def product(x: Any, weight: Any, *others: Tensor) -> Tensor:
    return x @ weight.T


def dense_product(x: Any, weight: Any, dense_x: Tensor, dense_weight: Tensor, *others: Tensor) -> Tensor:
    return dense_x @ dense_weight.T


def torchs_int4(x: Tensor, *arguments: Any) -> Tensor:
    packed, scales_and_zeros = arguments[-2:]
    return torch._weight_int4pack_mm(x, packed, _GROUP, scales_and_zeros)


def torchs_float8(*arguments: Any) -> Tensor:
    x, weight, x_scales, weight_scales = arguments[-4:]
    return torch._scaled_mm(x, weight.T, x_scales, weight_scales.T, out_dtype=torch.bfloat16)


def _weight_only(format: str, source: Source, m: int, n: int, k: int) -> Inputs:
    x, weight = source.normal(m, k), quantize(source.weight(n, k), format)
    arguments = [x, weight, x, weight.dequantize()]
    if format == "int4" and x.is_cuda:
        codes, scales = (weight.to_checkpoint()[0][name] for name in ("codes", "scales"))
        arguments.append(torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, _INNER_K_TILES))
        arguments.append(torch.stack([scales.T, torch.zeros_like(scales.T)], -1))
    return Inputs(tuple(arguments), fewest_bytes=x.nbytes + weight.nbytes)


def _block_scaled(source: Source, m: int, n: int, k: int) -> Inputs:
    x = quantize(source.normal(m, k), "float8", block=(1, _GROUP))
    weight = quantize(source.weight(n, k), "float8", block=(_GROUP, _GROUP))
    of_x, of_weight = x.to_checkpoint()[0], weight.to_checkpoint()[0]
    codes = (tensors["codes"].view(torch.float8_e4m3fn) for tensors in (of_x, of_weight))
    scales = of_x["scales"].T.contiguous().T, of_weight["scales"]
    arguments = x, weight, x.dequantize(), weight.dequantize(), *codes, *scales
    return Inputs(arguments, fewest_bytes=x.nbytes + weight.nbytes)


def layer(x: Tensor, ids: Tensor, weights: Tensor, *params: Any) -> Tensor:
    return experts.layer(x, ids, weights, *params[:2])


def _on_dense_experts(function: Function) -> Function:
    return lambda x, ids, weights, *params: function(x, ids, weights, *params[2:])


def _layer_inputs(source: Source, *sizes: int) -> Inputs:
    x, ids, weights, *dense = experts.layer_inputs(False, source, *sizes).arguments
    params = [quantize(param, "mxfp4") for param in dense]
    arguments = x, ids, weights, *params, *(param.dequantize() for param in params)
    return Inputs(arguments, fewest_bytes=params[0].nbytes)


def _product(name: str, inputs: Any, sizes: tuple[int, ...], others: Mapping[str, Function]) -> Workload:
    peers = {peer: partial(_instead, function) for peer, function in {EAGER: dense_product, **others}.items()}
    return Workload(name, product, inputs, sizes, peers=peers, exact_function=dense_product)


def _instead(function: Function, ours: Function) -> Function:
    return function


def _layer(tokens: int) -> Workload:
    peers = {"tilemm in bfloat16": partial(_instead, _on_dense_experts(fuse(experts.layer)))}
    name, exact = f"mxfp4 experts at {tokens} tokens", _on_dense_experts(experts.exact_layer)
    return Workload(
        name, layer, _layer_inputs, (tokens, 2048, 768), 3 * experts.CHOICES, peers=peers, exact_function=exact
    )


_INT4 = partial(_weight_only, "int4")
WORKLOADS = [
    *(_product(f"int4, M = {m}", _INT4, (m, *_LAYER), {"int4pack": torchs_int4}) for m in (1, 16, 64, 256)),
    _product("int4, M = 4096", _INT4, (4096, *_LAYER), {}),
    _product("int4, square", _INT4, (1, 8192, 8192), {"int4pack": torchs_int4}),
    *(
        _product(f"{format}, M = {m}", partial(_weight_only, format), (m, *_LAYER), {})
        for format in ("mxfp4", "nvfp4", "nf4")
        for m in (1, 16, 64)
    ),
    *(
        _product(f"block float8, K = {k}", _block_scaled, (4096, 7168, k), {"scaled_mm": torchs_float8})
        for k in (16384, 2048)
    ),
    *map(_layer, (16, 8192)),
    models.Model("Llama 1B in int4, decoding", models.decoding, 1, 1, 16, mode="reduce-overhead", format="int4"),
]
