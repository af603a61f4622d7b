"""Which of a trace's arrays NumPy made from nothing. Those keep NumPy's types, and Python can ask for their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemm.ir.dtypes import COMPLEX128, FLOAT64, INT32, DType, Kind, promote, resolve
from tilemm.ir.graph import sources
from tilemm.ir.ops import OPS, Rule
from tilemm.ir.primitives import Array, Broadcast, Pointwise, Product, Reduce, Upstream
from tilemm.ir.rounding import convert
from tilemm.ir.values import Scope


class MadeArrays:
    def __init__(self, scope: Scope, is_numpy: bool) -> None:
        self._scope, self._is_numpy = scope, is_numpy
        self._from_arguments: set[int] = set()  # the nodes whose values depend on an array argument's
        self._touched: set[int] = set()  # those in which a made array has a part
        self._values: dict[int, Any] = {}

    def __contains__(self, node: int) -> bool:
        return node in self._touched and node not in self._from_arguments

    def depends_on_arguments(self, node: int) -> bool:
        return node in self._from_arguments

    def marked(self, array: Any) -> Any:
        """The same values in a memory of their own, as an array that NumPy has made."""
        if self._is_numpy and array.node not in self._from_arguments:
            self._touched.add(array.node)
        return self._scope.wrap(array.node)

    def note(self, position: int) -> None:
        node = self._scope.nodes[position]
        if isinstance(node.op, Array | Upstream) or not self._from_arguments.isdisjoint(node.reads):
            self._from_arguments.add(position)
        if not node.dtype.is_number and not self._touched.isdisjoint(node.args):
            self._touched.add(position)

    # ---- Types

    def pointwise_arguments(self, function: str, args: tuple[int, ...]) -> tuple[int, ...]:
        """Made arrays, and integers that come from them, widen as in NumPy. So `np.arange(n) / n` is float64."""
        scope, rule = self._scope, OPS[function].rule
        arrays = [arg for arg in args if arg not in scope.values]
        if self._touched.isdisjoint(arrays):
            return args
        if any(arg in self._from_arguments and scope.nodes[arg].dtype.is_inexact for arg in arrays):
            return args
        conditions, operands = (args[:1], args[1:]) if rule is Rule.SELECT else ((), args)
        common = self._common_type(operands)
        is_too_wide_for_float32 = common.kind is Kind.INTEGER and common.size >= INT32.size
        if not (common.real is FLOAT64 or (rule is Rule.FLOAT and is_too_wide_for_float32)):
            return args

        def widest(arg: int) -> DType:
            return COMPLEX128 if scope.nodes[arg].dtype.kind is Kind.COMPLEX else FLOAT64

        if all(arg in scope.values for arg in operands):  # a `where` between two numbers
            return args[0], scope.add(Broadcast(), (args[1], args[0]), widest(args[1])), args[2]
        return *conditions, *(arg if arg in scope.values else scope.convert(arg, widest(arg)) for arg in operands)

    def _common_type(self, args: tuple[int, ...]) -> Any:
        nodes, numbers = self._scope.nodes, self._scope.values
        try:
            common = np.result_type(*(type(numbers[a])(0) if a in numbers else nodes[a].dtype.numpy for a in args))
        except TypeError:  # NumPy has no rule for some of ml_dtypes' types
            return promote([(nodes[arg].dtype, nodes[arg].ndim) for arg in args])
        return resolve(common, "A type")

    # ---- Values

    def value(self, position: int) -> Any:
        """Of a number or a made array. From now on the program holds only for the sizes and numbers in it."""
        scope = self._scope
        if position in scope.values:
            return scope.specialise(position)
        with np.errstate(all="ignore"):
            for node in sorted(sources(scope.nodes, [position]) - self._values.keys() - scope.values.keys()):
                self._values[node] = np.broadcast_to(self._evaluated(node), scope.shapes[node])
        found = convert(self._values[position], scope.nodes[position].dtype).view()
        found.flags.writeable = False  # a write would not reach the trace
        return found if found.ndim else found[()]

    def _evaluated(self, position: int) -> Any:
        scope, node = self._scope, self._scope.nodes[position]
        args = [self._argument(arg, arg in node.reads) for arg in node.args]
        if isinstance(node.op, Pointwise):
            types, _ = OPS[node.op.function].types([(scope.nodes[a].dtype, scope.nodes[a].ndim) for a in node.args])
            args = [convert(np.asarray(arg), dtype.compute) for arg, dtype in zip(args, types, strict=True)]
        elif isinstance(node.op, Product) or (isinstance(node.op, Reduce) and node.op.kind == "sum"):
            args = [convert(arg, node.dtype.compute) for arg in args]
        return convert(convert(np.asarray(node.op.numpy(*args)), node.dtype), node.dtype.compute)

    def _argument(self, node: int, is_read: bool) -> Any:
        scope = self._scope
        if node in scope.values:
            return scope.specialise(node)
        if is_read:
            return self._values[node]
        return np.broadcast_to(False, [scope.specialise(scope.size(node, a)) for a in range(scope.nodes[node].ndim)])
