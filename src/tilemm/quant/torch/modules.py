"""A quantised weight in a torch module, in the place of a parameter."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

import tilemm.transformers_experts  # noqa: F401
from tilemm.errors import DTypeError, Error, OptionError
from tilemm.quant import checkpoints, quantized
from tilemm.quant.checkpoints import portable
from tilemm.quant.quantized import Quantized

_EXPERTS_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")  # as transformers' modules of experts name them


class QuantizedWeight(torch.nn.Module, Quantized):  # type: ignore[misc]
    """A Quantized whose parts are buffers, so that it moves and is saved with its model."""

    requires_grad = False

    def __init__(self, weight: Quantized, dtype: Any = None) -> None:
        torch.nn.Module.__init__(self)
        self._hold(weight)
        self._dtype = dtype or weight.dtype

    def _hold(self, weight: Quantized) -> None:
        self._text, self._is_transposed = weight._text, weight._is_transposed
        self._buffers.clear()
        for name, part in weight._parts.items():
            self.register_buffer(name, part)

    @property
    def _parts(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(self._buffers)

    @property
    def dtype(self) -> Any:
        """It follows the model's, since layers and adapters take theirs from it. The values never change."""
        return self._dtype

    @property
    def data(self) -> Any:
        raise DTypeError(
            "A quantised weight cannot be changed in place, so an adapter cannot be merged into it. "
            "Keep the adapter apart, or merge it into the dense model and quantise that."
        )

    @property
    def is_leaf(self) -> bool:
        """The first thing that `distribute_tensor` asks."""
        raise DTypeError(
            "A quantised weight is not a tensor, so torch cannot divide it among ranks. "
            "Leave its layer out of the parallel plan, or name it in skip."
        )

    def extra_repr(self) -> str:
        return Quantized.__repr__(self)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """`.to(dtype)` would round the scales."""

        def in_its_own_type(part: Any) -> Any:
            changed = fn(part)
            return changed if changed.dtype == part.dtype else part.to(changed.device)

        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.device)).dtype
        return super()._apply(in_its_own_type, recurse)

    # ---- What is saved is the portable form

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedWeight, (self._with_parts(self._parts.values()), self._dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return QuantizedWeight(copy.deepcopy(self._with_parts(self._parts.values()), memo), self._dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.to_checkpoint()[0].items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """The saved weight brings its own format."""
        tensors = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if not tensors:
            missing += [prefix + name for name in (*self._parts, portable.DESCRIPTION)]
            return
        layer = checkpoints.Layer(tensors, portable.config(), prefix.removesuffix("."))
        try:
            saved = checkpoints.read(layer)
        except Error as error:
            errors.append(str(error))
            return
        assigns = metadata.get("assign_to_params_buffers")
        weight = quantized.placed(saved, layer.first_read if assigns else self.codes)
        unexpected += [prefix + name for name in tensors if name not in (*weight._parts, portable.DESCRIPTION)]
        if weight.shape != self.shape:
            errors.append(f"{layer.name} has shape {weight.shape} in the checkpoint, and {self.shape} in the model.")
        elif assigns or _form_of(weight) != _form_of(self):
            self._hold(weight)
        else:  # in place, as for any parameter, so that a captured CUDA graph sees it
            for name, part in self._parts.items():
                part.copy_(weight._parts[name])


def _form_of(weight: Quantized) -> tuple[Any, ...]:
    return weight._text, weight._is_transposed, [(part.shape, part.dtype) for part in weight._parts.values()]


class QuantizedLinear(torch.nn.Linear):  # type: ignore[misc]
    """Still a Linear, so that adapters wrap it."""

    def forward(self, input: Any) -> Any:
        return quantized.linear(input, self.weight, self.bias)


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
