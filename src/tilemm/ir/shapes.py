"""The shape of each node, given the shapes of a call's arrays.

Under torch.compile sizes can be symbols. So this code only compares them and computes with them, and never hashes one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilemm.errors import ShapeError
from tilemm.ir.graph import Node, Program
from tilemm.ir.reductions import REDUCTIONS

Shape = tuple[int, ...]
MAX_DIMENSION = 2**31 - 1


def infer_shapes(program: Program, array_shapes: Sequence[Shape]) -> list[Shape]:
    shapes: list[Shape] = []
    for node in program.nodes:
        shapes.append(shape_of(node, program.nodes, shapes, array_shapes))
    return shapes


def shape_of(node: Node, nodes: Sequence[Node], shapes: Sequence[Shape], array_shapes: Sequence[Shape]) -> Shape:
    args = [(nodes[arg].name, shapes[arg]) for arg in node.args]
    match node.op:
        case "array":
            shape: Shape = array_shapes[node.detail[0]]
            if any(type(size) is int and size > MAX_DIMENSION for size in shape):
                raise ShapeError(f"{node.name} is {shape}, but each dimension must be under 2^31. Split it.")
            return shape
        case "number" | "literal" | "size":
            return ()
        case "matmul":
            return _product_shape(node, *args[0], *args[1])
        case "gram":
            (*a_rows, m), (*b_rows, n) = args[0][1], args[1][1]
            _check_agreement(math.prod(a_rows) == math.prod(b_rows))
            return m, n
        case "reduce":
            return _reduced_shape(node, *args[0])
        case "assemble":
            for cut, (_, piece) in zip(node.detail, args[1:], strict=True):
                _check_agreement(piece == _indexed_shape(replace(node, detail=cut), *args[0]))
            return args[0][1]
        case "transpose":
            return tuple(args[0][1][axis] for axis in node.detail)
        case "index":
            return _indexed_shape(node, *args[0])
    common = _broadcast([shape for _, shape in args])
    if common is None:
        listed = " and ".join(f"{name} is {shape}" for name, shape in args if shape)
        raise ShapeError(
            f"{node.place}: cannot broadcast the arguments of {node.op}: {listed}.\n"
            "Sizes are matched from the last axis: a vector v has one entry for each column, "
            "and v[:, None] one for each row."
        )
    return common


def _check_agreement(agree: bool) -> None:
    if not agree:
        raise ShapeError("These arrays do not fit the gradient's program that they were given to. Trace it again.")


def selected(subscript: Any, size: int) -> range:
    """The positions that a (start, stop, step) subscript takes from an axis."""
    return range(size)[slice(*subscript)]


def _slice_length(subscript: Any, size: int) -> int:
    start, stop, step = subscript
    if type(size) is int or (step or 1) < 0:
        return len(selected(subscript, size))
    first = 0 if start is None else min(start, size) if start >= 0 else max(start + size, 0)
    end = size if stop is None else min(stop, size) if stop >= 0 else max(stop + size, 0)
    return 0 if end <= first else (end - first + (step or 1) - 1) // (step or 1)


def _broadcast(shapes: Sequence[Shape]) -> Shape | None:
    common = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        if any(size != sizes[0] for size in sizes[1:]):
            return None
        common.append(sizes[0] if sizes else 1)
    return tuple(common)


def _product_shape(node: Node, a: str, a_shape: Shape, b: str, b_shape: Shape) -> Shape:
    found = f"{a} is {a_shape} and {b} is {b_shape}"
    if not a_shape or not b_shape:
        raise ShapeError(f"{node.place}: {a} @ {b} needs at least one dimension each, but {found}. Use * to scale.")
    columns, rows = a_shape[-1], b_shape[-2:][0]
    if columns != rows:
        if columns != b_shape[-1]:
            remedy = f"Give {b} {columns} rows, or give {a} {rows} columns."
        elif b.endswith((".T", ".mT")):
            remedy = f"If it is stored as (in, out), write {a} @ {b.rpartition('.')[0]}."
        else:
            remedy = f"If {b} is stored as (out, in), write {a} @ {b}.{'T' if len(b_shape) == 2 else 'mT'}."
        raise ShapeError(f"{node.place}: {a} @ {b} needs equal inner sizes, but {found}.\n{remedy}")
    batch = _broadcast([a_shape[:-2], b_shape[:-2]])
    if batch is None:
        raise ShapeError(
            f"{node.place}: the batches of {a} @ {b} do not broadcast: {found}.\n"
            "Each size before the last two must be equal in both, or 1 in one."
        )
    return batch + a_shape[-2:-1] + (b_shape[-1:] if len(b_shape) > 1 else ())


def _reduced_shape(node: Node, name: str, shape: Shape) -> Shape:
    kind, axes = node.detail
    if REDUCTIONS[kind].empty is None and any(shape[axis] == 0 for axis in axes):
        raise ShapeError(f"{node.place}: {kind} needs at least one element to choose from, but {name} is {shape}.")
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _indexed_shape(node: Node, name: str, shape: Shape) -> Shape:
    result = []
    sizes = iter(shape)
    for subscript in node.detail:
        if subscript is None:
            result.append(1)
        elif isinstance(subscript, tuple):
            result.append(_slice_length(subscript, next(sizes)))
        elif not -(size := next(sizes)) <= subscript < size:
            raise ShapeError(f"{node.place}: index {subscript} is outside {name}, which is {shape}.")
    return tuple(result)
