"""A function that is traced for torch tensors: its stand-ins are tensors, and it follows torch's modes."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch

from tilemm.errors import TraceError
from tilemm.interop.torch_functions import attach_custom_gradients
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import DType, Kind, resolve
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.stand_ins import ArrayStandIn

_ALIASING = torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.view.default


def autocast_type(device_type: str) -> DType | None:
    enabled = device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)
    return resolve(torch.get_autocast_dtype(device_type), "autocast's type") if enabled else None


class TensorStandIn(ArrayStandIn, torch.Tensor):  # type: ignore[misc]
    """A real subclass, with no memory. torch's C++ would take a mere claim to be one at its word, and crash."""

    __class__ = vars(object)["__class__"]

    def __new__(cls, scope: Any, node: int) -> Any:
        dtype = scope.nodes[node].dtype
        tracked = dtype.kind is Kind.FLOAT and torch.is_grad_enabled()  # so that an autograd.Function leaves its mark
        return torch.Tensor._make_wrapper_subclass(
            cls, scope.shapes[node], dtype=getattr(torch, dtype.name), requires_grad=tracked
        )

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only torch's own C++ gets here, as when an autograd.Function returns or saves a tensor."""
        if function in _ALIASING and (len(args) == 1 or tuple(args[1]) == args[0].sizes):
            with torch.no_grad():
                return args[0].scope.wrap(args[0].node)
        raise TraceError(f"{user_place()}: {function} is not supported in a fused function. Do it outside the call.")

    @property
    def _is_param(self) -> bool:
        return self.claimed_class is torch.nn.Parameter

    @property
    def device(self) -> Any:
        return self.scope.dialect.device

    @property
    def is_cuda(self) -> bool:
        return bool(self.device.type == "cuda")

    def get_device(self) -> int:
        return int(self.device.index if self.is_cuda else -1)

    @property
    def requires_grad(self) -> bool:
        """torch's checkpoint asks, and any answer will do there. One trace serves calls for which it differs."""
        if str(sys._getframe(1).f_globals.get("__name__")).startswith("torch."):
            return self.type_.kind is Kind.FLOAT
        return bool(self.__getattr__("requires_grad"))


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


_any_autocast, _is_grad_enabled = torch._C._is_any_autocast_enabled, torch.is_grad_enabled


def current_modes() -> Any:
    return (_is_grad_enabled(), autocast_type("cpu"), autocast_type("cuda")) if _any_autocast() else _is_grad_enabled()


def class_of(tensor: Any) -> type:
    kind: type = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
    return kind
