"""A gather of `f(x)` is `f` of a gather of `x`, for pointwise `f`, so that the table is never computed whole.

One element a row always moves. At a product it becomes a masked sum, which the product's own kernel makes, so
`log_softmax(h @ w)` at the labels needs no second pass. Other gathers move where that saves work.
"""

from __future__ import annotations

import math
from typing import Any

from tilemm.fusion.rewrites.sized import Uses, args_of, beneath_views, node_of, remade
from tilemm.ir.dtypes import BOOL, INT32, INT64, Kind
from tilemm.ir.graph import pointwise_sources
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.primitives import (
    Array,
    Broadcast,
    Convert,
    Detach,
    Literal,
    Pointwise,
    Position,
    Product,
    Reshape,
    Take,
    Zeros,
)
from tilemm.ir.primitives.gathers import is_inside
from tilemm.ir.values import ArrayValue

_PASSES_ON = Pointwise | Convert | Detach | Broadcast


def takes_one_a_row(value: Any) -> bool:
    op, args = node_of(value).op, args_of(value)
    if not isinstance(op, Take):
        return False
    return all(size == (1 if axis == op.axis else args[0].sizes[axis]) for axis, size in enumerate(value.sizes))


def push_single_gathers(value: Any, uses: Uses) -> Any:
    """Ahead of differentiation too, which spares the gradient a sum over the mask."""
    return _pushed(value) if takes_one_a_row(value) else None


def push_gathers(value: Any, uses: Uses) -> Any:
    if not isinstance(node_of(value).op, Take) or takes_one_a_row(value):
        return push_single_gathers(value, uses)
    table, nodes = args_of(value)[0], value.scope.nodes
    behind = [nodes[position].op for position in pointwise_sources(nodes, [table.node])]
    is_smaller = math.prod(value.sizes) <= math.prod(table.sizes) or not any(isinstance(op, Array) for op in behind)
    return _pushed(value) if is_smaller and not any(isinstance(op, Product) for op in behind) else None


def mask_products(value: Any, uses: Uses) -> Any:
    """After the pushes, which leave the index in range."""
    if not takes_one_a_row(value) or not _is_product(args_of(value)[0]) or 0 in args_of(value)[0].sizes:
        return None
    (table, index), axis = args_of(value), axis_taken(value)
    sums = value.ops.where(is_at(index, table, axis), table, 0).reduced("sum", (axis,))
    return sums.retyped(value.type_) if value.type_.kind is Kind.FLOAT else sums.converted(value.type_)


def axis_taken(gather: Any) -> int:
    op = node_of(gather).op
    assert isinstance(op, Take)
    return op.axis


def is_at(index: Any, table: Any, axis: int) -> Any:
    """For an index that is in range, and not negative."""
    positions = table.scope.positions(table.shape[axis], axis, table.ndim)
    return positions.converted(INT32) == index.converted(INT32)


def _is_product(value: ArrayValue) -> bool:
    return isinstance(beneath_views(value).op, Product)


def _pushed(gather: Any) -> Any:
    (table, index), axis, f = args_of(gather), axis_taken(gather), gather.ops
    moves = isinstance(node_of(table).op, _PASSES_ON | Position | Zeros) or keeps_rows(table) or _is_product(table)
    if not moves or 0 in table.sizes or (isinstance(node_of(table).op, Product) and _is_clamped(index, table, axis)):
        return None
    size, index = table.shape[axis], index.converted(INT64)
    inside = is_inside(index, size)
    found = taken(table, f.clamp(f.where(index < 0, index + size, index), 0, size - 1), axis)
    missing = math.nan if gather.type_.is_inexact else False
    return gather.sibling(Broadcast(), f.where(inside, found, missing), gather)


def _is_clamped(index: ArrayValue, table: ArrayValue, axis: int) -> bool:
    """As an earlier push has left it."""
    scope, node = index.scope, beneath_views(index)
    if node.op != Pointwise("clamp"):
        return False
    _, low, high = node.args
    if scope.nodes[low].op != Literal("0") or not scope.nodes[high].dtype.is_number:
        return False
    return Numbers(scope.nodes, scope.shapes, (high,)).fixed.get(high) == table.sizes[axis] - 1


def taken(table: Any, index: Any, axis: int) -> Any:
    """For an int64 index that is in range, and not negative. The result may be broadcast along any axis."""
    scope, from_end, made = table.scope, table.ndim - axis, dict[int, Any]()

    def varies(position: int) -> bool:
        return bool(len(scope.shapes[position]) >= from_end and scope.shapes[position][-from_end] > 1)

    wanted, waiting = {table.node}, [table.node]
    while waiting:
        if varies(position := waiting.pop()) and isinstance(scope.nodes[position].op, _PASSES_ON):
            new = set(scope.nodes[position].reads) - wanted
            waiting += new
            wanted |= new
    for position in sorted(wanted):
        value, node = scope.wrap(position), scope.nodes[position]
        if not varies(position):
            made[position] = value
        elif isinstance(node.op, Broadcast):
            made[position] = remade(value, made[node.args[0]], index)
        elif isinstance(node.op, _PASSES_ON):
            made[position] = remade(value, *(made[arg] for arg in node.args))
        else:
            made[position] = _taken_from_leaf(value, index, axis)
    return made[table.node]


def _taken_from_leaf(value: ArrayValue, index: Any, axis: int) -> Any:
    op, scope, last = node_of(value).op, value.scope, index.ndim - 1
    if isinstance(op, Position) and value.ndim - op.axis == index.ndim - axis:
        return index
    if isinstance(op, Zeros):
        return scope.zeros([1] * index.ndim, value.type_)
    is_row_wise = axis == last and index.sizes == (*value.sizes[:-1], 1)
    if is_row_wise and keeps_rows(value):
        source = args_of(value)[0]
        rows = scope.zeros((*source.shape[:-1], 1), BOOL)
        found = taken(source, index.reshaped(rows.shape), source.ndim - 1)
        return found.sibling(Broadcast(), found, rows).reshaped(index.shape)
    value = value[(None,) * (index.ndim - value.ndim)] if value.ndim < index.ndim else value
    return value.sibling(Take(axis), value, index)


def keeps_rows(value: Any) -> bool:
    """Whether it is a reshape that leaves the last axis alone."""
    source = args_of(value)[0] if isinstance(node_of(value).op, Reshape) else None
    return bool(source is not None and source.ndim and value.ndim and source.shape[-1] == value.shape[-1])
