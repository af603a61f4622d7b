"""Runs the stages around a large operand in chunks of its rows, so that only one chunk is ever in memory.

The first stage writes the operand, and each of those after it is a bare product that reads it. A product that
sums over the rows adds each chunk's share to what it has so far.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from tilemm.fusion.chain import Maths, Stage
from tilemm.fusion.formula import Formula, Output, Step
from tilemm.fusion.views import Access
from tilemm.ir.dtypes import DType
from tilemm.ir.shapes import Shape

SMALLEST_BYTES, LARGEST_BYTES = 32 << 20, 256 << 20
_TILE_ROWS = 256


class Stream(NamedTuple):
    buffer: int
    shape: Shape
    chunk: Shape


def chunk_shape(shape: Shape, dtype: DType, sums_bytes: int) -> Shape:
    """Each chunk costs a pass over the running sums, so it is about as large as they are."""
    rows = max(1, min(max(sums_bytes, SMALLEST_BYTES), LARGEST_BYTES) // max(1, shape[-1] * dtype.size))
    if math.prod(shape[:-1]) <= rows or 0 in shape:
        return shape
    chunk = [shape[-1]]
    for size in reversed(shape[:-1]):
        chunk.insert(0, size if size <= rows else rows - rows % _TILE_ROWS or rows)
        rows = max(1, rows // size)
    return tuple(chunk)


def in_chunks(stages: list[Stage], stream: Stream) -> list[Stage]:
    group = [number for number, stage in enumerate(stages) if any(a.buffer == stream.buffer for a in stage.accesses)]
    first, end = group[0], group[-1] + 1
    assert len(group) == end - first
    corners = itertools.product(*(range(0, size, step) for size, step in zip(stream.shape, stream.chunk, strict=True)))
    pieces = [_restricted(stage, stream, corner) for corner in corners for stage in stages[first:end]]
    return [*stages[:first], *pieces, *stages[end:]]


def _restricted(stage: Stage, stream: Stream, corner: tuple[int, ...]) -> Stage:
    own = next(access for access in stage.accesses if access.buffer == stream.buffer)
    starts, sizes = {}, {}
    for walk, start, size, step in zip(own.view, corner, stream.shape, stream.chunk, strict=True):
        if walk.axis is not None:
            starts[walk.axis], sizes[walk.axis] = start, min(step, size - start)

    def moved(access: Access) -> Access:
        if access.buffer == stream.buffer:
            return access
        view = (walk._replace(start=walk.start + walk.step * starts.get(walk.axis, 0)) for walk in access.view)  # type: ignore[arg-type]
        return access._replace(view=tuple(view))

    def cut(shape: Shape, first_axis: int) -> Shape:
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape, first_axis))

    ndim = len(stage.shape)
    products = tuple(p._replace(a=moved(p.a), b=moved(p.b), depth=cut(p.depth, ndim)) for p in stage.products)
    inputs, outputs = (tuple(map(moved, accesses)) for accesses in (stage.maths.inputs, stage.maths.outputs))
    maths = stage.maths._replace(inputs=inputs, outputs=outputs)
    if any(start for axis, start in starts.items() if axis >= ndim):
        dtype = outputs[0].dtype
        steps = Step("product", (), dtype), Step("input", (), dtype), Step("add", (0, 1), dtype)
        maths = Maths(Formula(steps, (Output(2, dtype),)), outputs, outputs, ())
    return replace(stage, shape=cut(stage.shape, 0), products=products, maths=maths)
