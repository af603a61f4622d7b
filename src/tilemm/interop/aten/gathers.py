"""Reading and writing at indices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import Unsupported, entry, in_type, scaled
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, INT64
from tilemm.ir.values import ArrayValue
from tilemm.tracing import arranging, functions, gathering, indexing, reducing, scanning
from tilemm.tracing.arranging import axis_of

_BAG_MODES = "sum", "mean", "max"  # by torch's numbers for them


def _with_an_axis(x: Any) -> Any:
    return x if x.ndim else x[None]


def _cut_to(x: Any, index: Any, whole_axis: int | None = None) -> Any:
    """torch does not broadcast indices: where they are shorter than x, the rest of x has no part."""
    pairs = list(zip(x.shape, index.shape, strict=False))
    if x.ndim != index.ndim or any(own < size for axis, (own, size) in enumerate(pairs) if axis != whole_axis):
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes} and its indices are {index.sizes}. "
            "They need as many axes, and must not be longer along any but the one that they index."
        )
    key = [slice(None if axis == whole_axis or own == size else size) for axis, (own, size) in enumerate(pairs)]
    return x if all(part.stop is None for part in key) else x[tuple(key)]


@entry("gather")
def gather(x: Any, dim: Any, index: Any, *, sparse_grad: bool) -> Any:
    x, indices = _with_an_axis(x), _with_an_axis(index)
    found = gathering.take_along_axis(_cut_to(x, indices, axis_of(x, dim)), indices, dim)
    return found if index.ndim else found[0]


@entry("take_along_dim")
def take_along(x: Any, index: Any, dim: Any) -> Any:
    if dim is None:
        x, index, dim = x.reshaped([-1]), index.reshaped([-1]), 0
    return gathering.take_along_axis(x, index, dim)


@entry("take")
def take(x: Any, index: Any) -> Any:
    return indexing.take(x.reshaped([-1]), index)


@entry("index_select")
def index_select(x: Any, dim: Any, index: Any) -> Any:
    found = indexing.take(_with_an_axis(x), _with_an_axis(index), dim)
    return found if x.ndim else found[0]


@entry("embedding")
def embedding(table: Any, index: Any, padding: Any, scales_by_frequency: bool, is_sparse: bool) -> Any:
    if scales_by_frequency or is_sparse:
        raise Unsupported("a table's gradient is a dense, plain sum", "Omit scale_grad_by_freq and sparse.")
    rows = indexing.take(table, index)
    return rows if padding < 0 else functions.where(index[..., None] == padding, functions.detach(rows), rows)


@entry("embedding_bag")
def embedding_bag(
    table: Any,
    index: Any,
    offsets: Any,
    scales_by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Any,
    has_last_offset: bool,
    padding: Any = None,
) -> Any:
    """The other three results serve only torch's own backward."""
    if _BAG_MODES[mode] == "max":
        raise Unsupported("a bag can take a sum or a mean, and no max")
    rows = embedding(table, index, -1, scales_by_frequency, is_sparse)
    count = offsets.shape[0] - has_last_offset
    bags = reducing.sum(table.scope.positions(index.shape[0], 0, 2) >= offsets, -1) - 1
    if padding is not None:  # sent past the last bag
        bags = functions.where(index == padding % table.shape[0], count, bags)
    rows = rows if weights is None else rows * weights[:, None]
    sums = gathering.add_along_axis(table.scope.zeros((count, table.shape[1]), table.type_), bags[:, None], rows, 0)
    sizes = gathering.add_along_axis(table.scope.zeros([count], INT64), bags, 1, 0)
    return sums / functions.maximum(sizes, 1)[:, None] if _BAG_MODES[mode] == "mean" else sums, bags, sizes, sizes


@entry("one_hot")
def one_hot(labels: Any, classes: Any) -> Any:
    if classes < 0:
        raise Unsupported("its shape would depend on the labels' values", "Give num_classes.")
    return (labels[..., None] == labels.scope.positions(classes)).converted(INT64)


def _key(indices: Sequence[Any]) -> Any:
    if len(indices) == 1 and indices[0] is not None and indices[0].type_ is BOOL:
        return indices[0]
    return tuple(slice(None) if index is None else index for index in indices)


@entry("index.Tensor", "_unsafe_index.Tensor")
def items(x: Any, indices: Sequence[Any]) -> Any:
    return x[_key(indices)]


@entry("index_put", "_unsafe_index_put")
def with_items(x: Any, indices: Sequence[Any], values: Any, accumulates: bool) -> Any:
    key = _key(indices)
    key = key if isinstance(key, ArrayValue) or indexing.selects_by_value(key) else (*key[:-1], key[-1][None])
    return indexing.with_items(x, key, values, accumulates)


@entry("masked_scatter")
def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x = functions.like(x, mask)
    chosen = arranging.expand(mask, x.shape).reshaped([-1])
    places = scanning.scan(operator.add, chosen.converted(INT64), 0) - 1
    found = indexing.take(source.reshaped([-1]), functions.where(chosen, places, 0))
    return functions.where(mask, found.reshaped(x.shape), x)


def _with_slices(x: Any, dim: Any, index: Any, values: Any, accumulates: bool = False) -> Any:
    key = (slice(None),) * axis_of(_with_an_axis(x), dim) + (_with_an_axis(index),)
    changed = indexing.with_items(_with_an_axis(x), key, values, accumulates)
    return changed if x.ndim else changed[0]


@entry("index_copy", "index_fill")
def index_copy(x: Any, dim: Any, index: Any, values: Any) -> Any:
    return _with_slices(x, dim, index, values)


@entry("index_add")
def index_add(x: Any, dim: Any, index: Any, values: Any, *, alpha: Any) -> Any:
    return _with_slices(x, dim, index, scaled(values, alpha), accumulates=True)


def _scattered(put: Callable[..., Any], x: Any, dim: Any, index: Any, values: Any) -> Any:
    whole, index = arranging.copied(_with_an_axis(x)), _with_an_axis(index)
    if isinstance(values, ArrayValue):
        values = _cut_to(_with_an_axis(values), index)
    part = _cut_to(whole, index, axis_of(whole, dim))
    part.assign(put(part, index, values, dim))
    return whole if x.ndim else whole[0]


@entry("scatter")
def scatter(x: Any, dim: Any, index: Any, values: Any, *, reduce: str | None = None) -> Any:
    if reduce not in (None, "add"):
        raise Unsupported(f"a scatter cannot {reduce}")
    return _scattered(gathering.add_along_axis if reduce else gathering.put_along_axis, x, dim, index, values)


@entry("scatter_add")
def scatter_add(x: Any, dim: Any, index: Any, values: Any) -> Any:
    return _scattered(gathering.add_along_axis, x, dim, index, values)


@entry("scatter_reduce")
def scatter_reduce(x: Any, dim: Any, index: Any, values: Any, reduce: str, *, include_self: bool) -> Any:
    if reduce not in ("sum", "mean"):
        raise Unsupported(f"a scatter can take a sum or a mean, and no {reduce}")
    counts = scatter_add(x.scope.zeros(x.shape, INT64), dim, index, 1)
    sums = scatter_add(x if include_self else functions.where(counts > 0, False, x), dim, index, values)
    if reduce == "sum":
        return sums
    counts = counts + 1 if include_self else functions.maximum(counts, 1)
    return in_type(sums / counts if x.type_.is_inexact else sums // counts, x.type_)
