"""A product of the program as a fusion's tile sees it: how it reads each operand, and along which axes."""

from __future__ import annotations

from typing import NamedTuple

from tilemm.fusion import views
from tilemm.fusion.chain import Gather, Groups, Ragged, TileProduct
from tilemm.fusion.emitter import Term
from tilemm.fusion.jobs import Jobs
from tilemm.fusion.pairings import Pairwise
from tilemm.fusion.views import Access, View, Walk
from tilemm.ir.dtypes import DType
from tilemm.ir.primitives import Gathering, Gram, Grouped, GroupedMatmul, Product, ProductSum, Symmetric


class Accumulated(NamedTuple):
    """What one set of accumulators holds."""

    product: TileProduct
    dtype: DType
    later: tuple[TileProduct, ...] = ()  # the other terms of a ProductSum
    node: int | None = None  # that ProductSum's

    @property
    def ragged(self) -> Ragged:
        return self.product.groups.ragged if self.product.groups else Ragged.NONE


def accumulated(jobs: Jobs, term: Term, fusion_axes: int) -> Accumulated:
    """For a product, a sum of products, or a scatter."""
    position, view = term
    node = jobs.nodes[position]
    if not isinstance(node.op, ProductSum):
        return Accumulated(_tile_product(jobs, term, fusion_axes), node.dtype.compute)
    products = [arg for arg in node.args if not jobs.nodes[arg].dtype.is_number]
    first, *later = (_tile_product(jobs, (product, view), fusion_axes) for product in products)
    return Accumulated(first, node.dtype.compute, tuple(later), position)


def _tile_product(jobs: Jobs, term: Term, fusion_axes: int) -> TileProduct:
    op = jobs.nodes[term[0]].op
    summed = tuple(views.along(axis, size) for axis, size in enumerate(jobs.depth(term[0]), fusion_axes))
    if isinstance(op, Grouped):
        return _grouped(jobs, term, op, summed[0])
    return _dense(jobs, term, op, summed) if isinstance(op, Product) else _scatter(jobs, term, summed)


def _dense(jobs: Jobs, term: Term, op: Product, summed: View) -> TileProduct:
    position, batch = term[0], list(term[1])
    a_shape, b_shape = (jobs.shapes[arg] for arg in jobs.nodes[position].args)
    column = (batch.pop(),) if len(b_shape) > 1 else ()
    row = (batch.pop(),) if len(a_shape) > 1 else ()
    if isinstance(op, Gram):
        a_view, b_view = (*summed, *row), (*summed, *column)
    else:
        a_view = (*views.broadcast(tuple(batch), a_shape[:-2]), *row, *summed)
        b_view = (*views.broadcast(tuple(batch), b_shape[:-2]), *summed, *column)
    a, b = jobs.operand(position, 0, a_view), jobs.operand(position, 1, b_view)
    row_axis, column_axis = row[0].axis if row else None, column[0].axis if column else None
    product = TileProduct(a, b, jobs.depth(position), row_axis, column_axis, op.precision)
    if isinstance(op, Pairwise):
        return product._replace(pairing=op.pairing)
    if isinstance(op, Symmetric) and all(walk.is_whole(a_shape[-2]) for walk in (*row, *column)):
        return product._replace(symmetry=op.sign)
    return product


def _scatter(jobs: Jobs, term: Term, summed: View) -> TileProduct:
    position, (*batch, row, column) = term
    indices = jobs.operand(position, 1, (*batch, *summed))
    terms = jobs.operand(position, 0, (*batch, *summed, column))
    return TileProduct(indices, terms, jobs.depth(position), row.axis, column.axis, None, scatters=True)


def _grouped(jobs: Jobs, term: Term, op: Grouped, summed: Walk) -> TileProduct:
    """The node's arguments are A, B, the sizes of the groups, and any indices of a gather."""
    position, (*group, row, column) = term
    shapes = [jobs.shapes[arg] for arg in jobs.nodes[position].args]

    def indexed(which: int, *others: Walk) -> Access:
        length = shapes[which][0]
        whole = jobs.operand(position, which, (views.along(views.INDEXED, length), *others))
        return whole.changed(lambda access: access._replace(indexed=length))

    gather = None
    if isinstance(op, Gathering):
        gather = Gather(op.side, indexed(3, views.FIXED), shapes[op.side][0])
        op = op.product
    if isinstance(op, GroupedMatmul):
        ragged = Ragged.ROWS
        a, b = jobs.operand(position, 0, (row, summed)), indexed(1, summed, column)
    else:
        ragged = Ragged.DEPTH
        a, b = jobs.operand(position, 0, (summed, row)), jobs.operand(position, 1, (summed, column))
    product = TileProduct(a, b, jobs.depth(position), row.axis, column.axis, op.precision)
    return product._replace(groups=Groups(ragged, indexed(2), gather), group_axis=group[0].axis if group else None)
