"""Works a job out as far as what it would bring into a fusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilemm.fusion import views
from tilemm.fusion.chain import Gather, Groups, Ragged, TileProduct
from tilemm.fusion.emitter import Term
from tilemm.fusion.jobs import Job, Jobs
from tilemm.fusion.lowering import expand
from tilemm.fusion.pairings import Pairwise
from tilemm.fusion.progress import Progress
from tilemm.fusion.views import Access, Misfit, View, Walk
from tilemm.ir.dtypes import DType
from tilemm.ir.primitives import (
    Array,
    Gathering,
    Gram,
    Grouped,
    GroupedMatmul,
    Position,
    Product,
    ProductSum,
    Reduce,
    Scatter,
    Symmetric,
    Take,
)
from tilemm.ir.reductions import REDUCTIONS, axes_at_once
from tilemm.ir.shapes import Shape

MAX_OUTPUTS = 4  # of one kernel: more would crowd the accumulators out of the registers


class Accumulated(NamedTuple):
    """What one set of accumulators holds."""

    product: TileProduct
    dtype: DType
    later: tuple[TileProduct, ...] = ()  # the other terms of a ProductSum
    node: int | None = None  # and that


@dataclass
class Offer:
    job: Job
    shape: Shape  # the fusion's
    view: View
    terms: list[Term] = field(default_factory=list)
    stored: list[Term] = field(default_factory=list)  # of those, the ones that an earlier launch computed
    tables: dict[Term, Access] = field(default_factory=dict)  # of its gathers
    products: dict[Term, Accumulated] = field(default_factory=dict)
    reduced: list[Term] = field(default_factory=list)  # by the fusion that is being made
    full_size: set[Term] = field(default_factory=set)  # inputs that vary along every axis
    inputs: int = 0
    axes: tuple[int, ...] = ()  # that it reduces


def offer_of(job: Job, progress: Progress) -> Offer | None:
    """With the job's own axes, split where its reshapes need that. None if it must wait for a value."""
    shape = views.squeezed(job.shape)
    while True:
        try:
            return _offer(job, progress, shape)
        except Misfit as misfit:
            if misfit.split:
                axis, inner = misfit.split
                shape = (*shape[:axis], shape[axis] // inner, inner, *shape[axis + 1 :])
            if not (misfit.split and _can_split_into(job, shape)):
                progress.jobs.require(misfit.position)
                progress.advance(0)
                return None


def offer_within(job: Job, progress: Progress, shape: Shape, axes: Sequence[int] | None = None) -> Offer | None:
    """For a fusion of this shape, along these of its axes or all."""
    try:
        return _offer(job, progress, shape, axes) if axes is not None or _can_split_into(job, shape) else None
    except Misfit:
        return None


def _can_split_into(job: Job, shape: Shape) -> bool:
    view = views.whole_view(job.shape, shape)
    if shape == views.squeezed(job.shape) or view is None or job.keeps_its_axes:
        return shape == views.squeezed(job.shape)
    axes = _reduced_axes(job, view)
    is_position = job.reduction and REDUCTIONS[job.reduction[1].kind].gives_position
    return len(axes) <= (1 if is_position else axes_at_once(axes, len(shape)))


def _reduced_axes(job: Job, view: View) -> tuple[int, ...]:
    return tuple(sorted(views.axes_of(tuple(view[axis] for axis in job.reduction[1].axes)))) if job.reduction else ()


def _offer(job: Job, progress: Progress, shape: Shape, axes: Sequence[int] | None = None) -> Offer | None:
    jobs, nodes, required = progress.jobs, progress.jobs.nodes, progress.jobs.required
    if (view := views.whole_view(job.shape, shape, axes)) is None:
        return None
    offer = Offer(job, shape, view, axes=_reduced_axes(job, view))
    if job.node is None:
        return offer

    def in_memory(position: int) -> bool:
        if position in required:
            return not required[position].jobs & job.bit
        worth_storing = not sums_only or nodes[position].op.sums
        return position in progress.homes or (position in progress.in_registers and worth_storing)

    # Where it would take many values from earlier registers, it takes only sums and does the maths again.
    for sums_only in (False, True):  # noqa: B007
        offer.terms = expand(nodes, jobs.shapes, (job.node, offer.view), in_memory)
        if sum(p in progress.in_registers and p not in progress.homes for p, _ in offer.terms) <= MAX_OUTPUTS:
            break
    for term in offer.terms:
        position, op = term[0], nodes[term[0]].op
        if in_memory(position):
            if position in required and required[position].jobs & ~progress.done:
                return None
            offer.stored.append(term)
        elif isinstance(op, Product | Scatter) and not jobs.is_empty_sum(position):
            offer.products[term] = Accumulated(_product(jobs, term, len(shape)), nodes[position].dtype.compute)
        elif isinstance(op, ProductSum):
            terms = [arg for arg in nodes[position].args if not nodes[arg].dtype.is_number]
            first, *later = (_product(jobs, (arg, term[1]), len(shape)) for arg in terms)
            offer.products[term] = Accumulated(first, nodes[position].dtype.compute, tuple(later), position)
        elif isinstance(op, Take):
            offer.tables[term] = jobs.table(position, op, term[1])
            offer.inputs += 1
        elif isinstance(op, Reduce) and not jobs.is_empty_sum(position):
            offer.reduced.append(term)
        if in_memory(position) or isinstance(op, Array | Position):
            offer.inputs += 1
            if not isinstance(op, Position) and views.axes_of(term[1]) == views.axes_of(offer.view):
                offer.full_size.add(term)
    return offer


def _product(jobs: Jobs, term: Term, fusion_axes: int) -> TileProduct:
    position, batch, depth = term[0], list(term[1]), jobs.depth(term[0])
    op, summed = jobs.nodes[position].op, tuple(views.along(fusion_axes + i, size) for i, size in enumerate(depth))
    if not isinstance(op, Product):
        *batch, down, across = batch
        indices, rows = (
            jobs.operand(position, 1, (*batch, *summed)),
            jobs.operand(position, 0, (*batch, *summed, across)),
        )
        return TileProduct(indices, rows, depth, down.axis, across.axis, None, scatters=True)
    if isinstance(op, Grouped):
        return _grouped_product(jobs, term, op, summed[0])
    a_shape, b_shape = (jobs.shapes[arg] for arg in jobs.nodes[position].args)
    column = (batch.pop(),) if len(b_shape) > 1 else ()
    row = (batch.pop(),) if len(a_shape) > 1 else ()
    if isinstance(op, Gram):
        a_view, b_view = (*summed, *row), (*summed, *column)
    else:
        a_view = (*views.broadcast(tuple(batch), a_shape[:-2]), *row, *summed)
        b_view = (*views.broadcast(tuple(batch), b_shape[:-2]), *summed, *column)
    a, b = jobs.operand(position, 0, a_view), jobs.operand(position, 1, b_view)
    product = TileProduct(a, b, depth, row[0].axis if row else None, column[0].axis if column else None, op.precision)
    if isinstance(op, Pairwise):
        return product._replace(pairing=op.pairing)
    if isinstance(op, Symmetric) and all(x == views.along(x.axis or 0, a_shape[-2]) for x in (*row, *column)):
        return product._replace(symmetry=op.sign)
    return product


def _grouped_product(jobs: Jobs, term: Term, op: Grouped, summed: Walk) -> TileProduct:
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
        ragged, a, b = Ragged.ROWS, jobs.operand(position, 0, (row, summed)), indexed(1, summed, column)
    else:
        ragged, a, b = (
            Ragged.DEPTH,
            jobs.operand(position, 0, (summed, row)),
            jobs.operand(position, 1, (summed, column)),
        )
    product = TileProduct(a, b, jobs.depth(position), row.axis, column.axis, op.precision)
    return product._replace(groups=Groups(ragged, indexed(2), gather), group_axis=group[0].axis if group else None)
