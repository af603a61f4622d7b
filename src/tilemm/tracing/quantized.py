"""A quantised array in a trace. It comes and goes as its parts, and inside it is one stand-in, for a Dequantize."""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import DTypeError, OptionError
from tilemm.ir.builder import Builder
from tilemm.ir.dtypes import ARRAY_TYPES, BFLOAT16, DType, Kind, ResultTypes
from tilemm.ir.formats import Block
from tilemm.ir.primitives import Convert
from tilemm.ir.primitives.quantized import WEIGHT_TYPES, Dequantize
from tilemm.ir.quantized import InParts, dequantize_beneath, in_parts, passes_values_on
from tilemm.ir.values import ArrayValue
from tilemm.tracing.pytree import Packed, leaves, substituted

ATTRIBUTES = ("dequantize", "format", "nbytes")  # that a stand-in has only if it is quantised
_FLAGS = ("is_odd", "has_zeros", "has_places")


def text_of(op: Dequantize) -> str:
    """Text selects a trace in every library, where ints would be run-time numbers. It is never stored."""
    flags = (flag for flag in _FLAGS if getattr(op, flag))
    return " ".join([op.format, block_text(op.block), op.original, *flags])


def op_of(text: str) -> Dequantize:
    """Dynamo can read this."""
    format, block, original, *flags = text.split()
    return Dequantize(format, block_of(block), original, *[flag in flags for flag in _FLAGS])


def block_text(block: Block) -> str:
    return f"{block[0] or 0}x{block[1] or 0}"


def block_of(text: str) -> Block:
    rows, columns = text.split("x")
    return int(rows) or None, int(columns) or None


def is_quantized(value: object) -> bool:
    return isinstance(value, ArrayValue) and dequantize_beneath(value.scope.nodes, value._node) is not None


def attribute(value: Any, name: str) -> Any:
    op, found = dequantize_beneath(value.scope.nodes, value.node), in_parts(value)
    assert op
    if name == "dequantize":
        return lambda **options: value.sibling(Convert(), value, name=f"{value.label}.dequantize()")
    if name == "format":
        return op.format
    if not found:
        raise AttributeError(name)
    return sum(math.prod(part.shape) * part.type_.size for part in found.parts.values())


# ---- Into and out of a function


def joined(arguments: Any) -> Any:
    """With one stand-in for each quantised array."""
    if not any(isinstance(leaf, Packed) for leaf in leaves(arguments, opens_packed=False)):
        return arguments  # the very same lists, which the function may change
    return substituted(arguments, lambda leaf: _whole(leaf) if isinstance(leaf, Packed) else leaf, opens_packed=False)


def _whole(packed: Packed) -> Any:
    op, parts = op_of(packed._text), packed._parts
    if not all(isinstance(part, ArrayValue) for part in parts.values()):
        return packed  # captured from outside, which its first use will say
    name, dtype = parts["codes"].label.removesuffix(".codes"), ARRAY_TYPES[op.original]
    for own, part in parts.items():
        if part.type_ not in op.part_types[own] or part.ndim != parts["codes"].ndim or part.ndim < 2:
            raise DTypeError(
                f"{name} is {op.format}, but its {own} are {part.type_} of shape {part.sizes}. Something has converted "
                "or reshaped the arrays inside it, such as a map over a tree. Leave quantised arrays out of that."
            )
    return InParts(op, parts, packed._is_transposed).whole(dtype, name)


def taken_apart(result: Any, types: ResultTypes = None) -> Any:
    """A function's result, with each quantised array in parts. `types` are those that the call asks for."""

    def packed(leaf: Any) -> Any:
        found = in_parts(leaf) if is_quantized(leaf) else None
        return Packed.users_class(text_of(found.op), found.parts, found.is_transposed) if found else leaf

    result = substituted(result, packed)
    parts = {id(part) for one in leaves(result, opens_packed=False) if isinstance(one, Packed) for part in leaves(one)}
    for number, leaf in enumerate(leaves(result)):
        asked = types[number : number + 1] if isinstance(types, tuple) else (types,)
        if id(leaf) in parts and not set(asked) <= {None, leaf.type_}:
            raise OptionError(
                "The function returns a quantised array, whose types are its format's. "
                "Omit out and out_dtype, or return its .dequantize()."
            )
    return result


# ---- Products


def product_operands(scope: Builder, a: int, b: int) -> tuple[int, int]:
    """A quantised operand takes the other's type. Two of them, or one and an 8-bit float, meet in bfloat16."""
    plain = [operand for operand in (a, b) if not dequantize_beneath(scope.nodes, operand)]
    if len(plain) == 2:
        return a, b
    dtype = BFLOAT16
    for other in (scope.nodes[operand] for operand in plain):
        if other.dtype.kind is not Kind.FLOAT or other.dtype.is_number:
            raise DTypeError(
                f"{other.name} is {other.dtype}, but a quantised array can only be multiplied by an array of floats. "
                "Convert it with .astype(), or quantise it too."
            )
        dtype = other.dtype if other.dtype in WEIGHT_TYPES else BFLOAT16
    return in_type(scope, a, dtype), in_type(scope, b, dtype)


def in_type(scope: Builder, operand: int, dtype: DType) -> int:
    """A conversion, after which a quantised array is still known to be one."""
    node = scope.nodes[operand]
    if node.dtype is dtype:
        return operand
    if not dequantize_beneath(scope.nodes, operand):
        return scope.convert(operand, dtype)
    first = in_type(scope, node.args[0], dtype) if passes_values_on(node) else node.args[0]
    return scope.add(node.op, (first, *node.args[1:]), dtype, node.name)
