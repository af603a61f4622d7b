"""A quantised weight in a torch module, in the place of a parameter."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

import tilemm.transformers_experts  # noqa: F401 (a model that is unpickled may name those experts)
from tilemm.errors import DTypeError, Error
from tilemm.quant import checkpoints, quantized
from tilemm.quant.checkpoints import portable
from tilemm.quant.quantized import Quantized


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
