"""Joins a product to the one that consumes it, `f(a @ b.T) @ v`, for a backend that has a kernel for both together."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tilemm.fusion import views, windows
from tilemm.fusion.chain import Chain, Fusion, Stream, TileProduct, Weighing
from tilemm.fusion.jobs import Job, Jobs
from tilemm.fusion.pruning import with_outputs
from tilemm.fusion.softmaxes import without_softmax
from tilemm.fusion.views import Access, View, Walk
from tilemm.ir.dtypes import BFLOAT16, FLOAT16, INT64
from tilemm.ir.graph import pointwise_sources, without_views
from tilemm.ir.primitives import Matmul

WIDEST = 256  # of the first product's depth and of the second's columns, whose accumulators stay in registers
SHORTEST = 512  # of the streamed axis
_FEWEST_ROWS = 64
_TYPES = FLOAT16, BFLOAT16


def find_middles(jobs: Jobs, results: int) -> dict[Job, int]:
    """The jobs that write a matrix between two such products, each with its buffer."""
    nodes, found = jobs.nodes, {}
    for operand, (user, *others) in jobs.users.items():
        node, shape, home = nodes[operand], jobs.shapes[user], jobs.rounded.get((operand, nodes[operand].dtype))
        if others or not home or node.dtype not in _TYPES or not isinstance(nodes[user].op, Matmul) or len(shape) < 2:
            continue
        fits = shape[-1] <= WIDEST and shape[-2] >= _FEWEST_ROWS and jobs.depth(user)[0] >= SHORTEST
        if not fits or without_views(nodes, nodes[user].args[0]) != operand:
            continue
        products = [at for at in pointwise_sources(nodes, [operand]) if isinstance(nodes[at].op, Matmul)]
        if len(products) == 1 and jobs.depth(products[0])[0] <= WIDEST:
            assert home.access.buffer is not None
            if home.access.buffer >= jobs.buffers.arrays + results:
                found[jobs.last_writer(home)] = home.access.buffer
    return found


def with_streams(chain: Chain, is_split: Callable[[int, int, int], bool]) -> Chain:
    """`is_split` tells, from the batches, the rows and the length, whether blocks will share the streamed axis.

    Those cannot know a row's largest score, so a softmax then has its reductions from an earlier launch.
    """
    if not chain.squares:
        return chain
    fusions, spared = list(chain.fusions), set[int | None]()
    for number, reader in enumerate(chain.fusions):
        if len(reader.products) == 1 and not reader.only_if:
            for product in (reader.products[0], reader.products[0].swapped()):
                if found := _streaming(chain, replace(reader, products=(product,)), is_split):
                    fusions[number], unread = found
                    spared |= unread
                    break
    return _without_unread(replace(chain, fusions=tuple(fusions)), spared) if spared else chain


def _without_unread(chain: Chain, buffers: set[int | None]) -> Chain:
    """Drops the work for those of these temporaries that nothing reads."""
    read, kept = set[int | None](), []
    spared = buffers - set(range(chain.arrays + len(chain.results)))
    for fusion in reversed(chain.fusions):
        if needed := with_outputs(fusion, lambda output: output.buffer in read or output.buffer not in spared):
            kept.append(needed)
            read.update(access.buffer for access in needed.reads)
    return replace(chain, fusions=tuple(reversed(kept)))


def _is_plain(product: TileProduct) -> bool:
    is_special = product.groups or product.scatters or product.pairing or product.a.coding or product.b.coding
    return not is_special and len(product.depth) == 1 and product.a.dtype is product.b.dtype in _TYPES


def _streaming(
    chain: Chain, reader: Fusion, is_split: Callable[[int, int, int], bool]
) -> tuple[Fusion, set[int | None]] | None:
    """It comes with the buffers that it no longer reads."""
    (second,), streamed = reader.products, len(reader.shape)
    middle, (length, *_) = second.a, second.depth
    if middle.buffer not in chain.squares or not _is_plain(second) or second.row_axis is None or length < SHORTEST:
        return None
    rows, columns = reader.shape[second.row_axis], 1 if second.column_axis is None else reader.shape[second.column_axis]
    written = [(fusion, x) for fusion in chain.fusions for x in fusion.outputs if x.buffer == middle.buffer]
    if columns > WIDEST or rows < _FEWEST_ROWS or len(written) != 1:
        return None
    ((writer, output),) = written
    writer = with_outputs(writer, output.__eq__) or writer
    if len(writer.products) != 1 or writer.finishes or writer.only_if or writer.fixed_order:
        return None
    (first,) = writer.products
    if not _is_plain(first) or first.a.dtype is not middle.dtype or first.depth[0] > WIDEST:
        return None
    assert middle.buffer is not None
    if windows.merged_axes(middle, chain.temporary(middle.buffer).shape) or not (view := _seen(writer, output, middle)):
        return None

    maths, weighing = writer.maths, Weighing.PLAIN
    axis = next((axis for axis, walk in enumerate(view) if walk == views.along(streamed, writer.shape[axis])), None)
    if axis is not None and not is_split(math.prod(reader.shape) // (rows * columns), rows, length):
        maths, weighing = without_softmax(chain, writer, axis) or (maths, weighing)

    def moved(access: Access) -> Access:
        own = views.along(streamed + 1, first.depth[0]), views.along(views.INDEXED, access.indexed or 1)
        return access.through((*view, *own))

    a, b = sorted((moved(first.a), moved(first.b)), key=lambda operand: streamed in views.axes_of(operand.view))
    if streamed in views.axes_of(a.view) or second.row_axis in views.axes_of(b.view):
        return None
    stream = Stream(a, b, first.depth[0], maths._replace(outputs=()).with_accesses(moved), weighing)
    nothing = Access(None, INT64, (views.FIXED,))
    joined = replace(reader, products=(second._replace(a=nothing, symmetry=0),), stream=stream)
    if any(access.buffer in chain.squares for access in joined.accesses):
        return None
    return joined, {middle.buffer, *(x.buffer for x in writer.maths.inputs if x not in maths.inputs)}


def _seen(writer: Fusion, output: Access, read: Access) -> View | None:
    """For each axis of the writer, how the reader of its output walks it."""
    view: dict[int, Walk] = {}
    for written, walk in zip(output.view, read.view, strict=True):
        own, theirs = (sorted(one.runs, key=lambda run: run[1:]) for one in (written, walk))
        if len(own) == 1 and (written.start, own[0].step) == (0, 1):
            view[own[0].axis] = walk
        elif written.start == walk.start and [run[1:] for run in own] == [run[1:] for run in theirs]:
            view |= {run.axis: views.along(other.axis, run.length) for run, other in zip(own, theirs, strict=True)}
        else:
            return None
    return tuple(view[axis] for axis in range(len(writer.shape))) if len(view) == len(writer.shape) else None
