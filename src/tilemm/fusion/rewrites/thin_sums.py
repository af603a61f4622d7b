"""Identities for sums over squares (fusion/squares.py), which spare them a trip through memory.

A product with a vector or a few columns is a sum along rows for each, so the square is never rounded. A sum over a
short axis, such as that of the coordinates in `(x[:, None] - y) ** 2`, is pointwise maths. And a reduction over several
axes takes the first one last, so that there are independent rows to run in windows.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

from tilemm.fusion import squares
from tilemm.fusion.pairings import MERGES
from tilemm.fusion.rewrites.sized import SizedIdentity, Uses, along, args_of, follows_a_product, node_of, place_along
from tilemm.ir.dtypes import Kind
from tilemm.ir.graph import pointwise_sources, without_views
from tilemm.ir.primitives import Assemble, Matmul, Product, Reduce

_MOST_COLUMNS = 4
_SHORTEST_SUM = 512
_MOST_TERMS = 8  # each is an input of the kernel, for each array
_ELEMENTS_A_PARTIAL = 1024  # at the least, where a product's whole tile is reduced


def for_squares_above(most: int) -> list[SizedIdentity]:
    return [partial(identity, most) for identity in (_write_out_short_sums, _multiply_by_rows, _reduce_rows_first)]


def _write_out_short_sums(most: int, value: Any, uses: Uses) -> Any:
    op, size = node_of(value).op, math.prod(value.sizes)
    if not isinstance(op, Reduce) or op.kind not in MERGES or len(op.axes) != 1:
        return None
    x, (axis,) = args_of(value)[0], op.axes
    if size <= max(most, _SHORTEST_SUM**2) or not 1 < x.sizes[axis] <= _MOST_TERMS or x.type_.kind is not Kind.FLOAT:
        return None
    if follows_a_product(x):
        return None
    terms = (along(x, axis, slice(at, at + 1)).retyped(value.type_) for at in range(x.sizes[axis]))
    return reduce(getattr(x.ops, MERGES[op.kind]), terms)


def _multiply_by_rows(most: int, value: Any, uses: Uses) -> Any:
    if not isinstance(node_of(value).op, Matmul) or value.type_.kind is not Kind.FLOAT:
        return None
    a, b = args_of(value)
    if math.prod(a.sizes) >= math.prod(b.sizes):
        return _by_rows(most, a, b, value, uses, -1)
    return _by_rows(most, b.mT, a.mT if a.ndim > 1 else a, value, uses, -2) if b.ndim > 1 else None


def _by_rows(most: int, square: Any, thin: Any, product: Any, uses: Uses, axis: int) -> Any:
    """`square @ thin`, with thin's columns along this axis of the product."""
    size, wide = math.prod(square.sizes), product.type_.compute
    columns = thin.sizes[-1] if thin.ndim > 1 else 1
    if size <= most or square.ndim < 2 or square.sizes[-1] < _SHORTEST_SUM or not 0 < columns <= _MOST_COLUMNS:
        return None
    stored = square.scope.wrap(without_views(square.scope.nodes, square.node))
    if square.type_.size == 1 or (not uses.only_one(stored) and size * wide.size <= squares.CHUNK_BYTES):
        return None  # several products share a square that is small enough to keep

    def summed(vector: Any) -> Any:
        terms = square.retyped(wide) * vector.retyped(wide)
        return terms.reduced("sum", (terms.ndim - 1,))[..., 0].retyped(product.type_)

    if thin.ndim == 1:
        return summed(thin)
    sums = [summed(thin[..., None, :, column]) for column in range(columns)]
    if columns == 1:
        return sums[0][..., None] if axis == -1 else sums[0][..., None, :]
    places = tuple(place_along(product.ndim, product.ndim + axis, column) for column in range(columns))
    return product.sibling(Assemble(places), product, *sums)


def _reduce_rows_first(most: int, value: Any, uses: Uses) -> Any:
    op = node_of(value).op
    if not isinstance(op, Reduce) or op.kind not in (*MERGES, "logsumexp") or math.prod(value.sizes) > 1:
        return None
    x, scope = args_of(value)[0], value.scope
    axes, size = [axis for axis in op.axes if x.sizes[axis] > 1], math.prod(x.sizes)
    if len(axes) < 2 or size <= most or size * value.type_.size <= squares.CHUNK_BYTES:
        return None
    sums = (p for p in pointwise_sources(scope.nodes, [x.node]) if scope.nodes[p].op.sums)
    reads_a_square = any(not isinstance(scope.nodes[p].op, Product) and math.prod(scope.shapes[p]) > most for p in sums)
    if not reads_a_square and len(axes) == 2 and size * value.type_.size <= _ELEMENTS_A_PARTIAL * squares.CHUNK_BYTES:
        return None
    return x.reduced(op.kind, tuple(axes[1:])).reduced(op.kind, (axes[0],))
