"""The layouts of the compressed-tensors package, which llm-compressor writes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilemm.errors import OptionError
from tilemm.ir.formats import FORMATS, ROW, TENSOR, Block
from tilemm.quant.checkpoints import floats
from tilemm.quant.checkpoints.integers import WORD_BITS, WORDS, fields, integer_weight
from tilemm.quant.checkpoints.layer import INDICES, Layer, Weight, block_count, weight_of

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


def read(layer: Layer) -> Weight:
    if layer.setting("transform_config", None):
        layer.refuse("transform_config", layer.config["transform_config"], "no rotations")
    sparsity = layer.setting("sparsity_config", {})
    if sparsity and (not isinstance(sparsity, Mapping) or sparsity.get("format", "dense") != "dense"):
        layer.refuse("sparsity_config", sparsity, "only the dense format")
    scheme = _scheme_of(layer)
    layer.narrow_config({"format": scheme.get("format") or layer.config.get("format")})
    layout = layer.setting("format", None, _LAYOUTS)
    layer.narrow_config(scheme["weights"])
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
    groups = layer.setting("config_groups", None)
    if not isinstance(groups, Mapping) or not all(isinstance(scheme, Mapping) for scheme in groups.values()):
        layer.refuse("config_groups", groups, "a dict of schemes, each with its weights spelled out")
    schemes = [scheme for scheme in groups.values() if scheme.get("weights") is not None]
    ranks = [_closest_target(layer, scheme.get("targets") or []) for scheme in schemes]
    schemes = [scheme for scheme, rank in zip(schemes, ranks, strict=True) if rank == min(ranks)]
    different = {repr((scheme["weights"], scheme.get("format"))) for scheme in schemes}
    if len(different) != 1:
        raise OptionError(
            f"{layer} could be under any of {len(different)} schemes for weights in the config's config_groups. "
            "Pass a config that has only this layer's."
        )
    return schemes[0]  # type: ignore[no-any-return]


def _closest_target(layer: Layer, targets: Any) -> int:
    """A target is a layer's name, a pattern for it, or a class. As in the package, they rank in that order."""
    if not isinstance(targets, list | tuple) or not all(isinstance(target, str) for target in targets):
        layer.refuse("targets", targets, "a list of names, patterns and classes")
    patterns = [target.removeprefix("re:") for target in targets if target.startswith("re:")]
    try:
        matches = [layer.name in targets, any(re.match(one, layer.name) for one in patterns), "Linear" in targets]
    except re.error:
        layer.refuse("targets", targets, "only valid regular expressions after 're:'")
    return matches.index(True) if layer.name and any(matches) else len(matches)


def _block_of(layer: Layer) -> Block:
    group = layer.setting("group_size", None)
    implied = "tensor" if group is None else "channel" if group == -1 else "group"  # -1 is a whole row
    strategy = layer.setting("strategy", implied, ("tensor", "channel", "group", "block"))
    if strategy == "block":
        structure = layer.setting("block_structure", None)
        if isinstance(structure, str) and re.fullmatch(r"\d+x\d+", structure):
            structure = list(map(int, structure.split("x")))
        return layer.block("block_structure", structure)
    if strategy == "group":
        return 1, layer.size("group_size", group)
    return ROW if strategy == "channel" else TENSOR


def _packed_integers(layer: Layer) -> Weight:
    bits, block = layer.setting("num_bits", 8, (4, 8)), _block_of(layer)
    per_word = WORD_BITS // bits
    rows, columns = map(int, layer.tensor("weight_shape", INDICES, (2,)))
    words = layer.tensor("weight_packed", WORDS, (rows, block_count(columns, per_word)))
    scales = floats.block_scales(layer, "weight_scale", (rows, columns), block)
    parts = {"codes": fields(words, bits)[:, :columns], "scales": scales}
    if not layer.setting("symmetric", True):
        if block[0] != 1:
            layer.refuse("symmetric", False, "packed zero points only by channel or group")
        zeros = layer.tensor("weight_zero_point", WORDS, (block_count(rows, per_word), scales.shape[1]))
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
    format = layout.removesuffix("-pack-quantized")
    _, group = FORMATS[format].block
    layer.setting("group_size", group, [group])
    layer.setting("symmetric", True, [True])
    layer.setting("actorder", False, (False, "weight", "static"))
    codes = layer.tensor("weight_packed", ["uint8"], (None, None))
    if format == "mxfp4":
        return floats.mxfp4_weight(layer, codes, "weight_scale")
    with np.errstate(divide="ignore"):
        return floats.nvfp4_weight(layer, codes, 1 / layer.scalar("weight_global_scale").astype(np.float32))
