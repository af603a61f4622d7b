"""Arithmetic on Python numbers and sizes. It is done on the host at each call, with Python's meaning.

Under torch.compile the numbers can be symbols. Converting one to a plain number makes torch check its value before it
reuses its graph, which is just what a guard needs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilemm.errors import DTypeError
from tilemm.ir.dtypes import NUMBER_TYPES, PLAIN_TYPES
from tilemm.ir.graph import Guard, Node, Program, sources
from tilemm.ir.ops import OPS, Op, Rule
from tilemm.ir.primitives import Number, Pointwise
from tilemm.ir.rules import Argument
from tilemm.ir.subscripts import Shape


def number_function(op: Op, kinds: Sequence[type]) -> Callable[..., Any]:
    """What `op` does to Python numbers of these types."""
    function = op.python or op.numpy
    if complex in kinds:
        op.check_takes_complex()
    if getattr(function, "__module__", None) in ("_operator", "builtins"):
        return function

    def through_numpy(*values: float) -> Any:
        arrays = [np.asarray(kind(value)) for kind, value in zip(kinds, values, strict=True)]
        if op.rule is Rule.FLOAT:
            arrays = [array.astype(np.result_type(array, np.float64)) for array in arrays]
        with np.errstate(all="ignore"):
            return np.asarray(function(*arrays)).item()

    return through_numpy


def _giving_a_bool(function: Callable[..., Any]) -> Callable[..., bool]:
    """A symbol for a bool cannot stand in for one: it differs from 0 whatever its value."""
    return lambda *values: bool(function(*values))


def checked_real(value: Any, args: Sequence[Any]) -> Any:
    """A node has one type, whatever values a call supplies."""
    if isinstance(value, complex) and not any(isinstance(arg, complex) for arg in args):
        raise DTypeError(f"A power of real numbers gave {value}. If that is meant, add 0j to its base.")
    return value


class Numbers:
    """Some number nodes, with the guards, for one set of shapes. What does not depend on the call is computed once."""

    def __init__(
        self, nodes: Sequence[Node], shapes: Sequence[Shape], wanted: Iterable[int], guards: Sequence[Guard] = ()
    ) -> None:
        self.fixed: dict[int, Any] = {}
        self.possible = True  # false if the sizes alone break a guard
        self._supplied: list[tuple[int, int]] = []
        # Each step is (node, function, arguments), or a guard as (node, None, value), in the order of the
        # nodes: a guard such as `if n != 0` must be checked before the division that it protects.
        self._steps: list[tuple[int, Any, Any]] = []
        expected = {guard.node: guard.value for guard in guards}
        self._kinds = {position: PLAIN_TYPES[nodes[position].dtype.kind] for position in expected}
        for position in sorted(sources(nodes, (*wanted, *expected))):
            op, args = nodes[position].op, nodes[position].args
            if isinstance(op, Number):
                self._supplied.append((position, op.number))
            elif not isinstance(op, Pointwise):
                self.fixed[position] = op.numpy(*(Argument(nodes[arg].name, shapes[arg]) for arg in args))
            else:
                function = number_function(OPS[op.function], [PLAIN_TYPES[nodes[arg].dtype.kind] for arg in args])
                if PLAIN_TYPES[nodes[position].dtype.kind] is bool:
                    function = _giving_a_bool(function)
                if all(arg in self.fixed for arg in args):
                    self.fixed[position] = function(*(self.fixed[arg] for arg in args))
                else:
                    self._steps.append((position, function, args))
            if position in expected:
                if position not in self.fixed:
                    self._steps.append((position, None, expected[position]))
                elif self._text(position, self.fixed[position]) != expected[position]:
                    self.possible = False
                    return

    @staticmethod
    def of(program: Program, shapes: Sequence[Shape]) -> Numbers:
        """All of a program's."""
        wanted = [position for position, node in enumerate(program.nodes) if node.dtype.is_number]
        return Numbers(program.nodes, shapes, wanted, program.guards)

    def evaluate(self, supplied: Sequence[float]) -> dict[int, Any] | None:
        """The value of each node, or None if a guard fails."""
        if not self.possible:
            return None
        values = self.fixed.copy()
        for node, position in self._supplied:
            values[node] = supplied[position]
        for node, function, args in self._steps:
            if function is not None:
                given = [values[arg] for arg in args]
                values[node] = function(*given)
                if function is operator.pow:
                    checked_real(values[node], given)
            elif self._text(node, values[node]) != args:
                return None
        return values

    def _text(self, node: int, value: Any) -> str:
        return repr(value if type(value) in NUMBER_TYPES else self._kinds[node](value))


def guards_hold(program: Program, shapes: Sequence[Shape], supplied: Sequence[Any]) -> bool:
    return Numbers(program.nodes, shapes, (), program.guards).evaluate(supplied) is not None
