"""The private names of torch that tracing and warm calls need. They are the same in 2.11 and 2.13."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import _register_namedtuple

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl  # for a subclass's `__torch_function__`
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
current_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # only in a CUDA build
current_cuda_device: Any = getattr(torch._C, "_cuda_getDevice", None)  # likewise
is_in_a_transform = torch._C._are_functorch_transforms_active
without_modes = _disable_current_modes
active_dispatch_modes = _get_current_dispatch_mode_stack
register_named_tuple = _register_namedtuple


def inductors_allocator(device_type: str) -> Callable[..., Any] | None:
    """It takes sizes, strides and a dtype, and allocates on the current device with no parser and no dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}", None)


def bare_apply(function: Any) -> Any:
    """An autograd.Function's `apply`, without the Python that serves only functorch's transforms."""
    return super(torch.autograd.Function, function).apply


def tensor_without_memory(kind: type, sizes: Sequence[Any], *strides: Sequence[int], **options: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, sizes, *strides, **options)


def count_results(context: Any) -> int:
    """Of the autograd.Function whose backward this context runs."""
    return len(context._input_metadata)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo.backends import registry

    if name not in registry._COMPILER_FNS:  # as it is once the entry point has been used
        registry.register_backend(backend, name)


# ---- Transforms

_OLDER_VMAP = torch._C._dispatch_key_parse("VmapMode")
without_transforms = temporarily_clear_interpreter_stack
with_forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled
is_a_batch_of_gradients = torch._C._functorch.is_legacy_batchedtensor


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def are_gradients_batched() -> bool:
    """By `is_grads_batched=True`, which uses an older vmap than torch.func's."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_included(_OLDER_VMAP))


def over_a_batch_of_gradients(run: Callable[..., list[Any]], tensors: Sequence[Any]) -> list[Any]:
    """`run` gets the tensors with that axis in front, and which of them have it."""
    torch._C._vmapmode_increment_nesting()
    level, has_axis = torch._C._vmapmode_decrement_nesting(), tuple(map(is_a_batch_of_gradients, tensors))
    bare = [torch._remove_batch_dim(x, level, 1, 0) if is_a_batch_of_gradients(x) else x for x in tensors]
    return [torch._add_batch_dim(result, 0, level) for result in run(bare, has_axis)]


# ---- The dispatcher

without_autograd = torch._C._AutoDispatchBelowAutograd
_plain_keys: dict[int, bool] = {}


def leads_to_a_device(keys: Any) -> bool:
    """Whether nothing below autograd, such as a mode or a fake tensor, has a say in a call with these dispatch keys."""
    if (known := _plain_keys.get(bits := keys.raw_repr())) is None:
        below = (keys & torch._C._after_ADInplaceOrView_keyset).highestPriorityTypeId()
        known = _plain_keys[bits] = below in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
    return known


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it


@contextmanager
def beneath_autograd() -> Iterator[None]:
    """With no modes, transforms or overrides. There an op that torch composes of others arrives whole."""
    from torch._dispatch.python import no_python_dispatcher

    with (
        without_transforms(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


# ---- ATen ops


def schema_of(op: Any) -> Any:
    return op._schema


@cache
def is_composite(op: Any) -> bool:
    """Then torch has no derivative for it but that of its parts."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key))


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """For an op that has a kernel of its own."""
    from torch._decomp import decomposition_table

    found: Callable[..., Any] | None = decomposition_table.get(op) or getattr(op, "impl_aten", None)
    return found
