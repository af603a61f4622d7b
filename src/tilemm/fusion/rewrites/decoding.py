"""A product that sums along a quantised operand's K reads its codes and scales, and decodes them in registers.

The other operand must have 16 bits, or else both must be float8. The blocks must line up with a kernel's k-blocks.
quantized.py expands every other quantised array.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilemm.fusion.codings import is_block_scaled
from tilemm.fusion.rewrites.sized import Uses, args_of, is_chunked, node_of, remade
from tilemm.ir.dtypes import FLOAT32, INT32
from tilemm.ir.primitives import GroupedMatmul, Matmul, Scatter, Take
from tilemm.ir.primitives.quantized import Coded
from tilemm.ir.quantized import InParts, in_parts

_STEP = 16  # the k of one instruction of the tensor cores
_DEEPEST_K_BLOCK = 256


def decode_in_products(value: Any, uses: Uses) -> Any:
    args = args_of(value)
    if not isinstance(node_of(value).op, Matmul | GroupedMatmul) or args[0].type_.size != 2 or 0 in value.sizes:
        return None
    if any(map(is_chunked, args)):
        return None  # a chunk could start anywhere along K
    found = {side: parts for side in (0, 1) if (parts := _decodable(args[side], side))}
    if len(found) == 2 and all(is_block_scaled(parts.op) for parts in found.values()):
        for side, parts in found.items():
            scales = parts.parts["scales"]
            wide = scales if scales.type_ is FLOAT32 else scales.converted(FLOAT32)
            args[side] = _coded(parts._replace(parts=parts.parts | {"scales": wide}), args[side])
        return remade(value, *args)
    if isinstance(node_of(value).op, GroupedMatmul):  # only its matrices, which are B
        found = {side: parts for side, parts in found.items() if side and not parts.op.has_places}
    if not found:
        return None
    side = max(found, key=lambda side: math.prod(args[side].sizes))
    parts = found[side]
    if parts.op.has_places:
        parts, args[1 - side] = _in_the_codes_order(parts, args[1 - side], -1 if side else -2)
    args[side] = _coded(parts, args[side])
    return remade(value, *args)


def _decodable(operand: Any, side: int) -> InParts | None:
    parts = in_parts(operand)
    if not parts or parts.is_transposed != bool(side) or operand.sizes[-1 - side] < _STEP:
        return None
    depth = parts.op.block[1] or _DEEPEST_K_BLOCK
    lines_up = depth % _DEEPEST_K_BLOCK == 0 or (_DEEPEST_K_BLOCK % depth == 0 and depth >= _STEP)
    return parts if lines_up and not (parts.op.has_places and operand.ndim > 2) else None


def _coded(parts: InParts, operand: Any) -> Any:
    return parts._replace(op=Coded(parts.op)).whole(operand.type_, operand.label)  # type: ignore[arg-type]


def _in_the_codes_order(parts: InParts, other: Any, axis: int) -> tuple[InParts, Any]:
    """Under activation order it is the other operand that is permuted, with zeros for the codes that no k names."""
    own = dict(parts.parts)
    places, scope, axis = own.pop("places")[0], other.scope, max(0, other.ndim + axis)
    count = parts.op.held_columns(own["codes"].sizes[-1])
    numbers = (scope.positions(places.sizes[0], 0, 2) + 1).converted(INT32)
    sources = numbers.sibling(Scatter(), numbers, places, scope.wrap(scope.literal(count)))[:, 0] - 1
    sources = sources[(*[None] * axis, slice(None), *[None] * (other.ndim - axis - 1))]
    permuted = other.ops.where(sources >= 0, other.sibling(Take(axis), other, sources), False)
    return parts._replace(op=replace(parts.op, has_places=False), parts=own), permuted.converted(other.type_)
