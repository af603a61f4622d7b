"""Builds a transformers model with no weights, and fills it from a quantised checkpoint, one tensor at a time."""

from __future__ import annotations

import os
import re
import threading
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from tilemm.errors import DTypeError, OptionError, ShapeError
from tilemm.ir.dtypes import resolve
from tilemm.ir.primitives.quantized import WEIGHT_TYPES
from tilemm.quant import checkpoints
from tilemm.quant.checkpoints import joining, portable
from tilemm.quant.quantized import placed
from tilemm.quant.torch import folder as files
from tilemm.quant.torch.models import Slot, mark_as_quantized, slots_of
from tilemm.quant.torch.names import Origin, Source, origins_of, sources_of

# They serve quantised activations and caches, which stay in 16 bits here. Older versions saved the last.
_UNUSED = (r"\.(input|output|[qkv]|kv|prob)_(global_)?(scale|zero_point)$", r"\.activation_scale$", r"\.inv_freq$")
_FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def load(path: str | os.PathLike[str], device: Any, dtype: Any) -> Any:
    folder = Path(path).expanduser()
    settings = files.read_json(folder / "config.json")
    quantization, tensors = files.quantization_config(folder, settings), files.Tensors(folder)
    model = _without_weights(folder, settings, _model_type(dtype, settings, tensors))
    _Filling(model, tensors, quantization, torch.device(device)).run()
    if (generation := folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(files.read_json(generation))
    mark_as_quantized(model)
    return model.to(device).eval()


def _model_type(asked: Any, settings: dict[str, Any], tensors: files.Tensors) -> Any:
    named = asked or settings.get("dtype") or settings.get("torch_dtype")
    if named is None:
        stored = {tensors.stored_type(key) for key in tensors.keys if key.endswith(".weight")}
        return next((dtype for name, dtype in _FLOAT_TYPES.items() if name in stored), torch.bfloat16)
    if (dtype := resolve(named, "dtype")) not in WEIGHT_TYPES:
        raise DTypeError(f"dtype is {dtype}, which a model cannot compute in. Use a float of 16 bits or more.")
    return getattr(torch, dtype.name)


def _without_weights(folder: Path, settings: dict[str, Any], dtype: Any) -> Any:
    """Its parameters have no memory. Its buffers do, since a checkpoint lacks those that the model works out."""
    if not isinstance(settings.get("model_type"), str) or settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise OptionError(
            f"{folder / 'config.json'} has the model_type {settings.get('model_type')!r}, which transformers "
            f"{transformers.__version__} does not know. Upgrade it. A folder's own code is never run."
        )
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    config.name_or_path, thread = str(folder), threading.get_ident()
    kind = getattr(transformers, (config.architectures or [""])[0], None)

    def with_no_memory(module: Any, name: str, parameter: Any) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:  # a tied one must stay the same object
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(with_no_memory):
        return (kind._from_config if kind else transformers.AutoModelForCausalLM.from_config)(config, dtype=dtype)


class _Filling:
    def __init__(self, model: Any, tensors: files.Tensors, quantization: Any, device: Any) -> None:
        self._model, self._tensors, self._quantization, self._device = model, tensors, quantization, device
        self._method = checkpoints.Layer({}, quantization).setting("quant_method", None)
        self._state = model.state_dict(keep_vars=True)
        self._slots = dict(slots_of(model, linear_subclasses=True))
        self._loaded: dict[int, Any] = {}  # by the empty tensor in whose place each is, which tied names share

    def run(self) -> None:
        origins = origins_of(self._model, self._state, sources_of(self._tensors, self._method, self._state))
        self._check_unused({name: origin for name, origin in origins.items() if name not in self._state})
        for name in (name for name in self._state if name in origins):
            self._check_complete(name, origins[name])
            if origins[name].pieces[0][0].parts:
                self._fill_quantized(name, origins[name])
            else:
                self._fill_dense(name, origins[name])
        for name in (name for name in self._state if name not in origins):
            empty = self._state[name]
            if id(empty) in self._loaded:
                self._assign(name, self._loaded[id(empty)])
            elif empty.is_meta or not _matches(name, self._model._keys_to_ignore_on_load_missing):
                raise ShapeError(f"{name} is missing from the checkpoint. Check that all its files are there.")

    def _check_unused(self, origins: dict[str, Origin]) -> None:
        """A tensor that belongs to a product must not be dropped. Old GPTQ tools wrote a bias of zeros for none."""
        ignored, unused = (*_UNUSED, *(self._model._keys_to_ignore_on_load_unexpected or ())), []
        for name, origin in origins.items():
            source = origin.pieces[0][0]
            if _matches(name, ignored) or (name.endswith(".bias") and not self._tensors[name].any()):
                continue
            if source.parts or f"{name.rpartition('.')[0]}.weight" in self._slots:
                raise ShapeError(
                    f"{type(self._model).__name__} has no place for {next(iter(source.parts.values()), name)}. "
                    "Check that config.json is this checkpoint's. If it is, this variant is not supported."
                )
            unused.append(name)
        if unused:
            warnings.warn(f"The model does not use these tensors of the checkpoint: {', '.join(unused)}.", stacklevel=5)

    def _check_complete(self, name: str, origin: Origin) -> None:
        for stack in origin.pieces if origin.is_stacked else ():
            if len(stack) != len(self._state[name]) or len({bool(source.parts) for source in stack}) > 1:
                found = ", ".join(source.name for source in stack)
                raise ShapeError(
                    f"{name} needs the weights of {len(self._state[name])} experts, all quantised or all dense, and "
                    f"the checkpoint has [{found}]. Check that all its files are there."
                )

    def _fill_quantized(self, name: str, origin: Origin) -> None:
        first = origin.pieces[0][0]
        slot: Slot | None = self._slots.get(name)
        if slot is None:
            raise OptionError(
                f"{first.name} is quantised, but only the weights of linear layers and experts can be. "
                "Use a checkpoint that leaves it dense."
            )
        pieces = [{source.name: self._read(source) for source in stack} for stack in origin.pieces]
        read = joining.experts(pieces) if origin.is_stacked else pieces[0][first.name]
        weight = placed(read, torch.empty(0, device=self._device))
        weight = weight.mT if slot.is_transposed and self._method != portable.METHOD else weight
        self._check_shape(name, ", ".join(first.parts.values()), weight.shape)
        slot.fill(weight)

    def _read(self, source: Source) -> checkpoints.Weight:
        tensors = {last: self._tensors[key] for last, key in source.parts.items()}
        return checkpoints.read(checkpoints.Layer(tensors, self._quantization, source.name))

    def _fill_dense(self, name: str, origin: Origin) -> None:
        empty, pieces = self._state[name], [[self._tensors[source.name] for source in one] for one in origin.pieces]
        tensor = torch.cat(list(map(torch.stack, pieces)), 1) if origin.is_stacked else pieces[0][0]
        self._check_shape(name, origin.pieces[0][0].name, tuple(tensor.shape))
        if empty.is_floating_point() and tensor.dtype not in _FLOAT_TYPES.values():
            raise DTypeError(f"{name} is {tensor.dtype} and has no scales that tilemm knows. Use another checkpoint.")
        stays_wide = tensor.dtype == torch.float32 and _matches(name, self._model._keep_in_fp32_modules_strict)
        tensor = tensor.to(self._device, tensor.dtype if stays_wide else empty.dtype, copy=True)
        if isinstance(empty, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, empty.requires_grad)
        tied = self._loaded.setdefault(id(empty), tensor)
        self._assign(name, tied if tied is tensor or torch.equal(tied, tensor) else tensor)

    def _check_shape(self, name: str, keys: str, shape: tuple[int, ...]) -> None:
        if shape != (wanted := tuple(self._state[name].shape)):
            raise ShapeError(
                f"The model's {name} has shape {wanted}, but {keys} gives {shape}. "
                "Check that config.json is this checkpoint's."
            )

    def _assign(self, name: str, tensor: Any) -> None:
        path, _, last = name.rpartition(".")
        setattr(self._model.get_submodule(path), last, tensor)


def _matches(name: str, patterns: Any) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
