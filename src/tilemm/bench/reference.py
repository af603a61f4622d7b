"""Checks any fused function against float64, or exact integers, on the CPU.

It interprets the traced Program in NumPy, with none of the cutting, planning or kernels that are under test. Each value
comes with the error that it may have: a product's slack, carried through what follows, and each step's own rounding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilemm.bench import accuracy
from tilemm.bench.sampling import Sample
from tilemm.calls.binding import Binder
from tilemm.program.dtypes import BOOL, DType, Kind
from tilemm.program.graph import Node, sources, without_views
from tilemm.program.ops import OPS
from tilemm.program.reductions import REDUCTIONS
from tilemm.program.rounding import convert

_STEP_ULPS = 4  # of the compute type, for one op
_APPROXIMATE = 2.0**-12  # the error of an op's fast form


class Bounded(NamedTuple):
    value: Any
    error: Any = 0.0


class Reference:
    """The right results of a function on NumPy arrays. `axes` names each array's axes: see sampling.py."""

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Sequence[NDArray[Any]],
        axes: Sequence[str] | None = None,
        precision: str | None = None,
    ) -> None:
        bound = Binder(function).bind(tuple(arrays), {}, None, None)
        program, numbers = bound.trace.program, bound.numbers.evaluate(bound.trace.outside_numbers() or [])
        assert numbers is not None
        self.results = bound.chain.results
        self._nodes, self._precision = program.nodes, precision
        self._short = any(result.dtype.is_short_float for result in self.results)
        self._sample = Sample(program, bound.shapes, axes)
        self._read = {arg for node in program.nodes for arg in node.reads}
        self._values: dict[int, Bounded] = {position: Bounded(value) for position, value in numbers.items()}
        with np.errstate(all="ignore"):
            for position in sorted(sources(program.nodes, program.results) - set(numbers)):
                node = program.nodes[position]
                if node.op == "array":
                    self._values[position] = Bounded(_wide(self._sample.of(position, arrays[node.detail[0]])))
                else:
                    value, error = self._evaluate(position, node)
                    shape = self._sample.shape(position)
                    error = np.where(np.isnan(error), np.where(np.isfinite(value), np.inf, 0), error)
                    self._values[position] = Bounded(np.broadcast_to(value, shape), np.broadcast_to(error, shape))
        self._positions = program.results

    def check(self, results: Sequence[NDArray[Any]]) -> accuracy.Accuracy:
        found = []
        for position, got, expected in zip(self._positions, results, self.results, strict=True):
            value, error = self._values[position]
            found.append(accuracy.compare(self._sample.of(position, got), _saturated(value, expected.dtype), error))
        return accuracy.worst(found)

    def _evaluate(self, position: int, node: Node) -> Bounded:
        if node.op == "position":
            shape = self._sample.shape(position)
            return Bounded(np.indices(shape, sparse=True)[node.detail[0]])
        first, *rest = args = [self._values[arg] for arg in node.reads]
        match node.op:
            case "matmul":
                return self._product(node, *args)
            case "reduce":
                return _reduced(node, _converted(first, REDUCTIONS[node.detail[0]].value_type(self._type(node))))
            case "transpose" | "index":
                return Bounded(*(_viewed(node, np.broadcast_to(part, first.value.shape)) for part in first))
            case "astype":
                # A result is allowed its rounding by the comparison itself.
                return _converted(first, node.dtype, rounds=position in self._read)
            case "like" | "detach":
                return first
        op = OPS[node.op]
        types, _ = op.types([(self._nodes[arg].dtype, self._nodes[arg].ndim) for arg in node.args])
        operands = [_converted(arg, dtype.compute) for arg, dtype in zip((first, *rest), types, strict=True)]
        if len(set(node.args)) == 1:  # as in x != x, both have the same error
            value, error = _carried(lambda x: op.numpy(*[x] * len(operands)), operands[:1])
        else:
            value, error = _carried(op.numpy, operands)
        error = np.fmax(error, self._between_the_ends(node, operands))
        if node.dtype.kind is not Kind.FLOAT:
            value = np.asarray(value, node.dtype.numpy)
            return Bounded(value, np.where(self._is_the_only_extreme(node), 0, error))
        own = _STEP_ULPS * accuracy.ulp(value, node.dtype.compute.numpy)
        if op.cuda_fast and self._short:
            own += _APPROXIMATE * np.nan_to_num(np.abs(value), posinf=0)
        return _overflowed(Bounded(value, error + own), node.dtype.compute)

    @staticmethod
    def _between_the_ends(node: Node, operands: Sequence[Bounded]) -> Any:
        """How far an op that turns or jumps can move, where the ends of its arguments' errors do not show it."""
        x, y = operands[0], operands[-1]
        match node.op:
            case "sin" | "cos":
                return np.minimum(x.error, 2)
            case "remainder":
                return np.where(_carried(np.floor_divide, operands).error, np.abs(y.value) + y.error, 0)
            case "divide" | "floor_divide":
                return np.where(np.abs(y.value) < y.error, np.inf, 0)
            case "equal" | "not_equal" if node.args[0] != node.args[1]:
                return _distance(x.value, y.value) < x.error + y.error
        return 0

    def _is_the_only_extreme(self, node: Node) -> Any:
        """In `z == z.max()`, a value with no rival is the maximum whatever its error. `argmax` of all axes needs it."""
        extreme = self._nodes[node.args[-1]]
        axes: tuple[int, ...] = ()
        while node.op == "equal" and extreme.op == "reduce" and extreme.detail[0] in ("max", "min"):
            axes += extreme.detail[1]
            if extreme.args[0] == node.args[0]:
                values, best = (self._values[arg] for arg in node.args)
                return (_distance(values.value, best.value) < values.error + best.error).sum(axes, keepdims=True) <= 1
            extreme = self._nodes[extreme.args[0]]
        return False

    def _type(self, node: Node) -> DType:
        return self._nodes[node.args[0]].dtype

    def _product(self, node: Node, *operands: Bounded) -> Bounded:
        def stored(arg: int, operand: Bounded) -> Bounded:
            source = self._nodes[without_views(self._nodes, arg)]
            return operand if source.op == "array" else _converted(operand, source.dtype)

        a, b = map(stored, node.args, operands)
        sizes = [np.abs(operand.value.astype(np.float64)) for operand in (a, b)]
        error = 0.0
        if np.any(a.error) or np.any(b.error):
            a_error, b_error = (np.broadcast_to(x.error, x.value.shape) for x in (a, b))
            error = a_error @ (sizes[1] + b_error) + sizes[0] @ b_error
        if node.dtype.kind is Kind.INTEGER:
            return Bounded(a.value.astype(node.dtype.numpy) @ b.value.astype(node.dtype.numpy), error)
        slack = accuracy.slack(sizes[0], sizes[1], self._type(node).numpy, node.precision or self._precision)
        return _overflowed(Bounded(a.value @ b.value, error + slack), node.dtype.compute)


