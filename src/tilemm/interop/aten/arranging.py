"""Views, copies, conversions and joins."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import TABLE, Unsupported, axes_of, entry
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import DType, promote
from tilemm.ir.primitives import Convert
from tilemm.tracing import arranging, functions, gathering, joining, making, spellings
from tilemm.tracing.arranging import along, axis_of, copied

TABLE.update(
    {
        "reshape": arranging.reshape,
        "flatten.using_ints": arranging.flatten,
        "ravel": lambda x: arranging.reshape(x, [-1]),
        "unflatten.int": arranging.unflatten,
        "unsqueeze": arranging.unsqueeze,
        "squeeze": arranging.torch_squeeze,
        "contiguous": arranging.contiguous,
        "repeat": arranging.tile,
        "stack": joining.stack,
        "detach": functions.detach,
        "tril": lambda x, diagonal: making.triangle(x, diagonal, lower=True),
        "triu": lambda x, diagonal: making.triangle(x, diagonal, lower=False),
        **dict.fromkeys(("clone", "lift_fresh_copy"), copied),
        **dict.fromkeys(("alias", "lift_fresh", "resolve_conj", "resolve_neg", "prims::view_of"), lambda x: x[...]),
    }
)


# ---- Conversions


@entry("to.dtype", "to.device", "to.other", "to.dtype_layout", "type_as")
def to(x: Any, dtype: Any = None, copy: bool = False) -> Any:
    converted = x if dtype is None else spellings.converted(x, dtype if hasattr(dtype, "shape") else dtype.name)
    return copied(converted) if copy else converted


@entry("_to_copy", "prims::convert_element_type")
def to_copy(x: Any, dtype: DType | None) -> Any:
    return copied(x) if dtype is None else x.converted(dtype)


@entry("view.dtype")
def reinterpreted(x: Any, dtype: DType) -> Any:
    if dtype is not x.type_:
        raise Unsupported("the bits of one type cannot be read as another")
    return x.derived(Convert())


@entry("copy", "fill")
def filled(x: Any, value: Any, non_blocking: bool = False) -> Any:
    return arranging.fitted(value, x.shape, x.type_, x.scope)


@entry("zero")
def zeroed(x: Any) -> Any:
    return x.scope.zeros(x.shape, x.type_)


# ---- Views


@entry("view.default", "_unsafe_view")
def view(x: Any, sizes: Sequence[Any]) -> Any:
    return x.reshaped(sizes)


@entry("expand")
def expand(x: Any, sizes: Sequence[Any], *, implicit: bool) -> Any:
    return arranging.expand(x, sizes)


@entry("permute")
def permute(x: Any, dims: Sequence[Any]) -> Any:
    return arranging.transposed(x, dims) if x.ndim else x[...]


@entry("transpose.int")
def transpose(x: Any, first: Any, second: Any) -> Any:
    return arranging.swapped(x, first, second) if x.ndim else x[...]


@entry("t")
def transpose_matrix(x: Any) -> Any:
    return x.T


@entry("select.int")
def select(x: Any, dim: Any, index: Any) -> Any:
    return along(x, dim, index)


@entry("slice.Tensor")
def sliced(x: Any, dim: Any, start: Any, end: Any, step: Any) -> Any:
    is_whole = end is None or end >= x.shape[axis_of(x, dim)]
    return along(x, dim, slice(start or None, None if is_whole else end, None if step == 1 else step))


@entry("unbind.int")
def unbind(x: Any, dim: Any) -> Any:
    return [along(x, dim, position) for position in range(operator.index(x.shape[axis_of(x, dim)]))]


@entry("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(x: Any, sizes: Any, dim: Any) -> Any:
    return list(joining.split(x, sizes, dim))


@entry("diagonal.default")
def diagonal(x: Any, offset: Any, first: Any, second: Any) -> Any:
    return gathering.diagonal(_as_last_two(x, first, second), offset)


def _last_two(x: Any, first: Any, second: Any) -> list[int]:
    axes = axis_of(x, first), axis_of(x, second)
    if axes[0] == axes[1]:
        raise ShapeError(f"{user_place()}: a diagonal needs two axes, and both are {axes[0]}. Name different ones.")
    return [*(axis for axis in range(x.ndim) if axis not in axes), *axes]


def _as_last_two(x: Any, first: Any, second: Any) -> Any:
    return arranging.permuted(x, _last_two(x, first, second))


@entry("as_strided", "as_strided_scatter", "prims::as_strided", "_reshape_alias")
def strided(*_: Any) -> Any:
    raise Unsupported("a trace does not know a tensor's strides")


# ---- Copies in another arrangement


@entry("cat")
def concatenate(arrays: Sequence[Any], dim: Any) -> Any:
    """torch leaves out any that is an empty vector."""
    kept = [x for x in arrays if not (x.ndim == 1 and any(other.ndim > 1 for other in arrays) and x.shape[0] == 0)]
    dtype = promote([(x.type_, 1) for x in arrays])
    joined = joining.concatenate(kept, dim)
    return joined if joined.type_ is dtype else joined.converted(dtype)


@entry("flip")
def flip(x: Any, dims: Sequence[Any]) -> Any:
    axes = axes_of(x, dims) if dims else ()
    return x[tuple(slice(None, None, -1 if axis in axes else None) for axis in range(x.ndim))]


@entry("roll")
def roll(x: Any, shifts: Sequence[Any], dims: Sequence[Any]) -> Any:
    if not dims:
        return joining.roll(x.reshaped([-1]), shifts[0], 0).reshaped(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = joining.roll(x, shift, dim)
    return x


@entry("repeat_interleave.self_int", "repeat_interleave.self_Tensor")
def repeat_each(x: Any, count: Any, dim: Any, *, output_size: Any) -> Any:
    return arranging.repeat(x, count, dim)


@entry("constant_pad_nd")
def pad(x: Any, widths: Sequence[Any], value: Any) -> Any:
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ShapeError(f"{user_place()}: {x.label} has {x.ndim} axes, and {len(widths)} widths. Give two an axis.")
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (x.ndim - len(widths) // 2)]
    return joining.pad(x, pairs[::-1], value)


@entry("slice_scatter")
def with_slice(x: Any, values: Any, *where: Any) -> Any:
    whole = copied(x)
    sliced(whole, *where).assign(values)
    return whole


@entry("select_scatter")
def with_selected(x: Any, values: Any, dim: Any, index: Any) -> Any:
    whole = copied(x)
    along(whole, dim, index).assign(values)
    return whole


@entry("diag_embed")
def diagonal_matrix(x: Any, offset: Any, first: Any, second: Any) -> Any:
    size = x.shape[-1] + abs(offset)
    values = pad(x, (offset, 0) if offset > 0 else (0, -offset), 0)[..., None, :]
    square = functions.where(x.scope.positions(size, 0, 2) + offset == x.scope.positions(size), values, False)
    order = _last_two(square, first, second)
    return arranging.permuted(square, [order.index(axis) for axis in range(square.ndim)])


@entry("diagonal_scatter")
def with_diagonal(x: Any, values: Any, offset: Any, first: Any, second: Any) -> Any:
    order, turned = _last_two(x, first, second), _as_last_two(x, first, second)
    before = offset if offset > 0 else 0
    by_column = pad(values, (before, turned.shape[-1] - before - values.shape[-1]), 0)[..., None, :]
    changed = functions.where(functions.row_index(turned) + offset == functions.col_index(turned), by_column, turned)
    return arranging.permuted(changed, [order.index(axis) for axis in range(x.ndim)])


@entry("fill_diagonal_")
def fill_diagonal(x: Any, value: Any, wraps: bool) -> Any:
    if x.ndim < 2:
        raise ShapeError(f"{user_place()}: a diagonal needs two axes, but {x.label} has {x.ndim}.")
    positions = [x.position(axis) for axis in range(x.ndim)]
    if wraps and x.ndim == 2:
        positions[0] = positions[0] % (x.shape[1] + 1)
    is_on_it: Any = True
    for one, other in itertools.pairwise(positions):
        is_on_it = (one == other) & is_on_it
    x.assign(functions.where(is_on_it, arranging.fitted(value, (), x.type_, x.scope), x))
    return x
