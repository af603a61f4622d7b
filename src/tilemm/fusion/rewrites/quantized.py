"""A Dequantize is pointwise maths, in which each element finds its code and its scale by its position.

So a product reads it as it does any computed operand: from a workspace, into which it is expanded first. Only the rows
and the matrices that are used are expanded, and a large operand of a single product is expanded in chunks.
"""

from __future__ import annotations

import math
from typing import Any

from tilemm.fusion import chunks
from tilemm.fusion.rewrites.sized import Uses, args_of, is_chunked, node_of, remade
from tilemm.ir.codes import Code, Integer
from tilemm.ir.dtypes import ARRAY_TYPES, FLOAT32, INT32, UINT8
from tilemm.ir.primitives import Convert, Index, Matmul, Take, Transpose
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.quantized import in_parts


def select_parts(value: Any, uses: Uses) -> Any:
    """Some rows or matrices of a quantised array are the quantised array of those of its parts."""
    found = in_parts(value) if isinstance(node_of(value).op, Index) else None
    return found.whole(value.type_, value.label) if found else None


def expand_in_chunks(value: Any, uses: Uses) -> Any:
    """Chunks serve one operand of a product. They cost it its fused epilogue, so a small operand is left whole."""
    args = args_of(value)
    if not isinstance(node_of(value).op, Matmul) or args[0].node == args[1].node:
        return None
    if any(map(is_chunked, args)):
        return None
    smallest_chunk = min(chunks.SMALLEST_BYTES, chunks.LARGEST_BYTES)
    for side in sorted((0, 1), key=lambda side: -math.prod(args[side].sizes)):
        is_large = math.prod(args[side].sizes) * args[side].type_.size > smallest_chunk
        if is_large and (chunked := _chunked(args[side], uses)) is not None:
            return remade(value, *(chunked if number == side else arg for number, arg in enumerate(args)))
    return None


def _chunked(operand: Any, uses: Uses) -> Any:
    op = node_of(operand).op
    if not uses.only_one(operand):
        return None
    if isinstance(op, Transpose):
        inner = _chunked(args_of(operand)[0], uses)
        return None if inner is None else inner.derived(op)
    return operand.sibling(Convert(chunked=True), _elements(operand, op)) if isinstance(op, Dequantize) else None


def expand_whole(value: Any, uses: Uses) -> Any:
    op = node_of(value).op
    return value.sibling(Convert(), _elements(value, op), name=value.label) if isinstance(op, Dequantize) else None


def _elements(value: Any, op: Dequantize) -> Any:
    """All but the last rounding."""
    parts, code, scale_code = op.named(args_of(value)), op.entry.code, op.entry.scale_code
    rows, columns = value.ndim - 2, value.ndim - 1
    n, k = (value.scope.positions(value.sizes[axis], axis, value.ndim).converted(INT32) for axis in (rows, columns))
    k = parts.get("places", k)

    def of_each_element(of_each_block: Any) -> Any:
        for axis, position, size in zip((rows, columns), (n, k), op.block, strict=True):
            if size is not None and (axis, size) != (rows, 1):
                of_each_block = _taken(of_each_block, position // size, axis)
        return of_each_block

    codes = parts["codes"]
    if code.per_byte == 2:
        both = _taken(codes, k >> 1, columns)  # the even k has the low bits
        codes = (both >> ((k & 1) * code.bits).converted(UINT8)) & (2**code.bits - 1)
    elif op.has_places:
        codes = _taken(codes, k, columns)
    values = _decoded(code, codes)
    if op.has_zeros:
        values = values - code.decoded(of_each_element(parts["zeros"]))
    scales = scale_code.decoded(parts["scales"]) if scale_code else parts["scales"]
    exact = values * (of_each_element(scales).converted(FLOAT32) * parts.get("row_scales", 1))
    original = ARRAY_TYPES[op.original]
    return exact if original is value.type_ else exact.converted(original)


def _decoded(code: Code, codes: Any) -> Any:
    """A table of all the codes is made once, since a look-up costs less than most decoding."""
    if isinstance(code, Integer):
        return code.decoded(codes)
    last = codes.ndim - 1
    return _taken(code.decoded(codes.scope.positions(2**code.bits, last, codes.ndim)), codes, last)


def _taken(table: Any, indices: Any, axis: int) -> Any:
    return table.sibling(Take(axis), table, indices)
