"""Runs the fusions around a large operand in chunks of its rows, so that only one chunk is ever in memory.

The first fusion writes the operand, and each of those after it is a bare product that reads it. A product that
sums over the rows adds each chunk's share to what it has so far.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from tilemm.fusion.chain import Fusion, Maths
from tilemm.fusion.formula import Formula, Output, Step
from tilemm.fusion.jobs import Job, Jobs
from tilemm.fusion.views import Access
from tilemm.ir.dtypes import DType
from tilemm.ir.graph import pointwise_sources
from tilemm.ir.primitives import Convert, Grouped, Product, Scatter
from tilemm.ir.shapes import Shape

SMALLEST_BYTES, LARGEST_BYTES = 32 << 20, 256 << 20
_TILE_ROWS = 256


class ChunkedOperand(NamedTuple):
    buffer: int
    shape: Shape
    chunk: Shape
    users: list[Job]  # that store the products which read it


def find_chunked_operands(jobs: Jobs) -> dict[Job, ChunkedOperand]:
    """By the job that writes each. That has a fusion to itself, and so has each product that uses it."""
    found = {}
    for operand, users in jobs.users.items():
        node, shape = jobs.nodes[operand], jobs.shapes[operand]
        if node.op != Convert(chunked=True) or not all(isinstance(jobs.nodes[u].op, Product) for u in users):
            continue
        around = (*pointwise_sources(jobs.nodes, [operand]), *users)
        if any(isinstance(jobs.nodes[position].op, Scatter | Grouped) for position in around):
            continue  # its indices or its groups count from the first row
        sums_bytes = sum(math.prod(jobs.shapes[user]) * node.dtype.compute.size for user in users)
        if (chunk := _chunk_shape(shape, node.dtype, sums_bytes)) == shape:
            continue
        home, first = jobs.rounded[operand, node.dtype], len(jobs.all)
        assert home.access.buffer is not None
        maker = jobs.last_writer(home)
        for user in users:
            jobs.require(user)
        for job in (maker, *jobs.all[first:]):
            job.keeps_its_axes = True
        for job in jobs.all[first:]:
            maker.after |= jobs.needs(job) & ~maker.bit
        found[maker] = ChunkedOperand(home.access.buffer, shape, chunk, jobs.all[first:])
    return found


def _chunk_shape(shape: Shape, dtype: DType, sums_bytes: int) -> Shape:
    """Each chunk costs a pass over the running sums, so it is about as large as they are."""
    chunk_bytes = min(max(sums_bytes, SMALLEST_BYTES), LARGEST_BYTES)
    rows = max(1, chunk_bytes // max(1, shape[-1] * dtype.size))
    if math.prod(shape[:-1]) <= rows or 0 in shape:
        return shape
    chunk = [shape[-1]]
    for size in reversed(shape[:-1]):
        in_whole_tiles = rows - rows % _TILE_ROWS
        chunk.insert(0, size if size <= rows else in_whole_tiles or rows)
        rows = max(1, rows // size)
    return tuple(chunk)


def in_chunks(fusions: list[Fusion], operand: ChunkedOperand) -> list[Fusion]:
    users = [
        number for number, fusion in enumerate(fusions) if any(a.buffer == operand.buffer for a in fusion.accesses)
    ]
    first, end = users[0], users[-1] + 1
    assert len(users) == end - first
    corners = itertools.product(
        *(range(0, size, step) for size, step in zip(operand.shape, operand.chunk, strict=True))
    )
    pieces = [_restricted(fusion, operand, corner) for corner in corners for fusion in fusions[first:end]]
    return [*fusions[:first], *pieces, *fusions[end:]]


def _restricted(fusion: Fusion, operand: ChunkedOperand, corner: tuple[int, ...]) -> Fusion:
    """To the chunk that starts there. Unlike a window, that can lie along a summed axis."""
    own = next(access for access in fusion.accesses if access.buffer == operand.buffer)
    starts, sizes = {}, {}
    for walk, start, size, step in zip(own.view, corner, operand.shape, operand.chunk, strict=True):
        if walk.axis is not None:
            starts[walk.axis], sizes[walk.axis] = start, min(step, size - start)

    def moved(access: Access) -> Access:
        if access.buffer == operand.buffer:
            return access
        view = (
            walk._replace(start=walk.start + sum(run.step * starts.get(run.axis, 0) for run in walk.runs))
            for walk in access.view
        )
        return access._replace(view=tuple(view))

    def cut(shape: Shape, first_axis: int) -> Shape:
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape, first_axis))

    ndim = len(fusion.shape)
    products = tuple(p.with_accesses(moved)._replace(depth=cut(p.depth, ndim)) for p in fusion.products)
    maths = fusion.maths.with_accesses(moved)
    continues_a_sum = any(start for axis, start in starts.items() if axis >= ndim)
    maths = _added_to(*maths.outputs) if continues_a_sum else maths
    return replace(fusion, shape=cut(fusion.shape, 0), products=products, maths=maths)


def _added_to(total: Access) -> Maths:
    """`total += product`."""
    steps = Step("product", (), total.dtype), Step("input", (), total.dtype), Step("add", (0, 1), total.dtype)
    return Maths(Formula(steps, (Output(len(steps) - 1, total.dtype),)), (total,), (total,), ())
