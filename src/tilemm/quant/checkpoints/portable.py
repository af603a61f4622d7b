"""tilemm's own stored form, which docs/quantised.md describes. Each layer has its version and its attributes with it.

Version 1 happens to be the layout in memory too. A release that changes that layout converts here, in both directions.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from tilemm.errors import OptionError
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.quant.checkpoints.layer import Layer, Weight
from tilemm.quant.libraries import copy_beside, row_major

METHOD = "tilemm"
FORMAT_VERSION = 1
DESCRIPTION = "description"  # JSON in a tensor of bytes, since a state dict can hold nothing else


def config() -> dict[str, Any]:
    return {"quant_method": METHOD, "version": FORMAT_VERSION}


def description(op: Dequantize, is_transposed: bool) -> str:
    described = {
        "version": FORMAT_VERSION,
        "format": op.format,
        "block": op.block,
        "dtype": op.original,
        "odd": op.is_odd,
        "zeros": op.has_zeros,
        "places": op.has_places,
        "transposed": is_transposed,
    }
    return json.dumps(described)


def described_array(described: dict[str, Any]) -> tuple[Dequantize, bool] | None:
    """With whether it is transposed. None if the description is damaged."""
    *flags, is_transposed = (described.get(key) for key in ("odd", "zeros", "places", "transposed"))
    block: Any = tuple(described["block"]) if isinstance(described.get("block"), list) else None
    op = Dequantize(str(described.get("format")), block, str(described.get("dtype")), *map(bool, flags))
    is_sound = all(isinstance(flag, bool) for flag in (*flags, is_transposed)) and op.is_well_formed
    return (op, bool(is_transposed)) if is_sound else None


def tensors_of(op: Dequantize, parts: dict[str, Any], is_transposed: bool) -> dict[str, Any]:
    text = np.frombuffer(description(op, is_transposed).encode(), np.uint8)
    return {name: row_major(part) for name, part in parts.items()} | {DESCRIPTION: copy_beside(text, parts["codes"])}


def read(layer: Layer) -> Weight:
    check_version(layer, layer.setting("version", FORMAT_VERSION))
    codes, described = layer.tensor("codes", None, (..., None, None)), layer.described_by(DESCRIPTION)
    check_version(layer, described.get("version"))
    if (found := described_array(described)) is None:
        layer.reject(DESCRIPTION, f"describes no quantised array ({described!r:.200})")

    op, is_transposed = found
    *batch, rows, width = codes.shape
    blocks = op.blocks(rows, op.held_columns(width))
    shapes = {"codes": (rows, width), "scales": blocks, "zeros": blocks, "row_scales": (rows, 1), "places": (1, None)}
    parts = {
        name: layer.tensor(name, [dtype.name for dtype in types], (*batch, *shapes[name]))
        for name, types in op.part_types.items()
    }
    if op.has_places and not ((parts["places"] >= 0) & (parts["places"] < op.held_columns(width))).all():
        layer.reject("places", "names a column that the codes do not have")
    return Weight(op, parts, is_transposed)


def check_version(holder: object, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise OptionError(
            f"{holder} has format version {version!r:.20}, and this tilemm reads {FORMAT_VERSION}. Upgrade tilemm."
        )
