"""Tensors with no memory, on which torch's own code runs in place of a trace's arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilemm.interop.aten.symbols import Symbol
from tilemm.interop.aten.table import type_of
from tilemm.interop.torch_internals import NO_TORCH_FUNCTION, is_any_autocast_enabled, tensor_without_memory
from tilemm.ir.values import ArrayValue, NumberValue
from tilemm.tracing import making
from tilemm.tracing.pytree import leaves, substituted


class Shadow(torch.Tensor):  # type: ignore[misc]
    """It claims to be contiguous, so the table has each op whose meaning depends on strides, or refuses it."""

    traced: Any
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented  # a dispatch mode comes first, wherever one is used

    def __repr__(self) -> str:
        return repr(self.traced)


class Shadows:
    """Takes values from the trace to torch and back, for one run of torch's code."""

    def __init__(self, scope: Any, is_symbolic: bool) -> None:
        """Unless it is symbolic, the program is specialised to all the sizes and numbers that torch gets."""
        self._scope, self._is_symbolic = scope, is_symbolic
        self._known: dict[int, Shadow] = {}
        # Only autocast needs the real device.
        self.device = scope.dialect.device if is_any_autocast_enabled() else torch.device("cpu")

    def to_torch(self, nest: Any) -> Any:
        return substituted(nest, self._to_torch)

    def to_traced(self, nest: Any) -> Any:
        return substituted(nest, self._to_traced)

    def _to_torch(self, value: Any) -> Any:
        if isinstance(value, ArrayValue):
            if id(value) not in self._known:
                self._known[id(value)] = self._shadow(value)
            return self._known[id(value)]
        if isinstance(value, NumberValue):
            symbol = Symbol.of(value)
            return symbol.wrapped() if self._is_symbolic and not symbol.is_bool() else symbol.int_()
        return value

    def _to_traced(self, value: Any) -> Any:
        if isinstance(value, Shadow):
            return value.traced
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value.node.traced
        if isinstance(value, torch.Tensor):  # torch's code made it from numbers, past the dispatcher
            return making.listed(self._scope, leaves(value.tolist()), value.shape, type_of(value.dtype))
        return value

    def _shadow(self, x: Any) -> Shadow:
        scope = self._scope
        size_of: Callable[[int], Any] = lambda axis: scope.wrap(scope.size(x._node, axis))  # noqa: E731
        symbols = [Symbol(scope, size, partial(size_of, axis)) for axis, size in enumerate(x.sizes)]
        sizes = [symbol.wrapped() if self._is_symbolic else symbol.int_() for symbol in symbols]
        strides = [1] * x.ndim
        for axis in range(x.ndim - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(1, x.sizes[axis])
        for symbol in symbols:  # nothing depends on the size of its storage, which torch works out now
            symbol.is_guarded = False
        shadow: Shadow = tensor_without_memory(
            Shadow, sizes, strides, dtype=getattr(torch, x.type_.name), device=self.device
        )
        for symbol in symbols:
            symbol.is_guarded = True
        shadow.traced = x
        return shadow
