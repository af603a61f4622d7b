"""A program's result shapes as expressions in the sizes that a graph does not know yet.

XLA must work them out when it compiles, with no Python. So the shape rules run once on symbols, which compare as their
sample values do. Whether the outcome holds for other values is then tried on a few.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tilemm.errors import ShapeError
from tilemm.ir.graph import Program
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.shapes import Shape, infer_shapes, shape_of

PartialShape = tuple[int | None, ...]
_TRIAL_SIZES = 1, 2, 3, 7, 64, 7560, 1_000_003


class Unknown(NamedTuple):
    array: int
    axis: int


class Operation(NamedTuple):
    function: Callable[[int, int], int]
    left: Expression
    right: Expression


class Broadcast(NamedTuple):
    """The first of these that is not 1, if any."""

    sizes: tuple[Expression, ...]


Expression = int | Unknown | Operation | Broadcast
Equality = tuple[Expression, Expression]


def evaluate(expression: Expression, shapes: Sequence[Shape]) -> int:
    if isinstance(expression, Operation):
        return expression.function(evaluate(expression.left, shapes), evaluate(expression.right, shapes))
    if isinstance(expression, Broadcast):
        return next((size for part in expression.sizes if (size := evaluate(part, shapes)) != 1), 1)
    return shapes[expression.array][expression.axis] if isinstance(expression, Unknown) else expression


def _parts(*expressions: Expression) -> tuple[Expression, ...]:
    """Of their broadcast."""
    nested = (one.sizes if isinstance(one, Broadcast) else (one,) for one in expressions)
    return tuple(sorted({part for parts in nested for part in parts}, key=repr))


def _expression_of(size: Any) -> Expression:
    return size.expression if isinstance(size, _Symbol) else operator.index(size)


def _sample_of(size: Any) -> Any:
    return size.sample if isinstance(size, _Symbol) else size


def _arithmetic(function: Callable[[int, int], int]) -> tuple[Any, Any]:
    """A method, and its reflected twin."""

    def combined(symbol: _Symbol, left: Any, right: Any) -> _Symbol:
        expression = Operation(function, _expression_of(left), _expression_of(right))
        return _Symbol(expression, function(_sample_of(left), _sample_of(right)), symbol.equalities)

    return lambda self, other: combined(self, self, other), lambda self, other: combined(self, other, self)


def _comparison(function: Callable[[int, Any], bool]) -> Any:
    return lambda self, other: function(self.sample, _sample_of(other))


class _Symbol:
    """It cannot be converted to a plain number, which would fix its value."""

    def __init__(self, expression: Expression, sample: int, equalities: list[Equality]) -> None:
        self.expression, self.sample, self.equalities = expression, sample, equalities

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __eq__(self, other: Any) -> bool:
        if self.sample != _sample_of(other):
            return False
        if self.expression != _expression_of(other):
            self.equalities.append((self.expression, _expression_of(other)))
        return True

    def __bool__(self) -> bool:
        return bool(self.sample)

    def __neg__(self) -> Any:
        return 0 - self


class Sizes(NamedTuple):
    results: tuple[tuple[Expression, ...], ...]  # an int wherever the size is fixed
    equalities: tuple[Equality, ...]  # that the shape rules relied on

    @staticmethod
    def of(
        program: Program, numbers: Sequence[Any], shapes: Sequence[PartialShape], samples: Sequence[Shape]
    ) -> Sizes | None:
        """None unless they hold for any values of the unknown sizes."""
        equalities: list[Equality] = []
        symbolic = _filled(shapes, lambda at: _Symbol(at, samples[at.array][at.axis], equalities))
        found: list[Shape] = []
        try:
            for node in program.nodes:
                known = len(equalities)
                shape = shape_of(node, program.nodes, found, symbolic)
                found.append(tuple(_with_its_equals(size, equalities[known:]) for size in shape))
            relied_on = tuple(dict.fromkeys(equalities))
            guards_hold(program, found, numbers)
        except TypeError:  # a shape or a guard needs more than integer arithmetic, or the very value of a size
            return None
        # Here the unknown sizes differ from one another too, since no array has 64 axes.
        others = [_filled(shapes, lambda at, size=size: size + 64 * at.array + at.axis) for size in _TRIAL_SIZES]

        def simplest(size: Any) -> Expression:
            expression = _expression_of(size)
            with suppress(ZeroDivisionError):
                if all(evaluate(expression, other) == _sample_of(size) for other in others):
                    return int(_sample_of(size))
            return expression

        sizes = Sizes(tuple(tuple(map(simplest, found[result])) for result in program.results), relied_on)
        return sizes if sizes._hold_beyond(samples, shapes, program, numbers) else None

    def _hold_beyond(
        self, samples: Sequence[Shape], shapes: Sequence[PartialShape], program: Program, numbers: Sequence[Any]
    ) -> bool:
        """Whether these and the program's guards are right at each trial that the program can take."""
        # That a computed size such as `n % 4 + 1` is 1 at the samples is chance, and no condition on the caller.
        conditions = [pair for pair in self.equalities if not (isinstance(pair[0], Operation) and pair[1] == 1)]
        for trial in self._trials(samples, shapes):
            with suppress(ShapeError, ZeroDivisionError):
                if any(evaluate(left, trial) != evaluate(right, trial) for left, right in conditions):
                    continue
                found = infer_shapes(program, trial)
                ours = [tuple(evaluate(size, trial) for size in shape) for shape in self.results]
                if ours != [found[result] for result in program.results] or not guards_hold(program, found, numbers):
                    return False
        return True

    def _trials(self, samples: Sequence[Shape], shapes: Sequence[PartialShape]) -> Iterator[list[Shape]]:
        """Each changes all the unknown sizes, or else one and those that must equal it."""
        unknowns = [Unknown(n, axis) for n, shape in enumerate(shapes) for axis, s in enumerate(shape) if s is None]
        groups: dict[Expression, frozenset[Expression]] = {unknown: frozenset([unknown]) for unknown in unknowns}
        for left, right in self.equalities:
            if all(part in groups for part in _parts(left, right)):
                merged = frozenset[Expression]().union(*(groups[part] for part in _parts(left, right)))
                groups |= dict.fromkeys(merged, merged)
        for group in {frozenset(unknowns), *groups.values()} if unknowns else ():
            for size in _TRIAL_SIZES:
                changed = dict.fromkeys(group, size)
                yield _filled(shapes, lambda at, changed=changed: changed.get(at, samples[at.array][at.axis]))


def _with_its_equals(size: Any, equalities: Sequence[Equality]) -> Any:
    """A rule that finds two sizes equal keeps either. In a run, that one can be a 1 that broadcasts to the other."""
    if not isinstance(size, _Symbol):
        return size
    parts = _parts(size.expression, *(one for pair in equalities if size.expression in pair for one in pair))
    if any(isinstance(part, int) for part in parts):
        return size.sample
    return _Symbol(Broadcast(parts) if len(parts) > 1 else parts[0], size.sample, size.equalities)


def _filled(shapes: Sequence[PartialShape], size_at: Callable[..., Any]) -> list[Shape]:
    return [
        tuple(size_at(Unknown(array, axis)) if size is None else size for axis, size in enumerate(shape))
        for array, shape in enumerate(shapes)
    ]
