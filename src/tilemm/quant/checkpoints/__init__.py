"""Reads one layer of a checkpoint into the parts of a quantised array. Each maker's layout has a file."""

from __future__ import annotations

from collections.abc import Callable

from tilemm.errors import OptionError
from tilemm.quant.checkpoints import bitsandbytes, compressed_tensors, floats, integers, portable
from tilemm.quant.checkpoints.layer import Layer, Weight

__all__ = ["Layer", "Weight", "read"]

# By the config's `quant_method`.
_READERS: dict[str, Callable[[Layer], Weight]] = {
    "awq": integers.read_awq,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": floats.read_fine_grained_fp8,
    "gptq": integers.read_gptq,
    "modelopt": floats.read_model_optimizer,
    "mxfp4": floats.read_mxfp4,
    portable.METHOD: portable.read,
}


def read(layer: Layer) -> Weight:
    method = layer.setting("quant_method", None)
    if not isinstance(method, str) or method not in _READERS:
        raise OptionError(
            f"{layer} cannot be read, since the config's quant_method is {method!r}. Pass the model's "
            f"quantization_config, with one of {', '.join(_READERS)}."
        )
    return _READERS[method](layer)
