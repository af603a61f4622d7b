"""Products of operands that no kernel takes as they are: those of two types, bools, and most unsigned integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilemm.ir.dtypes import (
    BOOL,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
    Kind,
    are_multiplied_as_they_are,
)
from tilemm.ir.graph import sources
from tilemm.ir.primitives import Product, Reduce, Transpose

# A sum that wraps has the same bits with a sign or without. Bools are counted, and K is too small for that to wrap.
MULTIPLIED_AS = {BOOL: UINT8, INT16: INT16, UINT16: INT16, UINT32: INT32, UINT64: INT64}


def promoted(scope: Any, a: int, b: int) -> tuple[int, int]:
    """As the arrays' library would. Where it refuses, they stay as they are, for the product to refuse."""
    left, right = scope.nodes[a].dtype, scope.nodes[b].dtype
    if left.is_number or right.is_number or are_multiplied_as_they_are(left, right):
        return a, b
    are_bytes = _may_be_bytes(scope, a) and _may_be_bytes(scope, b)
    common = INT32 if are_bytes else scope.dialect.common_operand_type(left, right)
    return (a, b) if common is None else (_converted(scope, a, common), _converted(scope, b, common))


def product_in_another_type(scope: Any, multiply: Callable[..., int], a: int, b: int, result: DType | None) -> int:
    """It has the operands' type, as in NumPy, unless it is on its way to a wider integer `result`."""
    own = scope.nodes[a].dtype
    wanted = result if result and own.kind is result.kind is Kind.INTEGER and result.size > own.size else own
    operand_type = MULTIPLIED_AS[own]
    if wanted is not own and own is not INT16:  # then the sign matters
        operand_type = INT32 if own is UINT16 else INT64
    a, b = _converted(scope, a, operand_type), _converted(scope, b, operand_type)
    return int(scope.convert(multiply(a, b, INT64 if wanted.size == INT64.size else None), wanted))


def may_be(scope: Any, operand: int, short: DType) -> bool:
    """Whether it can have this short float type to the library. A reduction of one is float32 only here."""
    nodes = scope.nodes
    if nodes[operand].dtype is not FLOAT32 or not short.is_short_float:
        return nodes[operand].dtype is short
    behind = (nodes[position] for position in sources(nodes, [operand]))
    return any(isinstance(node.op, Reduce) and nodes[node.args[0]].dtype is short for node in behind)


def _may_be_bytes(scope: Any, operand: int) -> bool:
    """To the library. A product of 8-bit integers is int32 only here, so `a @ b @ c` mixes nothing."""
    nodes = scope.nodes
    if nodes[operand].dtype is not INT32:
        return nodes[operand].dtype in (INT8, UINT8)
    behind = (nodes[position] for position in sources(nodes, [operand]))
    return any(isinstance(node.op, Product) and nodes[node.args[0]].dtype in (INT8, UINT8) for node in behind)


def _converted(scope: Any, operand: int, dtype: DType) -> int:
    """Beneath any transposes, where the copy reads along the array's own rows."""
    node = scope.nodes[operand]
    if node.dtype is dtype:
        return operand
    if isinstance(node.op, Transpose):
        return int(scope.add(node.op, (_converted(scope, node.args[0], dtype),), dtype, node.name))
    return int(scope.convert(operand, dtype))
