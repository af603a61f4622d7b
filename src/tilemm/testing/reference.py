"""Checks any fused function against float64, or exact integers, on the CPU.

It interprets the traced Program in NumPy, with none of the cutting, planning or kernels that are under test. Each value
comes with the error that it may have: a product's slack, carried through what follows, and each step's own rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.ir.dtypes import DType, Kind
from tilemm.ir.graph import Node, sources, without_views
from tilemm.ir.ops import OPS
from tilemm.ir.reductions import REDUCTIONS
from tilemm.runtime.binding import Binder
from tilemm.testing import accuracy, bounds
from tilemm.testing.bounds import Bounded
from tilemm.testing.sampling import Sample

_APPROXIMATE = 2.0**-12  # the error of an op's fast form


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
            found.append(
                accuracy.compare(self._sample.of(position, got), bounds.saturated(value, expected.dtype), error)
            )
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
                return bounds.reduced(
                    node, bounds.converted(first, REDUCTIONS[node.detail[0]].value_type(self._type(node)))
                )
            case "transpose" | "index":
                return Bounded(*(_viewed(node, np.broadcast_to(part, first.value.shape)) for part in first))
            case "astype":
                # A result is allowed its rounding by the comparison itself.
                return bounds.converted(first, node.dtype, rounds=position in self._read)
            case "like" | "detach":
                return first
        op = OPS[node.op]
        types, _ = op.types([(self._nodes[arg].dtype, self._nodes[arg].ndim) for arg in node.args])
        operands = [bounds.converted(arg, dtype.compute) for arg, dtype in zip((first, *rest), types, strict=True)]
        if len(set(node.args)) == 1:  # as in x != x, both have the same error
            value, error = bounds.carried(lambda x: op.numpy(*[x] * len(operands)), operands[:1])
        else:
            value, error = bounds.carried(op.numpy, operands)
        error = np.fmax(error, bounds.between_the_ends(node, operands))
        if node.dtype.kind is not Kind.FLOAT:
            value = np.asarray(value, node.dtype.numpy)
            return Bounded(value, np.where(self._is_the_only_extreme(node), 0, error))
        own = bounds.STEP_ULPS * accuracy.ulp(value, node.dtype.compute.numpy)
        if op.cuda_fast and self._short:
            own += _APPROXIMATE * np.nan_to_num(np.abs(value), posinf=0)
        return bounds.overflowed(Bounded(value, error + own), node.dtype.compute)

    def _is_the_only_extreme(self, node: Node) -> Any:
        """In `z == z.max()`, a value with no rival is the maximum whatever its error. `argmax` of all axes needs it."""
        extreme = self._nodes[node.args[-1]]
        axes: tuple[int, ...] = ()
        while node.op == "equal" and extreme.op == "reduce" and extreme.detail[0] in ("max", "min"):
            axes += extreme.detail[1]
            if extreme.args[0] == node.args[0]:
                values, best = (self._values[arg] for arg in node.args)
                return (bounds.distance(values.value, best.value) < values.error + best.error).sum(
                    axes, keepdims=True
                ) <= 1
            extreme = self._nodes[extreme.args[0]]
        return False

    def _type(self, node: Node) -> DType:
        return self._nodes[node.args[0]].dtype

    def _product(self, node: Node, *operands: Bounded) -> Bounded:
        def stored(arg: int, operand: Bounded) -> Bounded:
            source = self._nodes[without_views(self._nodes, arg)]
            return operand if source.op == "array" else bounds.converted(operand, source.dtype)

        a, b = map(stored, node.args, operands)
        sizes = [np.abs(operand.value.astype(np.float64)) for operand in (a, b)]
        error = 0.0
        if np.any(a.error) or np.any(b.error):
            a_error, b_error = (np.broadcast_to(x.error, x.value.shape) for x in (a, b))
            error = a_error @ (sizes[1] + b_error) + sizes[0] @ b_error
        if node.dtype.kind is Kind.INTEGER:
            return Bounded(a.value.astype(node.dtype.numpy) @ b.value.astype(node.dtype.numpy), error)
        slack = accuracy.slack(sizes[0], sizes[1], self._type(node).numpy, node.precision or self._precision)
        return bounds.overflowed(Bounded(a.value @ b.value, error + slack), node.dtype.compute)


def _wide(values: Any) -> Any:
    return values if values.dtype.kind in "biu" else values.astype(np.float64)


def _viewed(node: Node, values: Any) -> Any:
    if node.op == "transpose":
        return values.transpose(node.detail)
    return np.asarray(values[tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in node.detail)])
