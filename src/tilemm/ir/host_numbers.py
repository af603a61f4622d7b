"""Arithmetic on Python numbers and sizes. It is done on the host at each call, with Python's meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilemm.errors import DTypeError
from tilemm.ir.graph import Program, literal_value
from tilemm.ir.ops import OPS, Op, Rule
from tilemm.ir.shapes import Shape


def number_function(op: Op) -> Callable[..., Any]:
    """What `op` does to Python numbers."""
    function = op.python or op.numpy
    if getattr(function, "__module__", None) in ("_operator", "builtins"):
        return function

    def through_numpy(*values: float) -> Any:
        arrays = [np.asarray(value) for value in values]
        if op.rule is Rule.FLOAT:
            arrays = [array.astype(np.float64) for array in arrays]
        with np.errstate(all="ignore"):
            return np.asarray(function(*arrays)).item()

    return through_numpy


def checked_real(value: Any) -> Any:
    if isinstance(value, complex):
        raise DTypeError(f"A power of numbers gave {value}, and complex numbers are not supported.")
    return value


class Numbers:
    """A program's number nodes for one set of shapes. What does not depend on the call is computed once."""

    def __init__(self, program: Program, shapes: Sequence[Shape]) -> None:
        self._values: dict[int, Any] = {}
        self._supplied: list[tuple[int, int]] = []
        # Each step is (node, function, arguments), or a guard as (node, None, value), in the order of the
        # nodes: a guard such as `if n != 0` must be checked before the division that it protects.
        self._steps: list[tuple[int, Any, Any]] = []
        self.possible = True  # false if the sizes alone break a guard
        guards = {guard.node: guard.value for guard in program.guards}
        for position, node in enumerate(program.nodes):
            if not node.dtype.is_number:
                continue
            if node.op == "number":
                self._supplied.append((position, node.detail[0]))
            elif node.op == "literal":
                self._values[position] = literal_value(node)
            elif node.op == "size":
                self._values[position] = shapes[node.args[0]][node.detail[0]]
            elif all(arg in self._values for arg in node.args):
                self._values[position] = number_function(OPS[node.op])(*(self._values[a] for a in node.args))
            else:
                self._steps.append((position, number_function(OPS[node.op]), node.args))
            if position in guards:
                if position not in self._values:
                    self._steps.append((position, None, guards[position]))
                elif repr(self._values[position]) != guards[position]:
                    self.possible = False
                    return

    def evaluate(self, supplied: Sequence[float]) -> dict[int, Any] | None:
        """The value of every number node, or None if a guard fails."""
        values = self._values.copy()
        for node, position in self._supplied:
            values[node] = supplied[position]
        for node, function, args in self._steps:
            if function is not None:
                values[node] = checked_real(function(*[values[arg] for arg in args]))
            elif repr(values[node]) != args:
                return None
        return values
