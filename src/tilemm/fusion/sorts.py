"""The two fusions that have no formula: the sort of a mixture's ids, and a top-k. Each writes all its parts at once."""

from __future__ import annotations

from tilemm.errors import TraceError
from tilemm.fusion import views
from tilemm.fusion.buffers import Buffers
from tilemm.fusion.chain import Fusion, Maths, Selection
from tilemm.fusion.formula import Formula
from tilemm.fusion.views import Access
from tilemm.ir.dtypes import INT32, INT64
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Top
from tilemm.ir.primitives.ranks import LONGEST_SORT, MOST_SELECTED
from tilemm.ir.primitives.routing import SORTED_PARTS
from tilemm.ir.shapes import Shape

_NO_FORMULA = Formula((), ())


def sort_by_expert(buffers: Buffers, ids: Access, shape: Shape, experts: int) -> Fusion:
    """Its outputs are the SORTED_PARTS."""

    def part(name: str) -> Access:
        if name != "sizes":
            return buffers.add(shape, INT32)
        return buffers.add((experts,), INT32)._replace(view=(views.FIXED,))  # its axis is none of the fusion's

    return Fusion(shape, (), Maths(_NO_FORMULA, (ids,), tuple(map(part, SORTED_PARTS)), ()), sorts_among=experts)


def top_k(buffers: Buffers, rows: Access, shape: Shape, op: Top, kept: int) -> Fusion:
    """Its outputs are the values and their indices. The op's axis becomes its last."""
    order = [*(axis for axis in range(len(shape)) if axis != op.axis), op.axis]
    read = tuple(views.along(order.index(axis), size) for axis, size in enumerate(shape))
    written = (*read[: op.axis], views.along(views.INDEXED, kept), *read[op.axis + 1 :])
    kept_shape = (*shape[: op.axis], kept, *shape[op.axis + 1 :])
    outputs = (buffers.add(kept_shape, dtype).through(written)._replace(indexed=kept) for dtype in (rows.dtype, INT64))
    maths = Maths(_NO_FORMULA, (rows.through(read),), tuple(outputs), ())
    return Fusion(tuple(shape[axis] for axis in order), (), maths, selects=Selection(kept, op.descends, op.last_wins))


def part_of_top_k(node: Node) -> int:
    """0 for the values, whose node has the indices as its second argument, and 1 for those."""
    return 0 if len(node.args) > 1 else 1


def check_top_k(length: int, kept: int, place: str) -> None:
    if length > LONGEST_SORT and kept > MOST_SELECTED:
        raise TraceError(
            f"{place}: a fused function can put {LONGEST_SORT} elements in order, or the first "
            f"{MOST_SELECTED} of any number, and this takes {kept} of {length}. "
            "Take fewer, or sort before or after the call."
        )
