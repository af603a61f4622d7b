"""`experts_implementation="tilemm"`: a module of experts of transformers, as one call of `mixture`."""

from __future__ import annotations

import copy
from typing import Any

import torch
import wrapt

from tilemm.api import fuse
from tilemm.built_ins import mixture

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_STACKED = (*_WEIGHTS, *(f"{name}_bias" for name in _WEIGHTS))
# Modules with no tensors, which keep no model alive. Their texts select traces, so alike layers share one.
_OUTLINES: dict[str, Any] = {}


def forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    stacked = {name: getattr(module, name) for name in _STACKED if getattr(module, name, None) is not None}
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    shared = {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] not in _STACKED}
    return _layer(_outline_of(module), hidden_states, top_k_index, top_k_weights, stacked, shared)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _outline_of(module: Any) -> str:
    def settings(part: Any) -> Any:
        own = [item for item in vars(part).items() if isinstance(item[1], bool | int | float | str | tuple | None)]
        return id(type(part)), own, [settings(child) for name, child in part.named_children() if name not in _STACKED]

    if (text := repr(settings(module))) not in _OUTLINES:
        _OUTLINES[text] = _with_tensors(module, {})
    return text


def _with_tensors(module: Any, tensors: dict[str, Any], prefix: str = "") -> Any:
    """A copy that has these in the place of its parameters and buffers."""
    made = copy.copy(module)
    own = {
        kind: {name: tensors.get(prefix + name) for name in vars(module)[kind]} for kind in ("_parameters", "_buffers")
    }
    children = [(name, child) for name, child in module.named_children() if name not in _STACKED]
    vars(made).update(
        own, _modules={name: _with_tensors(child, tensors, f"{prefix}{name}.") for name, child in children}
    )
    vars(made).pop("forward", None)  # a hook's wrapper, which is bound to the original
    return made


def _filled(outline: str, tensors: dict[str, Any]) -> Any:
    """A fused function that read the table itself would be traced again whenever the table grew."""
    return _with_tensors(_OUTLINES[outline], tensors)


@fuse
def _layer(outline: str, x: Any, ids: Any, weights: Any, stacked: dict[str, Any], shared: dict[str, Any]) -> Any:
    def expert(rows: Any, number: Any, *params: Any) -> Any:
        module, own = _filled(outline, shared), dict(zip(stacked, params, strict=True))

        def linear(values: Any, name: str) -> Any:
            product = values @ (own[name] if module.is_transposed else own[name].T)
            return product + own[f"{name}_bias"] if module.has_bias else product

        if module.has_gate:
            hidden = module._apply_gate(linear(rows, "gate_up_proj"))
        else:
            hidden = module.act_fn(linear(rows, "up_proj"))
        result = linear(hidden, "down_proj")
        if getattr(module, "has_post_expert_norm", False):
            zeros = (rows[:, 0] > 0) * 0  # an integer for each row, which an expert can only get from its rows
            result = module._apply_post_expert_norm(result, zeros + number)
        return result

    numbers = torch.arange(stacked["down_proj"].shape[0], device=x.device)
    return mixture(expert, x, ids, weights, numbers, *stacked.values()).to(x.dtype)


def _register(moe: Any) -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register("tilemm", forward)


wrapt.register_post_import_hook(_register, "transformers.integrations.moe")  # importing it here would take seconds
