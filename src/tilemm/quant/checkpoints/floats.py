"""Codes that are floats: gpt-oss's MXFP4, Model Optimizer's NVFP4 and FP8, and DeepSeek's fine-grained FP8."""

from __future__ import annotations

import math

import numpy as np

from tilemm.ir.codes import E8M0
from tilemm.ir.formats import FORMATS, TENSOR, Block
from tilemm.quant.checkpoints.layer import (
    E4M3_BYTES,
    FLOATS,
    Array,
    Layer,
    Weight,
    block_count,
    weight_of,
    with_original,
)

_E8M0 = "float8_e8m0fnu"
_E8M0_BYTES = ("uint8", _E8M0)
_MXFP4_BYTES = 16  # of one group


def read_mxfp4(layer: Layer) -> Weight:
    blocks = layer.tensor("blocks", ["uint8"], (..., None, None, _MXFP4_BYTES))
    return mxfp4_weight(layer, blocks.reshape(*blocks.shape[:-2], math.prod(blocks.shape[-2:])), "scales")


def read_model_optimizer(layer: Layer) -> Weight:
    layer.narrow_config(layer.config.get("quantization", layer.config))  # as hf_quant_config.json has it
    if layer.setting("quant_algo", None, ("nvfp4", "fp8")) == "fp8":
        return float8_weight(layer, TENSOR, "weight_scale")
    layer.setting("group_size", 16, [16])
    return nvfp4_weight(layer, layer.tensor("weight", ["uint8"], (None, None)), layer.scalar("weight_scale_2"))


def read_fine_grained_fp8(layer: Layer) -> Weight:
    """Despite its name, `weight_scale_inv` multiplies."""
    layer.setting("fmt", "e4m3", ["e4m3"])
    size = layer.config.get("weight_block_size", (128, 128))
    block = TENSOR if size is None else layer.block("weight_block_size", size)
    are_powers = layer.setting("scale_fmt", "float", ("float", "ue8m0")) == "ue8m0"
    powers = _E8M0_BYTES if are_powers else (_E8M0,)  # plain bytes are exponents only if the config says so
    return float8_weight(layer, block, "weight_scale_inv", (*FLOATS, *powers))


def mxfp4_weight(layer: Layer, codes: Array, scales_name: str) -> Weight:
    scales = layer.tensor(scales_name, _E8M0_BYTES, (*codes.shape[:-1], block_count(codes.shape[-1], _MXFP4_BYTES)))
    return weight_of("mxfp4", FORMATS["mxfp4"].block, {"codes": codes, "scales": scales.view(np.uint8)})


def nvfp4_weight(layer: Layer, codes: Array, global_scale: Array) -> Weight:
    block = FORMATS["nvfp4"].block
    scales = layer.tensor("weight_scale", E4M3_BYTES, (len(codes), block_count(2 * codes.shape[1], block[1])))
    row_scales = np.broadcast_to(global_scale.astype(np.float32), (len(codes), 1))
    return weight_of("nvfp4", block, {"codes": codes, "scales": scales.view(np.uint8), "row_scales": row_scales})


def float8_weight(layer: Layer, block: Block, scales_name: str, scale_types: tuple[str, ...] = FLOATS) -> Weight:
    codes = layer.tensor("weight", E4M3_BYTES, (None, None) if block == TENSOR else (..., None, None)).view(np.uint8)
    scales = block_scales(layer, scales_name, codes.shape, block, scale_types)
    if scales.itemsize > 1:
        return weight_of("float8", block, {"codes": codes, "scales": scales})
    powers = E8M0.numpy(scales.view(np.uint8))
    return with_original(weight_of("float8", block, {"codes": codes, "scales": powers}), "bfloat16")


def block_scales(
    layer: Layer, name: str, shape: tuple[int, ...], block: Block, types: tuple[str, ...] = FLOATS
) -> Array:
    if block == TENSOR:
        return layer.scalar(name, types)
    return layer.tensor(name, types, (*shape[:-2], *map(block_count, shape[-2:], block)))
