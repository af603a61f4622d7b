"""What a call supplies, numbers, and the one array that needs no other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.ir import subscripts
from tilemm.ir.dtypes import NUMBER_TYPES
from tilemm.ir.primitives.table import are_arrays, are_sizes, at_least, primitive
from tilemm.ir.rules import Argument, AxisMap, Primitive, Typed, all_below
from tilemm.ir.subscripts import Shape


@dataclass(frozen=True)
class Input(Primitive):
    """Its shape and its values are the call's, so it needs no rules for those."""

    arity = (0,)
    number: int  # among the inputs of its kind


@primitive
class Array(Input):
    name = "array"

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return type(self.number) is int and are_arrays(node)


@primitive
class Number(Input):
    name = "number"

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return type(self.number) is int and node.dtype.is_number and node.ndim == 0


class _HostNumber(Primitive):
    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def shape(self, *args: Argument) -> Shape:
        return ()

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{} for _ in args]


@primitive
@dataclass(frozen=True)
class Literal(_HostNumber):
    name, arity = "literal", (0,)
    text: str  # the value's repr, so that 0.0, -0.0 and NaN compare as they should
    slot: int | None = None  # numbers those that another trace may change. Kernels take them as parameters.

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        value = self.numpy()
        typed = (node.dtype, node.ndim, self.text) == (NUMBER_TYPES[type(value)], 0, repr(value))
        return typed and (self.slot is None or type(self.slot) is int)

    def numpy(self, *args: Any) -> Any:
        if self.text in ("True", "False"):
            return self.text == "True"
        if "j" in str(self.text):
            return complex(self.text)
        return int(self.text) if str(self.text).lstrip("-").isdigit() else float(self.text)


@primitive
@dataclass(frozen=True)
class Size(_HostNumber):
    name = "size"
    axis: int

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return all_below((self.axis,), args[0].ndim) and (node.dtype, node.ndim) == (NUMBER_TYPES[int], 0)

    def numpy(self, *args: Any) -> Any:
        return args[0].shape[self.axis]


@primitive
@dataclass(frozen=True)
class Zeros(Primitive):
    """Its arguments are its sizes. With Position and Broadcast it makes every array that is a formula."""

    name, arity, takes_sizes = "zeros", at_least(0), True

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return are_arrays(node) and are_sizes(*args) and node.ndim == len(args)

    def shape(self, *args: Argument) -> Shape:
        return subscripts.checked_sizes(tuple(arg.size for arg in args))

    def numpy(self, *args: Any) -> Any:
        return np.zeros(args, bool)

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{} for _ in args]
