"""NumPy's products."""

from __future__ import annotations

import operator
import string
from functools import partial, reduce
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import INT64, promote
from tilemm.ir.values import ArrayValue, multiply_matrices
from tilemm.tracing import arranging, contracting, functions, joining, making, reducing
from tilemm.tracing.arranging import part
from tilemm.tracing.numpy import shapes
from tilemm.tracing.numpy.table import (
    NAMES,
    Array,
    Arrays,
    Scope,
    as_array,
    check_axes,
    check_choice,
    flattened,
    in_type,
    is_number,
    named,
)

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@named("einsum")
def einsum(scope: Scope, *operands: Any, optimize: Any = False, dtype: Any = None) -> Any:
    spec, *arrays = operands
    if not isinstance(spec, str):  # each array is followed by a list of its axes' numbers
        paired = len(operands) // 2 * 2  # a list after those is the result's
        arrays, lists = list(operands[:paired:2]), [*operands[1::2], *operands[paired:]]
        texts = ["".join("..." if axis is ... else _LETTERS[axis] for axis in axes) for axes in lists]
        spec = "->".join([",".join(texts[: len(arrays)]), *texts[len(arrays) :]])
    arrays = [x if is_number(x) and dtype is None else in_type(as_array(scope, x), dtype) for x in arrays]
    return in_type(contracting.einsum(spec, *arrays), dtype)


@named("tensordot", "linalg.tensordot")
def tensordot(a: Array, b: Array, axes: Any = 2) -> Any:
    return arranging.copied(contracting.tensordot(a, b, axes))


@named("dot", ".dot")
def dot(scope: Scope, a: Any, b: Any) -> Any:
    a, b = (x if is_number(x) else as_array(scope, x) for x in (a, b))
    if not all(isinstance(x, ArrayValue) and x.ndim for x in (a, b)):
        return a * b
    return multiply_matrices(a, b) if b.ndim < 3 else tensordot(a, b, (-1, -2))


@named("inner")
def inner(a: Array, b: Array) -> Any:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@named("vdot")
def vdot(a: Array, b: Array) -> Any:
    return inner(functions.conj(flattened(a)), flattened(b))


@named("outer", "linalg.outer")
def outer(scope: Scope, a: Array, b: Array) -> Any:
    return scope.made.marked(flattened(a)[:, None] * flattened(b))


def _summed_over_equal_sizes(spec: str, axes: tuple[int, int], x1: Array, x2: Array) -> Any:
    if min(x1.ndim + axes[0], x2.ndim + axes[1]) < 0 or x1.shape[axes[0]] != x2.shape[axes[1]]:
        raise ShapeError(f"{user_place()}: this product needs equal inner sizes, and got {x1.sizes} and {x2.sizes}.")
    return arranging.copied(contracting.einsum(spec, x1, x2))


@named("vecdot", "linalg.vecdot")
def vecdot(x1: Array, x2: Array, *, axis: Any = -1) -> Any:
    vectors = (arranging.move_axis(x, axis, -1) for x in (functions.conj(x1), x2))
    return _summed_over_equal_sizes("...i,...i", (-1, -1), *vectors)


@named("vecmat")
def vecmat(x1: Array, x2: Array) -> Any:
    return _summed_over_equal_sizes("...i,...ij", (-1, -2), functions.conj(x1), x2)


NAMES.update(
    {
        "matvec": partial(_summed_over_equal_sizes, "...ij,...j", (-1, -1)),
        "linalg.matmul": multiply_matrices,
    }
)


@named("linalg.multi_dot")
def multi_dot(arrays: Arrays) -> Any:
    for number, x in enumerate(arrays):
        check_axes("linalg.multi_dot", x, 1 if number in (0, len(arrays) - 1) else 2, 2)
    reduce(multiply_matrices, arrays)  # checks the sizes, of which einsum would broadcast a 1
    inputs = [[number, number + 1] for number in range(len(arrays))]
    inputs[0], inputs[-1] = inputs[0][-arrays[0].ndim :], inputs[-1][: arrays[-1].ndim]
    return arranging.copied(contracting.contract(arrays, inputs, inputs[0][:-1] + inputs[-1][1:]))


@named("linalg.matrix_power")
def matrix_power(a: Array, n: Any) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{user_place()}: a power needs square matrices, and {a.label} is {a.sizes}.")
    if (n := operator.index(n)) < 0:
        raise TraceError(f"{user_place()}: a negative power needs an inverse. Compute that before the call.")
    if n == 0:
        return arranging.copied(arranging.expand(making.eye(a.scope, a.shape[-1], a.shape[-1], a.type_), a.shape))
    if n == 1:
        return a
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@named("kron")
def kron(scope: Scope, a: Array, b: Array) -> Any:
    ndim = max(a.ndim, b.ndim)
    a, b = (x[(None,) * (ndim - x.ndim)] for x in (a, b))
    blocks = a[(slice(None), None) * ndim] * b[(None, slice(None)) * ndim]
    return scope.made.marked(blocks.reshaped([outer * own for outer, own in zip(a.shape, b.shape, strict=True)]))


@named("cross", "linalg.cross")
def cross(a: Array, b: Array, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = arranging.move_axis(a, axisa, -1), arranging.move_axis(b, axisb, -1)
    if a.shape[-1] != b.shape[-1] or a.shape[-1] not in (2, 3):
        raise ShapeError(f"{user_place()}: a cross product needs vectors of 3 or 2, and got {a.sizes} and {b.sizes}.")
    common = promote([(a.type_, 1), (b.type_, 1)])
    a, b = (x if x.type_ is common else x.converted(common) for x in (a, b))

    def area(i: int, j: int) -> Any:
        return a[..., i] * b[..., j] - a[..., j] * b[..., i]

    return area(0, 1) if a.shape[-1] == 2 else joining.stack([area(1, 2), area(2, 0), area(0, 1)], axisc)


@named("vander")
def vander(x: Array, N: Any = None, increasing: bool = False) -> Any:
    check_axes("vander", x, 1, 1)
    powers = x.scope.positions(x.shape[0] if N is None else N)
    common = promote([(x.type_, 1), (INT64, 1)])
    return x.converted(common)[:, None] ** (powers if increasing else powers.shape[0] - 1 - powers)


@named("convolve")
def convolve(a: Array, v: Array, mode: str = "full") -> Any:
    check_choice("mode", mode, ["full", "same", "valid"])
    a, v = shapes.at_least(1, a), shapes.at_least(1, v)
    for x in (a, v):
        check_axes("convolve", x, 1, 1)
        if x.shape[0] == 0:
            raise ShapeError(f"{user_place()}: {x.label} is empty. Give both vectors at least one element.")
    a, v = (a, v) if a.shape[0] >= v.shape[0] else (v, a)
    width = v.shape[0]
    before, after = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}[mode]
    places = a.scope.positions(a.shape[0] + before + after - width + 1, 0, 2) - before + a.scope.positions(width)
    terms = functions.where((places >= 0) & (places < a.shape[0]), a[places] * part(v, 0, None, None, -1), 0)
    return reducing.sum(terms, -1).converted(terms.type_)


@named("correlate")
def correlate(a: Array, v: Array, mode: str = "valid") -> Any:
    if a.ndim == v.ndim == 1 and a.shape[0] < v.shape[0]:
        return functions.conj(correlate(v, a, mode))[::-1]
    return convolve(a, shapes.flip(functions.conj(v)), mode)
