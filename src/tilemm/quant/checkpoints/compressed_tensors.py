"""The layouts of the compressed-tensors package, which llm-compressor writes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilemm.errors import OptionError
from tilemm.ir.formats import ROW, TENSOR, Block
from tilemm.quant.checkpoints import floats
from tilemm.quant.checkpoints.integers import WORDS, fields, integer_weight
from tilemm.quant.checkpoints.layer import INDICES, Layer, Weight, ceil_div, weight_of

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


def read(layer: Layer) -> Weight:
    if layer.setting("transform_config", None):
        layer.refuse("transform_config", layer.config["transform_config"], "no rotations")
    if (sparsity := layer.setting("sparsity_config", {})) and sparsity.get("format", "dense") != "dense":
        layer.refuse("sparsity_config", sparsity, "only the dense format")
    scheme = _scheme_of(layer)
    layout = layer.under({"format": scheme.get("format") or layer.config.get("format")}).setting(
        "format", None, _LAYOUTS
    )
    layer.under(scheme["weights"])
    kind = layer.setting("type", "int", ("int", "float"))
    if layout == "pack-quantized":
        layer.setting("type", "int", ["int"])
        return _packed_integers(layer)
    if layout.endswith("pack-quantized"):
        return _four_bit_floats(layer, layout)
    if kind == "int":
        return _plain_integers(layer)
    layer.setting("num_bits", 8, [8])
    layer.setting("symmetric", True, [True])
    return floats.float8_weight(layer, _block_of(layer), "weight_scale")


def _scheme_of(layer: Layer) -> Mapping[str, Any]:
    """A target is a layer's name, a pattern for it, or a class. As in the package, they count in that order."""
    groups = layer.setting("config_groups", None)
    if not isinstance(groups, Mapping) or not all(isinstance(scheme, Mapping) for scheme in groups.values()):
        layer.refuse("config_groups", groups, "a dict of schemes, each with its weights spelled out")
    schemes = [scheme for scheme in groups.values() if scheme.get("weights") is not None]
    for is_target in (
        lambda target: target == layer.name,
        lambda target: layer.name and target.startswith("re:") and re.match(target[3:], layer.name),
        lambda target: layer.name and target == "Linear",
    ):
        if matching := [scheme for scheme in schemes if any(map(is_target, scheme.get("targets", ())))]:
            schemes = matching
            break
    different = {repr((scheme["weights"], scheme.get("format"))) for scheme in schemes}
    if len(different) != 1:
        raise OptionError(
            f"{layer} could be under any of {len(different)} schemes for weights in the config's config_groups. "
            "Pass a config that has only this layer's."
        )
    return schemes[0]  # type: ignore[no-any-return]


def _block_of(layer: Layer) -> Block:
    group = layer.setting("group_size", None)
    implied = "tensor" if group is None else "channel" if group == -1 else "group"
    strategy = layer.setting("strategy", implied, ("tensor", "channel", "group", "block"))
    if strategy == "block":
        structure = layer.setting("block_structure", None)
        if isinstance(structure, str) and re.fullmatch(r"\d+x\d+", structure):
            structure = list(map(int, structure.split("x")))
        return layer.block("block_structure", structure)
    return (1, layer.size("group_size", group)) if strategy == "group" else ROW if strategy == "channel" else TENSOR


def _packed_integers(layer: Layer) -> Weight:
    bits, block = layer.setting("num_bits", 8, (4, 8)), _block_of(layer)
    per_word = 32 // bits
    rows, columns = map(int, layer.tensor("weight_shape", INDICES, (2,)))
    words = layer.tensor("weight_packed", WORDS, (rows, ceil_div(columns, per_word)))
    scales = floats.block_scales(layer, "weight_scale", (rows, columns), block)
    parts = {"codes": fields(words, bits)[:, :columns], "scales": scales}
    if not layer.setting("symmetric", True):
        if block[0] != 1:
            layer.refuse("symmetric", False, "packed zero points only by channel or group")
        zeros = layer.tensor("weight_zero_point", WORDS, (ceil_div(rows, per_word), scales.shape[1]))
        parts["zeros"] = fields(zeros.T, bits)[:, :rows].T
    is_reordered = layer.setting("actorder", None) in (True, "group", "dynamic")
    groups = layer.tensor("weight_g_idx", INDICES, (columns,)) if is_reordered else None
    return integer_weight(layer, bits, block, parts, "weight_g_idx", groups)


def _plain_integers(layer: Layer) -> Weight:
    layer.setting("actorder", False, (False, "weight", "static"))
    block, codes = _block_of(layer), layer.tensor("weight", ["int8"], (None, None))
    parts = {"codes": codes, "scales": floats.block_scales(layer, "weight_scale", codes.shape, block)}
    if not layer.setting("symmetric", True):
        parts["zeros"] = floats.block_scales(layer, "weight_zero_point", codes.shape, block, ("int8",))
    return weight_of("int8", block, parts)


def _four_bit_floats(layer: Layer, layout: str) -> Weight:
    group = 32 if layout.startswith("mxfp4") else 16
    layer.setting("group_size", group, [group])
    layer.setting("symmetric", True, [True])
    layer.setting("actorder", False, (False, "weight", "static"))
    codes = layer.tensor("weight_packed", ["uint8"], (None, None))
    if layout.startswith("mxfp4"):
        return floats.mxfp4_weight(layer, codes, "weight_scale")
    with np.errstate(divide="ignore"):
        return floats.nvfp4_weight(layer, codes, 1 / layer.scalar("weight_global_scale").astype(np.float32))
