"""Reading and writing at indices. A negative one counts from the end. One out of range reads NaN, or 0 for integers,
and writes nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, INT64, UINT64, Kind
from tilemm.ir.primitives import Take
from tilemm.ir.primitives.gathers import is_chosen
from tilemm.ir.values import NumberValue, array_argument, nodes_of
from tilemm.tracing import arranging, functions, making, reducing

OUTSIDE = 2**62  # an index that is out of range for every axis


def take_along_axis(z: Any, indices: Any, axis: Any = -1) -> Any:
    """z's elements at these positions along one axis. Along the others, z and `indices` are broadcast together."""
    z, indices, axis = _along("take_along_axis", z, indices, axis)
    return z.sibling(Take(axis), z, indices, name=f"{z.label}[...]")


def add_along_axis(z: Any, indices: Any, values: Any, axis: Any) -> Any:
    """z, with each value added where `take_along_axis` would read it."""
    z, indices, axis = _along("a scatter", z, indices, axis)
    indices, values = _spread(z, indices, values, axis)
    if z.type_ is BOOL:
        return z | (Take(axis).scattered(values.converted(INT64), indices, z) != 0)
    return z + Take(axis).scattered(values, indices, z)


def put_along_axis(z: Any, indices: Any, values: Any, axis: Any) -> Any:
    """z, with each value where `take_along_axis` would read it. The last wins a place that several are sent to."""
    z, indices, axis = _along("a scatter", z, indices, axis)
    indices, values = _spread(z, indices, values, axis)
    size, count, scope = z.shape[axis], indices.shape[axis], z.scope
    if count == 0:
        return arranging.copied(z)
    if count == 1:
        return functions.where(is_chosen(scope.positions(size, axis, z.ndim), indices, size), values, z)
    chosen = is_chosen(scope.positions(size, axis, z.ndim + 1), arranging.along(indices, axis, None), size)
    last = reducing.max(functions.where(chosen, scope.positions(count, axis + 1, z.ndim + 1), -1), axis + 1)
    return functions.where(last < 0, z, take_along_axis(values, functions.where(last < 0, OUTSIDE, last), axis))


def stored(x: Any, axis: int) -> Any:
    """x, rounded and read back from memory. Kernels that each worked it out anew could differ in its last bit."""
    return take_along_axis(x.converted(x.type_), x.scope.positions(x.shape[axis], axis, x.ndim), axis)


def diagonal(x: Any, offset: Any = 0) -> Any:
    """Of the last two axes."""
    square = x[..., :, offset:] if offset >= 0 else x[..., -offset:, :]
    square = square if square.shape[-2] <= square.shape[-1] else square.mT
    positions = x.scope.positions(square.shape[-2], x.ndim - 2, x.ndim)
    return arranging.perhaps_a_view(take_along_axis(square, positions, -1)[..., 0], x, "a diagonal")


def _along(what: str, z: Any, indices: Any, axis: Any) -> tuple[Any, Any, int]:
    z, indices = array_argument(what, z), checked_indices(z, indices)
    if z.ndim != indices.ndim:
        raise ShapeError(
            f"{user_place()}: {what} needs indices with as many axes as {z.label}, which has {z.ndim}. "
            f"They have {indices.ndim}: add one with [..., None]."
        )
    return z, indices, arranging.axis_of(z, axis)


def checked_indices(x: Any, indices: Any) -> Any:
    if isinstance(indices, range):
        return making.arange(x.scope, indices.start, indices.stop, indices.step, INT64)
    if isinstance(indices, list | tuple):
        listed = np.array([int(i) if isinstance(i, NumberValue) else i for i in indices])
        if listed.size and listed.dtype.kind not in "iu":
            raise DTypeError(f"{user_place()}: a list of indices must hold ints, and this is {indices}.")
        return making.listed(x.scope, listed.ravel().tolist(), listed.shape, INT64)
    _, (_, node) = nodes_of("an index", x, indices)
    indices = array_argument("an index", x.scope.wrap(node))
    if indices.type_ is BOOL:
        raise TraceError(f"{user_place()}: with a mask as a subscript, the shape depends on values. Use tm.where.")
    if indices.type_.kind is not Kind.INTEGER:
        raise DTypeError(f"{user_place()}: {indices.label} is {indices.type_}, and indices must be integers.")
    return functions.minimum(indices, OUTSIDE).converted(INT64) if indices.type_ is UINT64 else indices


def _spread(z: Any, indices: Any, values: Any, axis: int) -> tuple[Any, Any]:
    """Both with all the axes that they need."""
    sizes = [indices.shape[axis] if number == axis else size for number, size in enumerate(z.shape)]
    needed = [1 if own == 1 and number != axis else sizes[number] for number, own in enumerate(indices.shape)]
    return arranging.expand(indices, needed), arranging.fitted(values, sizes, z.type_, z.scope)
