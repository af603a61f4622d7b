"""Finds a Dequantize beneath the views of it, which is how a product's operand is known to be quantised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilemm.ir.dtypes import DType
from tilemm.ir.graph import Node
from tilemm.ir.primitives import CustomGradient, Detach, Index, Transpose
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.subscripts import WHOLE, as_key
from tilemm.ir.values import ArrayValue


class InParts(NamedTuple):
    """A quantised value, with nothing between it and its parts but perhaps a swap of the last two axes."""

    op: Dequantize
    parts: dict[str, Any]
    is_transposed: bool

    def whole(self, dtype: DType, name: str) -> Any:
        scope = self.parts["codes"].scope
        value = scope.wrap(scope.add(self.op, tuple(part.node for part in self.parts.values()), dtype, name))
        return value.derived(Transpose.of_matrices(value.ndim)) if self.is_transposed else value


def passes_values_on(node: Node) -> bool:
    return node.op.is_view or isinstance(node.op, Detach | CustomGradient)


def dequantize_beneath(nodes: Sequence[Node], position: int) -> Dequantize | None:
    while passes_values_on(nodes[position]):
        position = nodes[position].args[0]
    op = nodes[position].op
    return op if isinstance(op, Dequantize) else None


def in_parts(value: ArrayValue) -> InParts | None:
    """Views of the batch, and slices of the rows, move to the parts. None if any other view is in the way."""
    scope = value.scope
    node = scope.nodes[value.node]
    if isinstance(node.op, Dequantize):
        return InParts(node.op, node.op.named(list(map(scope.wrap, node.args))), False)
    if not passes_values_on(node) or not (inner := in_parts(scope.wrap(node.args[0]))):
        return None
    if isinstance(node.op, Transpose):
        return _transposed(inner, node.op.axes)
    if isinstance(node.op, Index):
        return _selected(inner, node.op)
    return None if node.op.is_view else inner


def _transposed(inner: InParts, axes: tuple[int, ...]) -> InParts | None:
    batch, matrix = axes[:-2], tuple(range(len(axes)))[-2:]
    if sorted(axes[-2:]) != list(matrix):
        return None
    if list(batch) != sorted(batch):
        inner = inner._replace(parts={name: x.derived(Transpose(batch + matrix)) for name, x in inner.parts.items()})
    return inner._replace(is_transposed=inner.is_transposed != (axes[-2:] != matrix))


def _selected(inner: InParts, op: Index) -> InParts | None:
    matrix = op.subscripts[-2:]
    rows, columns = matrix[::-1] if inner.is_transposed else matrix
    if not isinstance(rows, tuple) or columns != WHOLE:
        return None
    keys = inner.op.part_keys(as_key(op.subscripts[:-2]), slice(*rows), inner.parts["codes"].shape[-2])
    return inner._replace(parts={name: inner.parts[name][key] for name, key in keys.items()}) if keys else None
