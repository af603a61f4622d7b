"""How far each element of a Program's results may be from the exact one.

It walks the Program in NumPy, with none of the cutting, planning or kernels. Each value comes with the error that it
may have: a product's slack, carried through what follows, and each step's own rounding.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import DType, Kind
from tilemm.ir.graph import Node, Program, sources, without_views
from tilemm.ir.ops import OPS
from tilemm.ir.primitives import (
    Array,
    Combine,
    Convert,
    Dispatch,
    Grouped,
    Pointwise,
    Product,
    Reduce,
    Reshape,
    Scatter,
    Sorted,
    Take,
    Top,
    Zeros,
)
from tilemm.ir.reductions import REDUCTIONS
from tilemm.testing import accuracy, bounds
from tilemm.testing.bounds import Bounded
from tilemm.testing.sampling import Sample

_APPROXIMATE = 2.0**-12  # the error of an op's fast form


class Allowance:
    def __init__(
        self, program: Program, sample: Sample, given: Mapping[int, Any], precision: str | None, has_range: bool = True
    ) -> None:
        """`given` has the values of the arrays and the numbers. With `has_range`, floats overflow as their types do."""
        self._arguments = program, sample, given, precision
        self._nodes, self._sample, self._precision, self._has_range = program.nodes, sample, precision, has_range
        self._short = any(program.nodes[result].dtype.is_short_float for result in program.results)
        self._read = {arg for node in program.nodes for arg in node.reads}
        self._overflows = False
        self._values = {position: Bounded(value) for position, value in given.items()}
        for position in sorted(sources(program.nodes, program.results) - set(given)):
            (value, error), shape = self._evaluate(position, program.nodes[position]), sample.shape(position)
            error = np.where(np.isnan(error), np.where(np.isfinite(value), np.inf, 0), error)
            self._values[position] = Bounded(np.broadcast_to(value, shape), np.broadcast_to(error, shape))

    def around(self, position: int, exact: Any) -> Bounded:
        """The expected value is `exact`, but where an overflow that float64 does not have changes it."""
        value, error = self._values[position]
        if np.shape(exact) != value.shape:
            raise ShapeError(f"The plain function gives the shape {np.shape(exact)}, and tilemm {value.shape}.")
        exact = np.asarray(exact)
        if self._overflows:
            exact = np.where(value != self._without_range._values[position].value, value, exact)
        return Bounded(exact, error)

    @cached_property
    def _without_range(self) -> Allowance:
        return Allowance(*self._arguments, has_range=False)

    def _in_range(self, given: Bounded, dtype: DType) -> Bounded:
        if not self._has_range or dtype.kind is not Kind.FLOAT:
            return given
        limited = bounds.overflowed(given, dtype)
        self._overflows |= bool((np.isinf(limited.value) & np.isfinite(given.value)).any())
        return limited

    def _converted(self, given: Bounded, dtype: DType) -> Bounded:
        return self._in_range(bounds.converted(given, dtype), dtype)

    def _evaluate(self, position: int, node: Node) -> Bounded:
        op, args = node.op, [self._values[arg] for arg in node.reads]
        if isinstance(op, Product):
            return self._product(node, op, *args)
        if isinstance(op, Reduce):
            terms = self._converted(args[0], REDUCTIONS[op.kind].value_type(self._type(node)))
            return self._in_range(bounds.reduced(op, node.dtype, terms), node.dtype)
        if isinstance(op, Convert):
            # A result is allowed its rounding by the comparison itself.
            if position not in self._read:
                return bounds.converted(args[0], node.dtype, rounds=False)
            return self._converted(args[0], node.dtype)
        if isinstance(op, Pointwise):
            return self._pointwise(node, op.function, args)
        shape = self._sample.shape(position)
        if isinstance(op, Zeros):
            return Bounded(np.zeros(shape, np.float64 if node.dtype.kind is Kind.FLOAT else node.dtype.numpy))
        if isinstance(op, Reshape):
            return Bounded(*(np.broadcast_to(part, args[0].value.shape).reshape(shape) for part in args[0]))
        if isinstance(op, Take):
            return bounds.taken(op, *args)
        if isinstance(op, Top):
            return bounds.ranked(op, args[0], gives_values=len(node.args) > 1)
        if isinstance(op, Sorted):
            return Bounded(op.numpy(args[0].value, np.empty(self._sample.shape(node.args[1]))))
        if isinstance(op, Dispatch | Combine):
            values, error, sizes = (
                op.numpy(np.broadcast_to(part, args[0].value.shape), args[1].value, None)
                for part in (*args[0], np.abs(args[0].value))
            )
            if node.dtype.kind is Kind.FLOAT:
                error = error + (args[1].value.shape[1] - 1) * accuracy.ulp(sizes, node.dtype.compute.numpy)
            return self._in_range(Bounded(values, error), node.dtype.compute)
        if isinstance(op, Scatter):
            return self._in_range(bounds.scattered(op, node.dtype, args[0], args[1], shape[-2]), node.dtype.compute)
        # All others only move values, and so move their errors alike.
        moved = [
            op.numpy(*(np.broadcast_to(self._part(node, arg, part), self._sample.shape(arg)) for arg in node.args))
            for part in range(2)
        ]
        return Bounded(moved[0], moved[1] if node.reads else 0.0)

    def _part(self, node: Node, arg: int, part: int) -> Any:
        return self._values[arg][part] if arg in node.reads else 0

    def _pointwise(self, node: Node, function: str, args: list[Bounded]) -> Bounded:
        op = OPS[function]
        types, _ = op.types([(self._nodes[arg].dtype, self._nodes[arg].ndim) for arg in node.args])
        operands = [self._converted(arg, dtype.compute) for arg, dtype in zip(args, types, strict=True)]
        if len(set(node.args)) == 1:  # as in x != x, both have the same error
            value, error = bounds.carried(lambda x: op.numpy(*[x] * len(operands)), operands[:1])
        else:
            value, error = bounds.carried(op.numpy, operands)
        error = np.fmax(error, bounds.between_the_ends(function, operands, distinct=len(set(node.args)) > 1))
        if node.dtype.kind is not Kind.FLOAT:
            return Bounded(np.asarray(value, node.dtype.numpy), np.where(self._is_the_only_extreme(node), 0, error))
        own = bounds.STEP_ULPS * accuracy.ulp(value, node.dtype.compute.numpy)
        if op.cuda_fast and self._short:
            own += _APPROXIMATE * np.nan_to_num(np.abs(value), posinf=0)
        return self._in_range(Bounded(value, error + own), node.dtype.compute)

    def _is_the_only_extreme(self, node: Node) -> Any:
        """In `z == z.max()`, a value with no rival is the maximum whatever its error. `argmax` of all axes needs it."""
        extreme = self._nodes[node.args[-1]]
        axes: tuple[int, ...] = ()
        while node.op == Pointwise("equal") and isinstance(extreme.op, Reduce) and extreme.op.kind in ("max", "min"):
            axes += extreme.op.axes
            if extreme.args[0] == node.args[0]:
                values, best = (self._values[arg] for arg in node.args)
                rivals = bounds.distance(values.value, best.value) < values.error + best.error
                return rivals.sum(axes, keepdims=True) <= 1
            extreme = self._nodes[extreme.args[0]]
        return False

    def _type(self, node: Node) -> DType:
        return self._nodes[node.args[0]].dtype

    def _product(self, node: Node, op: Product, *operands: Bounded) -> Bounded:
        def stored(arg: int, operand: Bounded) -> Bounded:
            source = self._nodes[without_views(self._nodes, arg)]
            return operand if isinstance(source.op, Array) else self._converted(operand, source.dtype)

        a, b = map(stored, node.args[:2], operands)
        groups = [operand.value for operand in operands[2:]]

        def times(left: Any, right: Any) -> Any:
            return op.numpy(left, right, *groups)

        sizes = [np.abs(operand.value.astype(np.float64)) for operand in (a, b)]
        error = 0.0
        if np.any(a.error) or np.any(b.error):
            a_error, b_error = (np.broadcast_to(x.error, x.value.shape) for x in (a, b))
            error = times(a_error, sizes[1] + b_error) + times(sizes[0], b_error)
        if node.dtype.kind is Kind.INTEGER:
            return Bounded(times(a.value.astype(node.dtype.numpy), b.value.astype(node.dtype.numpy)), error)
        slack_of = partial(accuracy.slack, dtype=self._type(node).numpy, precision=op.precision or self._precision)
        slack = op.in_groups(slack_of, *sizes, *groups) if isinstance(op, Grouped) else slack_of(*sizes)
        return self._in_range(Bounded(times(a.value, b.value), error + slack), node.dtype.compute)
