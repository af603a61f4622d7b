"""The scope in which a user's function is traced: its limits, and the modes that its products follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilemm.errors import TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, Kind
from tilemm.ir.graph import MAX_OPERATIONS, without_views
from tilemm.ir.primitives import Array, Convert, Input, Literal, Size
from tilemm.ir.rules import Primitive
from tilemm.ir.values import Scope
from tilemm.tracing.stand_ins import ArrayStandIn, NumberStandIn

_MAX_NODES = 4 * MAX_OPERATIONS  # with those that count as no operation


class TracingScope(Scope):
    def __init__(self, autocast: DType | None = None) -> None:
        """Under `autocast`, float operands are rounded to that type, and a float32 vector does not widen it."""
        super().__init__()
        self.precision: str | None = None  # of the fused function that is being inlined
        self._autocast = autocast
        self._operations = 0

    def wrap(self, node: int) -> Any:
        return NumberStandIn(self, node) if node in self.values else ArrayStandIn(self, node)

    def add(self, op: Primitive, args: tuple[int, ...], dtype: DType, name: str = "") -> int:
        known = len(self.nodes)
        position = super().add(op, args, dtype, name)
        if position == known and not isinstance(op, Input | Literal | Size | Convert):
            self._operations += 1
        if self._operations > MAX_OPERATIONS or len(self.nodes) > _MAX_NODES:
            raise TraceError(
                f"{user_place()}: a fused function can have {MAX_OPERATIONS} operations. Split it into several."
            )
        return position

    def pointwise_type(self, function: str, args: Sequence[int]) -> DType:
        dtype = super().pointwise_type(function, args)
        if self._autocast and dtype is FLOAT32:
            types = {self.nodes[arg].dtype for arg in args if not self._is_vector_argument(arg)}
            if {t for t in types if t.kind is Kind.FLOAT and not t.is_number} == {self._autocast}:
                return self._autocast
        return dtype

    def matmul(self, a: int, b: int, result: DType | None = None, precision: str | None = None) -> int:
        a, b = self._autocast_operand(a), self._autocast_operand(b)
        return super().matmul(a, b, result, self.precision if self.nodes[a].dtype is FLOAT32 else None)

    def _is_vector_argument(self, value: int) -> bool:
        source = self.nodes[without_views(self.nodes, value)]
        return isinstance(source.op, Array) and source.ndim == 1 and source.dtype is FLOAT32

    def _autocast_operand(self, operand: int) -> int:
        """The conversion goes beneath any views, where it reads along the array's own rows."""
        node, dtype = self.nodes[operand], self._autocast
        if dtype is None or dtype is node.dtype or node.dtype not in (FLOAT16, BFLOAT16, FLOAT32):
            return operand
        if node.op.is_view:
            return self.add(node.op, (self._autocast_operand(node.args[0]), *node.args[1:]), dtype, node.name)
        return self.add(Convert(autocast=True), (operand,), dtype)
