"""Each element from the same element of its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.dtypes import BOOL, INT64
from tilemm.ir.ops import OPS
from tilemm.ir.primitives.table import are_arrays, check_agreement, primitive
from tilemm.ir.rules import Argument, AxisMap, Primitive, Typed, aligned_axes, all_below, broadcast_shapes
from tilemm.ir.subscripts import Shape


class Elementwise(Primitive):
    """Its arguments are broadcast together."""

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return are_arrays(node, args[-1]) and node.ndim == max(arg.ndim for arg in args)

    def shape(self, *args: Argument) -> Shape:
        common = broadcast_shapes(*(arg.shape for arg in args))
        if common is None:
            listed = " and ".join(f"{arg.name} is {arg.shape}" for arg in args if arg.shape)
            raise ShapeError(
                f"cannot broadcast the arguments of {self}: {listed}.\n"
                "Sizes are matched from the last axis: a vector v has one entry for each column, "
                "and v[:, None] one for each row."
            )
        return common

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [aligned_axes(shape, arg) for arg in args]


@primitive
@dataclass(frozen=True)
class Pointwise(Elementwise):
    """An entry of the table in ir/ops/. On numbers alone it runs on the host."""

    name, arity = "pointwise", (1, 2, 3)
    function: str

    def __str__(self) -> str:
        return self.function

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        on_host = all(arg.dtype.is_number for arg in args)
        expected = OPS[self.function].arity, on_host, max(arg.ndim for arg in args)
        return (len(args), node.dtype.is_number, node.ndim) == expected

    def numpy(self, *args: Any) -> Any:
        return OPS[self.function].numpy(*args)

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        rules = OPS[self.function].gradients
        return rule(g.ops, g, out, *args) if rules and (rule := rules[number]) else None


class _Retyping(Elementwise):
    """The same values as its first argument, under another type."""

    def numpy(self, *args: Any) -> Any:
        return args[0]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        source = args[0].type_.compute
        return g.converted(source) if source.size > out.type_.compute.size else g


@primitive
@dataclass(frozen=True)
class Convert(_Retyping):
    """Rounds to the node's type."""

    name = "convert"
    chunked: bool = False  # an operand in a backward pass, which must not be in memory all at once


@primitive
@dataclass(frozen=True)
class Broadcast(_Retyping):
    """Its first argument, unrounded, with the shape that adding the second would give it."""

    name, arity = "broadcast", (2,)

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:1]


@primitive
@dataclass(frozen=True)
class Detach(Elementwise):
    name = "detach"

    def numpy(self, *args: Any) -> Any:
        return args[0]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None


@primitive
@dataclass(frozen=True)
class Upstream(Elementwise):
    """Stands for the gradient of its argument, in the derivative that a CustomGradient brings with it."""

    name = "upstream"

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def numpy(self, *args: Any) -> Any:
        return np.zeros_like(args[0])

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None


@primitive
@dataclass(frozen=True)
class CustomGradient(Primitive):
    """Its first argument, which also sends a gradient to the second.

    The third is an Upstream, and the fourth that gradient in terms of it. Without those, differentiating it raises.
    """

    name, arity = "custom_gradient", (2, 4)
    refusal: str = ""

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:2]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        same = (node.dtype, node.ndim) == (args[0].dtype, args[0].ndim)
        return are_arrays(*args) and same and isinstance(self.refusal, str)

    def shape(self, *args: Argument) -> Shape:
        return args[0].shape

    def numpy(self, *args: Any) -> Any:
        return args[0]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        if number == 0:
            return g
        if len(args) == 2:
            raise TraceError(self.refusal)
        return args[3].substituted(args[2], g)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [aligned_axes(shape, shape), *({} for _ in args[1:])]


@primitive
@dataclass(frozen=True)
class Guessed(Elementwise):
    """Its first argument. The second can be had sooner, and is the same unless the third, a single bool, is true.

    So it is stored as the second, and the launch that stores the first is skipped where it would change nothing.
    """

    name, arity = "guessed", (3,)

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        alike = all((arg.dtype, arg.ndim) == (node.dtype, node.ndim) for arg in args[:2])
        return are_arrays(node) and alike and (args[2].dtype, args[2].ndim) == (BOOL, 0)

    def shape(self, *args: Argument) -> Shape:
        check_agreement(args[0].shape == args[1].shape)
        return args[0].shape

    def numpy(self, *args: Any) -> Any:
        return args[0]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None if number else g


@primitive
@dataclass(frozen=True)
class Position(Elementwise):
    """Each element's index along an axis of the argument."""

    name = "position"
    axis: int

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return super().accepts(node, args) and all_below((self.axis,), node.ndim) and node.dtype is INT64

    def numpy(self, *args: Any) -> Any:
        return np.indices(args[0].shape, sparse=True)[self.axis]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None
