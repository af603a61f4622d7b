"""bitsandbytes' NF4. Its blocks run through the flattened weight, and the first of two codes has the high bits."""

from __future__ import annotations

import math

import numpy as np

from tilemm.ir.codes import NF4
from tilemm.quant.checkpoints.layer import FLOATS, Array, Layer, Weight, block_count, packed_weight

_STATE = "bitsandbytes__nf4"  # the end of `weight.quant_state.bitsandbytes__nf4`


def read(layer: Layer) -> Weight:
    layer.setting(["load_in_8bit", "_load_in_8bit"], False, [False])
    layer.setting("bnb_4bit_quant_type", "fp4", ["nf4"])
    held = layer.tensor("weight", None)  # its type is only a container for the bytes
    state = layer.described_by(_STATE)
    is_nested = layer.setting("bnb_4bit_use_double_quant", False) or "nested_blocksize" in state
    rows, columns = layer.block(f"the shape in {_STATE}", state.get("shape"))
    assert rows and columns
    size = layer.size(f"the blocksize in {_STATE}", state.get("blocksize"))
    if held.nbytes != block_count(rows * columns, 2):
        layer.reject("weight", f"has {held.nbytes} bytes, but its state gives the shape {(rows, columns)}")
    if layer.key_of("quant_map") and not np.allclose(layer.tensor("quant_map", FLOATS, (16,)), NF4.levels, 0, 1e-6):
        layer.reject("quant_map", "does not hold NF4's values")
    count = block_count(rows * columns, size)
    scales = _nested_scales(layer, state, count) if is_nested else layer.tensor("absmax", FLOATS, (count,))

    as_bytes = np.ascontiguousarray(held).reshape(-1).view(np.uint8)
    codes = NF4.unpacked(as_bytes << 4 | as_bytes >> 4)[: rows * columns].reshape(rows, columns)
    group = math.gcd(columns, size)  # a block that crosses into the next row becomes several, with the same scale
    scales = np.repeat(scales, size // group)[: rows * columns // group].reshape(rows, -1)
    return packed_weight("nf4", (1, group), {"codes": codes, "scales": scales})


def _nested_scales(layer: Layer, state: dict[str, object], count: int) -> Array:
    """Each is a byte that indexes a table, under a scale for a block of them, plus one offset."""
    table = layer.tensor("nested_quant_map", ["float32"], (256,))
    size = layer.size(f"the nested_blocksize in {_STATE}", state.get("nested_blocksize"))
    offset = state.get("nested_offset")
    if not isinstance(offset, int | float):
        layer.reject(_STATE, "has no nested_offset")
    outer = layer.tensor("nested_absmax", ["float32"], (block_count(count, size),))
    inner = table[layer.tensor("absmax", ["uint8"], (count,))]
    return np.asarray(inner * outer[np.arange(count) // size] + np.float32(offset))
