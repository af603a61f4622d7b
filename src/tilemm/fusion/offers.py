"""Works a job out as far as what it would bring into a fusion."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilemm.fusion import views
from tilemm.fusion.chain import TileProduct
from tilemm.fusion.emitter import Term
from tilemm.fusion.jobs import Job, Jobs
from tilemm.fusion.lowering import expand
from tilemm.fusion.progress import Progress
from tilemm.fusion.views import View, Walk
from tilemm.ir.dtypes import DType
from tilemm.ir.primitives import Array, Gram, Position, Product, Reduce

MAX_OUTPUTS = 4  # of one kernel: more would crowd the accumulators out of the registers
Accumulated = tuple[TileProduct, DType]  # with its accumulators' type


@dataclass
class Offer:
    job: Job
    view: View
    terms: list[Term] = field(default_factory=list)
    stored: list[Term] = field(default_factory=list)  # of those, the ones that an earlier launch computed
    products: dict[Term, Accumulated] = field(default_factory=dict)
    reduced: list[Term] = field(default_factory=list)  # by the fusion that is being made
    full_size: set[Term] = field(default_factory=set)  # inputs that vary along every axis
    inputs: int = 0
    axes: tuple[int, ...] = ()  # that it reduces


def offer_of(job: Job, progress: Progress, view: View | None = None) -> Offer | None:
    """None if the job must wait for a value that it cannot compute itself."""
    jobs, nodes, required = progress.jobs, progress.jobs.nodes, progress.jobs.required
    offer = Offer(job, views.whole_view(job.shape) if view is None else view)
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
        elif isinstance(op, Product) and not jobs.is_empty_sum(position):
            offer.products[term] = _product(jobs, op, term, len(views.squeezed(job.shape)))
        elif isinstance(op, Reduce) and not jobs.is_empty_sum(position):
            offer.reduced.append(term)
        if in_memory(position) or isinstance(op, Array | Position):
            offer.inputs += 1
            if not isinstance(op, Position) and views.axes_of(term[1]) == views.axes_of(offer.view):
                offer.full_size.add(term)
    if job.reduction:
        offer.axes = tuple(sorted(views.axes_of(tuple(offer.view[axis] for axis in job.reduction[1].axes))))
    return offer


def _product(jobs: Jobs, op: Product, term: Term, fusion_axes: int) -> Accumulated:
    position, batch = term[0], list(term[1])
    a_shape, b_shape = (jobs.shapes[arg] for arg in jobs.nodes[position].args)
    depth = op.depth(a_shape)
    summed = tuple(Walk(fusion_axes + axis) for axis in range(len(depth)))
    column = (batch.pop(),) if len(b_shape) > 1 else ()
    row = (batch.pop(),) if len(a_shape) > 1 else ()
    if isinstance(op, Gram):
        a_view, b_view = (*summed, *row), (*summed, *column)
    else:
        a_view = (*views.broadcast(tuple(batch), a_shape[:-2]), *row, *summed)
        b_view = (*views.broadcast(tuple(batch), b_shape[:-2]), *summed, *column)
    a, b = jobs.operand(position, 0, a_view), jobs.operand(position, 1, b_view)
    axes = row[0].axis if row else None, column[0].axis if column else None
    return TileProduct(a, b, depth, *axes, op.precision), jobs.nodes[position].dtype.compute
