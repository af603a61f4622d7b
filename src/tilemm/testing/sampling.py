"""Chooses the rows and columns of a large problem on which its reference is worked out."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.fusion.rewrites.slices import WHOLE
from tilemm.ir.graph import Node, Program
from tilemm.ir.shapes import Shape

_COUNTS = {"b": 3, "m": 192, "n": 192}  # batches, rows and columns. Axes of any other name stay whole.
_NO_NAME = "."


def spread(size: int, count: int = _COUNTS["m"]) -> NDArray[Any]:
    """Positions that include both ends, where tiles are ragged."""
    return np.unique(np.linspace(0, size - 1, min(size, count)).round().astype(int))


class Sample:
    """`axes` has a letter for each axis of each array. A letter is sampled unless the program needs all of it."""

    def __init__(self, program: Program, shapes: Sequence[Shape], axes: Sequence[str] | None) -> None:
        self._shapes, self._whole = shapes, set[str]()
        self._letters: list[str] = []
        for node, shape in zip(program.nodes, shapes, strict=True):
            given = axes[node.detail[0]] if axes and node.op == "array" else self._letters_of(node)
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

    def _letters_of(self, node: Node) -> str:
        args = [self._letters[arg] for arg in node.args]
        match node.op:
            case "array" | "size" | "number" | "literal":
                return "?" * node.ndim
            case "matmul":
                a, b = args
                self._whole |= {a[-1], b[-2:][0]}
                return self._matched([a[:-2], b[:-2]]) + a[-2:-1] + (b[-1] if len(b) > 1 else "")
            case "transpose":
                return "".join(args[0][axis] for axis in node.detail)
            case "index":
                letters = iter(args[0])
                taken = [(entry, _NO_NAME if entry is None else next(letters)) for entry in node.detail]
                self._whole |= {letter for entry, letter in taken if entry != WHOLE}
                return "".join(letter for entry, letter in taken if not isinstance(entry, int))
            case "position" | "reduce":
                self._whole |= {args[0][axis] for axis in (node.detail[1] if node.op == "reduce" else node.detail)}
        return self._matched(args)

    def _matched(self, args: Sequence[str]) -> str:
        """Broadcasting. Axes of different names that meet must both stay whole."""
        letters = []
        for together in itertools.zip_longest(*map(reversed, args), fillvalue=_NO_NAME):
            named = set(together) - {_NO_NAME}
            self._whole |= named if len(named) > 1 else set()
            letters.append(min(named, default=_NO_NAME))
        return "".join(reversed(letters))
