"""Elements in other places, which the shapes alone decide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.ir import subscripts
from tilemm.ir.primitives.table import are_arrays, are_sizes, at_least, check_agreement, primitive
from tilemm.ir.rules import Argument, AxisMap, Piece, Primitive, Typed, all_below
from tilemm.ir.subscripts import Shape, Subscripts


@primitive
@dataclass(frozen=True)
class Transpose(Primitive):
    name, is_view = "transpose", True
    axes: tuple[int, ...]  # the argument's, for each of the result's

    @staticmethod
    def of_matrices(ndim: int) -> Transpose:
        """Swaps the last two axes."""
        return Transpose((*range(ndim - 2), ndim - 1, ndim - 2))

    @property
    def inverse(self) -> Transpose:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        is_permutation = all_below(self.axes, node.ndim) and len(set(self.axes)) == len(self.axes) == node.ndim
        return are_arrays(node, *args) and is_permutation and node.ndim == args[0].ndim

    def shape(self, *args: Argument) -> Shape:
        return tuple(args[0].shape[axis] for axis in self.axes)

    def numpy(self, *args: Any) -> Any:
        return args[0].transpose(self.axes)

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return g.derived(self.inverse)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [dict(enumerate(self.axes))]


@primitive
@dataclass(frozen=True)
class Index(Primitive):
    name, is_view = "index", True
    subscripts: Subscripts

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return are_arrays(node, *args) and subscripts.are_well_formed(self.subscripts, args[0].ndim, node.ndim)

    def shape(self, *args: Argument) -> Shape:
        return subscripts.subscripted_shape(self.subscripts, args[0].name, args[0].shape)

    def numpy(self, *args: Any) -> Any:
        return np.asarray(args[0][subscripts.as_key(self.subscripts)])

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        undone = subscripts.inverse(self.subscripts, args[0].sizes)
        return Piece(self.subscripts, g) if undone is None else g.derived(Index(undone))

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [subscripts.whole_axes(self.subscripts)]


@primitive
@dataclass(frozen=True)
class Reshape(Primitive):
    """The same elements in row-major order. The other arguments are the new sizes, of which one can be -1."""

    name, arity, is_view, takes_sizes = "reshape", at_least(1), True, True

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:1]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return are_arrays(node, args[0]) and are_sizes(*args[1:]) and node.ndim == len(args) - 1

    def shape(self, *args: Argument) -> Shape:
        return subscripts.reshaped(args[0].name, args[0].shape, tuple(arg.size for arg in args[1:]))

    def numpy(self, *args: Any) -> Any:
        return args[0].reshape(args[1:])

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return g.reshaped(args[0].shape)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        groups = [] if 0 in shape else subscripts.axis_groups(shape, args[0])
        return [{new[0]: old[0] for new, old in groups if len(new) == len(old) == 1}, *({} for _ in args[1:])]


@primitive
@dataclass(frozen=True)
class Assemble(Primitive):
    """Zeros in the first argument's shape, with each of the others at its place. The places do not overlap."""

    name, arity = "assemble", at_least(2)
    places: tuple[Subscripts, ...]

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[1:]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        pieces = zip(self.places, args[1:], strict=True)
        fit = all(subscripts.are_well_formed(place, node.ndim, piece.ndim) for place, piece in pieces)
        return are_arrays(node, *args) and node.ndim == args[0].ndim and fit

    def shape(self, *args: Argument) -> Shape:
        whole, *pieces = args
        for place, piece in zip(self.places, pieces, strict=True):
            check_agreement(piece.shape == subscripts.subscripted_shape(place, whole.name, whole.shape))
        return whole.shape

    def numpy(self, *args: Any) -> Any:
        whole = np.zeros(args[0].shape, np.result_type(*args[1:]))
        for place, piece in zip(self.places, args[1:], strict=True):
            whole[subscripts.as_key(place)] = piece
        return whole

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return g.derived(Index(self.places[number]))

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        maps = [{whole: own for own, whole in subscripts.whole_axes(place).items()} for place in self.places]
        common = set(range(len(shape))).intersection(*maps)
        return [{axis: axis for axis in common}, *({axis: own[axis] for axis in common} for own in maps)]
