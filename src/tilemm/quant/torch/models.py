"""Finds the parameters of a torch model that can be quantised, and puts quantised weights in their places."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from tilemm.errors import DTypeError, OptionError
from tilemm.quant import quantized
from tilemm.quant.checkpoints import portable
from tilemm.quant.quantized import Quantized
from tilemm.quant.torch.modules import QuantizedLinear, QuantizedWeight

_EXPERTS_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")  # as transformers' modules of experts name them


class Slot(NamedTuple):
    """A parameter that a module uses only as an operand of a product."""

    module: Any
    name: str
    is_transposed: bool  # it has the shape (..., K, N)

    @property
    def parameter(self) -> Any:
        return getattr(self.module, self.name)

    def fill(self, weight: Quantized) -> None:
        """The module stays the same object, with its hooks."""
        held = QuantizedWeight(weight, self.parameter.dtype).train(self.module.training)
        delattr(self.module, self.name)
        setattr(self.module, self.name, held)
        if type(self.module) is torch.nn.Linear:
            self.module.__class__ = QuantizedLinear


def slots_of(model: Any, linear_subclasses: bool = False) -> Iterator[tuple[str, Slot]]:
    """By the parameter's name in the model."""
    for path, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear) if linear_subclasses else type(module) is torch.nn.Linear
        is_conv1d = type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        for name, parameter in module.named_parameters(recurse=False):
            full_name = f"{path}.{name}" if path else name
            if name == "weight" and parameter.ndim == 2 and (is_linear or is_conv1d):
                yield full_name, Slot(module, name, is_conv1d)
            elif name in _EXPERTS_WEIGHTS and parameter.ndim == 3 and hasattr(module, "is_transposed"):
                yield full_name, Slot(module, name, module.is_transposed)


def quantize(model: Any, format: str, skip: Collection[str], options: dict[str, Any]) -> Any:
    if not isinstance(model, torch.nn.Module):
        raise DTypeError(f"The model is a {type(model).__name__}. Pass a torch module. For an array, use tm.quantize.")
    if hasattr(model, "peft_config"):
        raise OptionError("The model has adapters, which would be quantised too. Quantise it before adding them.")
    slots = _chosen_slots(model, [skip] if isinstance(skip, str) else skip)
    weights = []
    for name, slot in slots.items():  # all of them first, so that an error leaves the model as it was
        if not (slot.parameter.is_meta or torch.isfinite(slot.parameter).all()):
            raise DTypeError(f"{name} holds NaN or infinity, which no scale can span. Repair it, or name it in skip.")
        dense = slot.parameter.detach()
        weight = quantized.quantize(dense.mT if slot.is_transposed else dense, format, **options)
        weights.append(weight.mT if slot.is_transposed else weight)
    for slot, weight in zip(slots.values(), weights, strict=True):
        slot.fill(weight)
    mark_as_quantized(model)
    return model


def _chosen_slots(model: Any, skip: Collection[str]) -> dict[str, Slot]:
    def is_within(name: str, skipped: str) -> bool:
        return f".{skipped}." in f".{name}."

    slots = dict(slots_of(model))
    for skipped in skip:
        if not any(is_within(name, skipped) for name, _ in model.named_modules()):
            raise OptionError(f"skip has {skipped!r}, but the model has no such module. Give names such as 'q_proj'.")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    chosen = {
        name: slot
        for name, slot in slots.items()
        if slot.module is not head and owners[id(slot.parameter)] == 1 and not any(is_within(name, s) for s in skip)
    }
    if not chosen:
        raise OptionError(
            "The model has no dense linear layer to quantise: it is quantised already, or its layers are of classes "
            "of its own, which may use their weights in any way. Use tm.quantize on those weights."
        )
    return chosen


def mark_as_quantized(model: Any) -> None:
    """For each transformers model in it, so that `save_pretrained` writes what `load_quantized` reads."""
    held = {name for name, module in model.named_modules() if isinstance(module, QuantizedWeight)}
    if hasattr(model, "save_pretrained") and hasattr(model, "config"):
        model.config.quantization_config = portable.config()
        model._weight_conversions = []  # or saving would split the experts' parts as if they were dense weights
        if any(name.endswith(_EXPERTS_WEIGHTS) for name in held):
            model.set_experts_implementation("tilemm")  # all but its own loop hand the weights to torch's kernels
    elif held:
        for child in model.children():
            mark_as_quantized(child)
