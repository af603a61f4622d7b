"""Chooses the rows and columns of a large problem on which its reference is worked out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.ir.graph import Node, Program, sources
from tilemm.ir.primitives import Array, Position, Size
from tilemm.ir.shapes import Shape, infer_shapes

_COUNTS = {"b": 3, "m": 192, "n": 192}  # batches, rows and columns. Axes of any other name stay whole.
_NO_NAME = "."


def spread(size: int, count: int = _COUNTS["m"]) -> NDArray[Any]:
    """Positions that include both ends, where tiles are ragged."""
    return np.unique(np.linspace(0, size - 1, min(size, count)).round().astype(int))


class Sample:
    """`axes` has a letter for each axis of each array. A letter is sampled unless the program needs all of it."""

    def __init__(self, program: Program, array_shapes: Sequence[Shape], axes: Sequence[str] | None) -> None:
        self._shapes, self._whole = infer_shapes(program, array_shapes), set[str]()
        self._letters: list[str] = []
        used = sources(program.nodes, (*program.results, *(guard.node for guard in program.guards)))
        for position, (node, shape) in enumerate(zip(program.nodes, self._shapes, strict=True)):
            if isinstance(node.op, Size | Position) and position in used:
                self._whole.add(self._letters[node.args[0]][node.op.axis])
            if isinstance(node.op, Array):
                given = axes[node.op.number] if axes else _NO_NAME * node.ndim
            else:
                given = "" if node.dtype.is_number else self._letters_of(node, shape)
            self._letters.append("".join(_NO_NAME if size == 1 else x for x, size in zip(given, shape, strict=True)))

    def of(self, position: int, values: NDArray[Any]) -> NDArray[Any]:
        """The sampled part of that node's values."""
        return values[np.ix_(*self._picks(position))] if values.ndim else values

    def shape(self, position: int) -> Shape:
        return tuple(map(len, self._picks(position)))

    def _picks(self, position: int) -> list[NDArray[Any]]:
        return [
            spread(size, _COUNTS[letter]) if letter in _COUNTS and letter not in self._whole else np.arange(size)
            for letter, size in zip(self._letters[position], self._shapes[position], strict=True)
        ]

    def _letters_of(self, node: Node, shape: Shape) -> str:
        """An axis can be sampled where it could be divided among devices with nothing to combine."""
        if node.op.takes_sizes:  # the plain function may have those sizes written out
            self._whole.update(*(self._letters[arg] for arg in node.args))
        maps = node.op.axis_maps(shape, *(self._shapes[arg] for arg in node.args))
        meeting: list[set[str]] = [set() for _ in shape]
        for arg, axes in zip(node.args, maps, strict=True):
            free = {theirs: own for own, theirs in axes.items() if own >= 0}
            for axis, letter in enumerate(self._letters[arg]):
                (meeting[free[axis]] if axis in free else self._whole).add(letter)
        self._whole.update(*(letters for letters in meeting if len(letters) > 1))
        return "".join(min(letters, default=_NO_NAME) for letters in meeting)
