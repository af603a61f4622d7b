"""NumPy's functions that make an array from sizes and numbers. Each gives a formula, which is never stored."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import COMPLEX128, FLOAT64, INT64, Kind, promote
from tilemm.ir.values import ArrayValue, NumberValue, as_number
from tilemm.tracing import arranging, functions, joining, making
from tilemm.tracing.numpy import shapes
from tilemm.tracing.numpy.table import NAMES, Array, Scope, as_array, as_tuple, check_choice, is_number, named, type_of

# What a traced function finds in `np`. NumPy itself works out those that the table lacks, if they are small.
MAKERS = (
    *("zeros", "ones", "empty", "full", "eye", "identity", "tri", "arange", "linspace", "logspace", "geomspace"),
    *("array", "asarray", "asanyarray", "ascontiguousarray", "indices", "fromfunction"),
    *("diag_indices", "tril_indices", "triu_indices", "hanning", "hamming", "blackman", "bartlett", "kaiser"),
    *("diag", "tile", "repeat", "meshgrid", "kron", "outer"),  # which often get lists
)


def _number(value: Any) -> Any:
    """NumPy's scalars as Python's, so that they widen nothing."""
    if isinstance(value, ArrayValue):
        kind: Any = {Kind.INTEGER: int, Kind.COMPLEX: complex}.get(value.type_.kind, float)
        return kind(value)
    if not is_number(value):
        raise TraceError(f"{user_place()}: this needs a number, and got {type(value).__name__}.")
    return value if isinstance(value, NumberValue) else as_number(value)


# ---- Constants and lists


@named("full")
def full(scope: Scope, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
    check_choice("order", order, ["C"])  # which decides whether a later reshape is a view
    value = fill_value if is_number(fill_value) else as_array(scope, fill_value)
    wanted = as_array(scope, value).type_ if dtype is None else type_of(dtype)
    return scope.made.marked(making.full(scope, as_tuple(shape), value, wanted))


def _constant(value: int, scope: Scope, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Any:
    return full(scope, shape, value, type_of(dtype), order)


NAMES.update(zeros=partial(_constant, 0), empty=partial(_constant, 0), ones=partial(_constant, 1))


@named("array")
def array(scope: Scope, object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: Any = 0) -> Any:
    wanted = None if dtype is None else type_of(dtype)
    x = as_array(scope, object, wanted)
    if wanted not in (None, x.type_):
        x = x.converted(wanted)
    elif copy and isinstance(object, ArrayValue):
        x = arranging.copied(x)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


@named("asarray", "asanyarray")
def asarray(scope: Scope, a: Any, dtype: Any = None, *, copy: bool | None = None, device: Any = None) -> Any:
    return array(scope, a, dtype, copy=copy)


@named("ascontiguousarray")
def ascontiguousarray(scope: Scope, a: Any, dtype: Any = None) -> Any:
    return arranging.contiguous(array(scope, a, dtype, copy=None, ndmin=1))


# ---- Ranges


@named("arange")
def arange(
    scope: Scope, start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Any:
    if stop is None:
        start, stop = 0, start
    elif start is None:
        start = 0
    numbers = [_number(value) for value in (start, stop, 1 if step is None else step)]
    are_ints = all(isinstance(number, int) for number in numbers)
    wanted = type_of(dtype, INT64 if are_ints else FLOAT64)
    if not wanted.is_inexact and not are_ints:
        raise TraceError(f"{user_place()}: np.arange of floats as {wanted} rounds its step. Give it ints.")
    return scope.made.marked(making.arange(scope, numbers[0], numbers[1], numbers[2], wanted))


@named("linspace")
def linspace(
    scope: Scope, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None
) -> Any:
    ends = [end if is_number(end) else as_array(scope, end) for end in (start, stop)]
    arrays = [end for end in ends if isinstance(end, ArrayValue)]
    own = promote([(x.type_, 1) for x in arrays]) if arrays else FLOAT64
    wide = COMPLEX128 if any(map(functions.is_complex, ends)) else FLOAT64
    first, last = (end.converted(wide) if isinstance(end, ArrayValue) else _number(end) * 1.0 for end in ends)
    positions = scope.positions(num, 0, 1 + max((x.ndim for x in arrays), default=0))
    steps = num - 1 if endpoint else num
    step = (last - first) / (steps if steps > 0 else 1)
    values = positions.converted(FLOAT64) * step + first
    if endpoint and steps > 0:
        values = functions.where(positions == steps, last, values)
    wanted = type_of(dtype, promote([(own, 1), (wide, 0)]) if own.is_inexact else wide)
    values = scope.made.marked((values if wanted.is_inexact else functions.floor(values)).converted(wanted))
    return (values, step if steps > 0 else math.nan) if retstep else values


@named("logspace")
def logspace(
    scope: Scope, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    powers = _number(base) ** linspace(scope, start, stop, num, endpoint)
    return powers.converted(type_of(dtype, powers.type_))


def _window(weights: Sequence[float], scope: Scope, M: Any) -> Any:
    """A sum of cosines."""
    if M <= 1:
        return full(scope, M if M > 0 else 0, 1.0)
    angles = arange(scope, 1 - M, M, 2) * math.pi / (M - 1)
    return sum((weight * functions.cos(angles * n) for n, weight in enumerate(weights[1:], start=1)), weights[0])


NAMES.update(
    hanning=partial(_window, (0.5, 0.5)),
    hamming=partial(_window, (0.54, 0.46)),
    blackman=partial(_window, (0.42, 0.5, 0.08)),
)


# ---- Matrices and positions


@named("eye")
def eye(scope: Scope, N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, device: Any = None) -> Any:
    return scope.made.marked(making.eye(scope, N, N if M is None else M, type_of(dtype), k))


@named("identity")
def identity(scope: Scope, n: Any, dtype: Any = None) -> Any:
    return eye(scope, n, dtype=dtype)


@named("tri")
def tri(scope: Scope, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    inside = scope.positions(N if M is None else M) <= scope.positions(N, 0, 2) + k
    return scope.made.marked(inside.converted(type_of(dtype)))


@named("indices")
def indices(scope: Scope, dimensions: Any, dtype: Any = None, sparse: bool = False) -> Any:
    sizes, wanted = as_tuple(dimensions), type_of(dtype, INT64)
    grids = [scope.positions(size, axis, len(sizes)).converted(wanted) for axis, size in enumerate(sizes)]
    if sparse:
        return tuple(map(scope.made.marked, grids))
    which, stacked = scope.positions(len(sizes), 0, len(sizes) + 1), scope.zeros((len(sizes), *sizes), wanted)
    for axis, grid in enumerate(grids):
        stacked = functions.where(which == axis, grid, stacked)
    return scope.made.marked(stacked)


@named("fromfunction")
def fromfunction(scope: Scope, function: Any, shape: Any, *, dtype: Any = None) -> Any:
    grids = indices(scope, shape, type_of(dtype), sparse=True)
    return function(*(arranging.copied(arranging.expand(grid, as_tuple(shape))) for grid in grids))


@named("diag_indices")
def diag_indices(scope: Scope, n: Any, ndim: Any = 2) -> Any:
    return (arange(scope, n),) * operator.index(ndim)


@named("tril_indices")
def tril_indices(scope: Scope, n: Any, k: Any = 0, m: Any = None) -> Any:
    if k > 0 or (m is not None and m != n):
        raise TraceError(f"{user_place()}: these indices must be of a triangle in a square. Use np.tril or np.triu.")
    if n < 0:
        raise ShapeError(f"{user_place()}: a triangle's size is {n}. It cannot be negative.")
    side = n + k if n + k > 0 else 0
    numbers = arange(scope, side * (side + 1) // 2)
    rows = ((functions.sqrt(8.0 * numbers + 1) - 1) / 2).converted(INT64)  # row r begins at r (r + 1) / 2
    return rows - k, numbers - rows * (rows + 1) // 2


@named("triu_indices")
def triu_indices(scope: Scope, n: Any, k: Any = 0, m: Any = None) -> Any:
    """The lower triangle, turned by half a circle."""
    return tuple(n - 1 - index[::-1] for index in tril_indices(scope, n, -k, m))


def _indices_from(name: str, scope: Scope, arr: Array, k: Any = 0) -> Any:
    return NAMES[name](scope, arr.shape[-2], k, arr.shape[-1])


NAMES.update({f"{name}_from": partial(_indices_from, name) for name in ("tril_indices", "triu_indices")})


@named("diag_indices_from")
def diag_indices_from(scope: Scope, arr: Array) -> Any:
    if any(size != arr.shape[0] for size in arr.shape):
        raise ShapeError(f"{user_place()}: {arr.label} is {arr.sizes}, and a diagonal's indices need equal sizes.")
    return diag_indices(scope, arr.shape[0], arr.ndim)


# ---- Those that take subscripts


def _line(scope: Scope, part: slice) -> Any:
    """An imaginary step is a number of points."""
    start = 0 if part.start is None else part.start
    if type(part.step) is complex:
        return linspace(scope, start, part.stop, int(abs(part.step)))
    return arange(scope, start, part.stop, part.step)


def _grid(sparse: bool, scope: Scope, key: Any) -> Any:
    if not isinstance(key, tuple):
        return _line(scope, key)
    lines = [_line(scope, part) for part in key]
    common = promote([(x.type_, 1) for x in lines])
    grids = shapes.meshgrid(scope, *(x.converted(common) for x in lines), sparse=sparse, indexing="ij")
    return grids if sparse else joining.stack(grids)


def _joined(as_columns: bool, scope: Scope, key: Any) -> Any:
    """A number adapts to the arrays."""
    items = key if isinstance(key, tuple) else (key,)
    arrays = [_line(scope, item) if isinstance(item, slice) else as_array(scope, item) for item in items]
    types = [x.type_ for x, item in zip(arrays, items, strict=True) if not is_number(item)]
    if types and max(dtype.kind for dtype in types) >= max(x.type_.kind for x in arrays):
        common = promote([(dtype, 1) for dtype in types])
        arrays = [x.converted(common) if is_number(item) else x for x, item in zip(arrays, items, strict=True)]
    if as_columns:
        return joining.concatenate([x if x.ndim > 1 else x.reshaped((-1, 1)) for x in arrays], -1)
    return joining.concatenate([shapes.at_least(1, x) for x in arrays])


SUBSCRIPTED = {
    "mgrid": partial(_grid, False),
    "ogrid": partial(_grid, True),
    "r_": partial(_joined, False),
    "c_": partial(_joined, True),
}