def _wide(values: Any) -> Any:
    return values if values.dtype.kind in "biu" else values.astype(np.float64)


def _saturated(values: Any, dtype: DType) -> Any:
    if dtype.kind is not Kind.FLOAT or dtype.size > 1:
        return values
    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    return np.clip(values, -largest, largest)


def _converted(given: Bounded, dtype: DType, rounds: bool = True) -> Bounded:
    value = np.asarray(given.value)
    if dtype.kind is not Kind.FLOAT:
        return _carried(lambda x: convert(x, dtype), [Bounded(value, given.error)])
    value = _saturated(value.astype(np.float64), dtype)
    exact = (given.error == 0) & (convert(value, dtype) == value)
    rounding = np.where(exact, 0, accuracy.ulp(np.abs(value) + given.error, dtype.numpy) / 2)
    return _overflowed(Bounded(value, given.error + rounding), dtype) if rounds else Bounded(value, given.error)


def _overflowed(given: Bounded, dtype: DType) -> Bounded:
    """Beyond the type's range a value is infinite, and near the edge it may be. float8 saturates instead."""
    if dtype.size == 1:
        return given
    size, largest = np.abs(given.value), float(ml_dtypes.finfo(dtype.numpy).max)
    surely = (size - given.error > largest) | np.isinf(size)
    error = np.where(surely, 0, np.where(size + given.error > largest, np.inf, given.error))
    return Bounded(np.where(surely, np.copysign(np.inf, given.value), given.value), error)


def _distance(x: Any, y: Any) -> Any:
    return np.abs(np.asarray(x, np.float64) - np.asarray(y, np.float64))


def _extremes(given: Bounded) -> list[Any]:
    value = np.asarray(given.value)
    if not np.any(given.error):
        return [value]
    if value.dtype == BOOL.numpy:
        return [value, value ^ (given.error > 0)]
    error = given.error if value.dtype.kind == "f" else np.minimum(np.ceil(given.error), 127).astype(value.dtype)
    return [value - error, value + error]


def _carried(function: Callable[..., Any], args: Sequence[Bounded]) -> Bounded:
    """The function's value, and how far it moves when each argument is at either end of its error."""
    value = np.asarray(function(*(np.asarray(arg.value) for arg in args)))
    corners = itertools.product(*map(_extremes, args))
    moves = (_distance(function(*corner), value) for corner in corners)
    return Bounded(value, np.nan_to_num(reduce(np.fmax, moves), posinf=np.inf))


def _viewed(node: Node, values: Any) -> Any:
    if node.op == "transpose":
        return values.transpose(node.detail)
    return np.asarray(values[tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in node.detail)])


def _reduced(node: Node, given: Bounded) -> Bounded:
    name, axes = node.detail
    kind = REDUCTIONS[name]
    if not given.value.size:
        return Bounded(np.asarray(kind.empty or 0, given.value.dtype))
    error = np.broadcast_to(given.error, given.value.shape)
    value, carried = _carried(lambda x: kind.finish(kind.of(x, axes, 0)), [given])
    if kind.gives_position and axes:
        best, margin = (np.take_along_axis(part, value, axes[0]) for part in (given.value, error))
        rivals = _distance(given.value, best) <= np.where(error + margin > 0, error + margin, -1)
        away = np.abs(np.indices(given.value.shape, sparse=True)[axes[0]] - value)
        return Bounded(value, np.where(rivals, away, 0).max(axes, keepdims=True))
    if node.dtype.kind is not Kind.FLOAT or name in ("max", "min"):
        return Bounded(value, carried)
    terms = math.prod(given.value.shape[axis] for axis in axes)
    share = (2 * math.sqrt(terms) + 8 * _STEP_ULPS) * np.finfo(node.dtype.numpy).eps
    if name == "sum":
        return _overflowed(Bounded(value, carried + share * np.abs(given.value).sum(axes, keepdims=True)), node.dtype)
    if name == "exp_sum":  # moving all its terms alike would not move it
        carried = value * np.expm1(2 * error.max(axes, keepdims=True))
    return Bounded(value, carried + share * (1 + np.abs(value)))
