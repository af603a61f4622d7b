"""Which of a checkpoint's tensors make which of a transformers model's, whose names may have changed since."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from tilemm.errors import OptionError
from tilemm.quant.checkpoints import portable
from tilemm.quant.torch.folder import Tensors

# The first group names a layer or a weight, and the second is the tensor's last name.
_PARTS = {
    portable.METHOD: r"(.+)\.(codes|scales|zeros|row_scales|places|description)",
    "mxfp4": r"(.+)_(blocks|scales)",
}
_PARTS_OF_A_LAYER = r"(.+)\.(qweight|qzeros|scales|g_idx|weight_\w+|weight\..+)"
_CODE_TYPES = ("U8", "I8", "F8_E4M3", "F8_E5M2")
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Source(NamedTuple):
    """One dense tensor of the checkpoint, or one quantised weight."""

    name: str
    parts: dict[str, str]  # of a quantised weight: the keys of its tensors, by their last names


def sources_of(tensors: Tensors, method: Any, state: dict[str, Any]) -> dict[str, Source]:
    """By the key that each would have if it were dense. `state` is the dense model's."""
    found: dict[str, Source] = {}
    suffix = "" if method in _PARTS else ".weight"
    for key in tensors.keys:
        if key not in state and (match := re.fullmatch(_PARTS.get(method, _PARTS_OF_A_LAYER), key)):
            found.setdefault(match[1] + suffix, Source(match[1], {})).parts[match[2]] = key
    parts = {key for source in found.values() for key in source.parts.values()}
    for key in (key for key in tensors.keys if key not in parts):
        layer, _, last = key.rpartition(".")
        if key in found or (last == "weight" and tensors.stored_type(key) in _CODE_TYPES):  # even with no scales
            found.setdefault(key, Source(layer, {})).parts[last] = key
        else:
            found[key] = Source(key, {})
    return found


class Origin(NamedTuple):
    """Of one of the model's tensors."""

    pieces: list[list[Source]]  # each list is stacked, and the stacks are joined along their rows
    is_stacked: bool  # or else there is just one source


def origins_of(model: Any, state: dict[str, Any], sources: dict[str, Source]) -> dict[str, Origin]:
    """By the names in the model. What it has no place for keeps its own."""
    conversions = get_model_conversion_mapping(model)
    renamings = [one for one in conversions if isinstance(one, core_model_loading.WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, core_model_loading.WeightConverter)]
    origins, stacks = {}, defaultdict[str, dict[str, list[Source]]](dict)
    for key in sorted(sources, key=core_model_loading.dot_natural_key):
        name, pattern = key, None
        if key not in state:
            name, pattern = core_model_loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
        if pattern is None or name not in state:
            origins[name if name in state else key] = Origin([[sources[key]]], False)
            continue
        converter = next(one for one in converters if pattern in one.source_patterns)
        if [type(operation).__name__ for operation in converter.operations] not in _STACKING:
            raise OptionError(
                f"transformers rearranges {key} on its way into {type(model).__name__}, in a way that is not supported "
                "for a quantised checkpoint. Load the dense model, and call tilemm.torch.quantize."
            )
        stacks[name] = stacks[name] or {pattern: [] for pattern in converter.source_patterns}
        stacks[name][pattern].append(sources[key])
    return origins | {name: Origin(list(pieces.values()), True) for name, pieces in stacks.items()}
