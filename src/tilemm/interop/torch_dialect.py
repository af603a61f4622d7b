"""A function that is traced for torch tensors: its stand-ins are tensors, and it follows torch's modes."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tilemm.errors import TraceError
from tilemm.interop import aten
from tilemm.interop.torch_functions import attach_custom_gradients
from tilemm.interop.torch_internals import is_any_autocast_enabled, tensor_without_memory
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import DType, resolve
from tilemm.tracing import arranging, functions, spellings
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.stand_ins import ArrayStandIn

_ALIASING = torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.view.default
_MAKERS = {
    *(torch.arange, torch.linspace, torch.logspace, torch.eye, torch.tril_indices, torch.triu_indices),
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.scalar_tensor, torch.tensor, torch.as_tensor),
    *(torch.asarray, torch.rand, torch.randn),
    *(torch.hann_window, torch.hamming_window, torch.blackman_window, torch.fft.fftfreq, torch.fft.rfftfreq),
}


def autocast_type(device_type: str) -> DType | None:
    enabled = device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)
    return resolve(torch.get_autocast_dtype(device_type), "autocast's type") if enabled else None


class _Sizes(tuple[Any, ...]):
    """As torch.Size, which holds only plain ints."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return _Sizes(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Any:
        return _Sizes(super().__add__(other))


class TensorStandIn(ArrayStandIn, torch.Tensor):  # type: ignore[misc]
    """A real subclass, with no memory. torch's C++ would take a mere claim to be one at its word, and crash."""

    __class__ = vars(object)["__class__"]

    def __new__(cls, scope: Any, node: int) -> Any:
        dtype = scope.nodes[node].dtype
        tracked = dtype.is_inexact and torch.is_grad_enabled()  # so that an autograd.Function leaves its mark
        return tensor_without_memory(cls, scope.shapes[node], dtype=getattr(torch, dtype.name), requires_grad=tracked)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only torch's own C++ gets here, as when an autograd.Function returns or saves a tensor."""
        if function in _ALIASING and (len(args) == 1 or tuple(args[1]) == args[0].sizes):
            with torch.no_grad():
                return args[0].scope.wrap(args[0].node)
        raise TraceError(f"{user_place()}: {function} is not supported in a fused function. Do it outside the call.")

    @property
    def _is_param(self) -> bool:
        """`isinstance(x, torch.nn.Parameter)` asks this."""
        return self.claimed_class is torch.nn.Parameter

    @property
    def shape(self) -> tuple[Any, ...]:
        return _Sizes(super().shape)

    @property
    def device(self) -> Any:
        return self.scope.dialect.device

    @property
    def is_cuda(self) -> bool:
        return bool(self.device.type == "cuda")

    def get_device(self) -> int:
        return int(self.device.index if self.is_cuda else -1)

    @property
    def is_cpu(self) -> bool:
        return bool(self.device.type == "cpu")

    @property
    def is_meta(self) -> bool:
        return bool(self.device.type == "meta")

    def to(self, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype")
        for value in (*args, kwargs.get("device"), kwargs.get("other")):
            is_device = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda", "meta")
            if is_device or isinstance(value, torch.device) or type(value) is int:
                self._check_device(torch.device(value))
            elif value is not None and not isinstance(value, bool):
                dtype = value.dtype if type(value) in (torch.Tensor, torch.nn.Parameter) else value
        result = self if dtype is None else spellings.converted(self, dtype)
        flags = [value for value in args if isinstance(value, bool)]
        if kwargs.get("copy") or flags[1:] == [True]:  # by position they are `non_blocking` and `copy`
            return arranging.copied(result)
        keeps_strides = kwargs.get("memory_format") in (None, torch.preserve_format)
        return result if keeps_strides else arranging.perhaps_a_view(result, result, "a change of memory format")

    def cpu(self) -> Any:
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Any:
        return self.to("cuda" if device is None else device)

    def _check_device(self, device: Any) -> None:
        """A tensor that is made from numbers is a formula, and so is on any."""
        is_own = device.type == self.device.type and device.index in (None, self.device.index or 0)
        if not is_own and self.scope.made.depends_on_arguments(self.node):
            raise TraceError(
                f"{user_place()}: {self.label} is on {self.device}, and a fused function cannot move it to {device}. "
                "Do that before or after the call."
            )

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Any:
        is_plain = memory_format == torch.contiguous_format
        return arranging.contiguous(self) if is_plain else self.to(memory_format=memory_format)

    @property
    def data(self) -> Any:
        return functions.detach(self)

    @data.setter
    def data(self, value: Any) -> None:
        """`x.data -= y` ends by setting it to what it is already."""
        if not (
            isinstance(value, TensorStandIn) and value.memory.storage is self.memory.storage and value.path == self.path
        ):
            raise TraceError(f"{user_place()}: a fused function cannot replace .data. Write .data.copy_(...).")

    # ---- Python can have the values of a tensor that is made from numbers

    def _known(self) -> Any:
        if self.scope.made.depends_on_arguments(self.node):
            ArrayStandIn.__bool__(self)
        return np.asarray(self.scope.made.value(self.node))

    def item(self) -> Any:
        return self._known().item()

    def tolist(self) -> Any:
        return self._known().tolist()

    def numpy(self) -> Any:
        return self._known()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._known(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    @property
    def requires_grad(self) -> bool:
        """torch's checkpoint asks, and any answer will do there. One trace serves calls for which it differs."""
        if str(sys._getframe(1).f_globals.get("__name__")).startswith("torch."):
            return self.type_.is_inexact
        return bool(self.__getattr__("requires_grad"))


# Tensor's own attributes would hide `__getattr__`, which leads to the spellings.
for _name in dir(torch.Tensor):
    if not _name.startswith("_") and _name not in vars(TensorStandIn) and not hasattr(ArrayStandIn, _name):
        setattr(TensorStandIn, _name, property(lambda self, name=_name: self.__getattr__(name)))  # type: ignore[misc]


@dataclass(frozen=True)
class TorchDialect(Dialect):
    library: Library = Library.TORCH
    array_class: type = torch.Tensor
    device: Any = None
    modes: Any = None  # in which the call began
    stand_in_class = TensorStandIn

    def own_dtype(self, dtype: DType) -> Any:
        return getattr(torch, dtype.name)

    def autocast(self) -> DType | None:
        return autocast_type(self.device.type)

    def tracks_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def attach_gradients(self, made: list[Any]) -> None:
        attach_custom_gradients(made)

    def lower(
        self, scope: Any, shown: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        return aten.call(scope, shown, function, args, kwargs)

    def making_arrays(self, scope: Any) -> AbstractContextManager[Any]:
        return _Makers(scope)


class _Makers(TorchFunctionMode):  # type: ignore[misc]
    """They get no tensor, so no stand-in hears of their calls."""

    def __init__(self, scope: Any) -> None:
        super().__init__()
        self._scope = scope

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _MAKERS or kwargs.get("requires_grad"):  # a checkpoint makes such a one for itself
            return function(*args, **kwargs)
        self._scope.replaced_a_maker = True
        return aten.call(self._scope, f"torch.{function.__name__}", function, args, kwargs)


_is_grad_enabled = torch.is_grad_enabled


def current_modes() -> Any:
    if is_any_autocast_enabled():
        return _is_grad_enabled(), autocast_type("cpu"), autocast_type("cuda")
    return _is_grad_enabled()


def class_of(tensor: Any) -> type:
    kind: type = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
    return kind
