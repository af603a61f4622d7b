"""An Offer is what a job would bring into a fusion of some shape: its terms, its products and its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tilemm.fusion import views
from tilemm.fusion.emitter import Term
from tilemm.fusion.jobs import Job
from tilemm.fusion.lowering import expand
from tilemm.fusion.products import Accumulated, accumulated
from tilemm.fusion.progress import Progress
from tilemm.fusion.views import Access, Misfit, View
from tilemm.ir.primitives import (
    Array,
    Position,
    Product,
    ProductSum,
    Reduce,
    Scatter,
    Take,
)
from tilemm.ir.reductions import REDUCTIONS, axes_at_once
from tilemm.ir.shapes import Shape

MAX_OUTPUTS = 4  # of one kernel: more would crowd the accumulators out of the registers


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
    if shape == views.squeezed(job.shape):
        return True
    if job.keeps_its_axes or (view := views.whole_view(job.shape, shape)) is None:
        return False
    axes = _reduced_axes(job, view)
    is_position = job.reduction and REDUCTIONS[job.reduction[1].kind].gives_position
    return len(axes) <= (1 if is_position else axes_at_once(axes, len(shape)))


def _reduced_axes(job: Job, view: View) -> tuple[int, ...]:
    if not job.reduction:
        return ()
    _, op = job.reduction
    return tuple(sorted(views.axes_of(tuple(view[axis] for axis in op.axes))))


def _offer(job: Job, progress: Progress, shape: Shape, axes: Sequence[int] | None = None) -> Offer | None:
    jobs, nodes, required = progress.jobs, progress.jobs.nodes, progress.jobs.required
    if (view := views.whole_view(job.shape, shape, axes)) is None:
        return None
    offer = Offer(job, shape, view, axes=_reduced_axes(job, view))
    if job.node is None:
        return offer

    def is_stored(position: int, from_registers: Callable[[int], bool]) -> bool:
        if position in required:
            return not required[position].jobs & job.bit
        return position in progress.homes or (position in progress.in_registers and from_registers(position))

    in_memory = partial(is_stored, from_registers=lambda position: True)
    offer.terms = expand(nodes, jobs.shapes, (job.node, view), in_memory)
    if sum(at in progress.in_registers and at not in progress.homes for at, _ in offer.terms) > MAX_OUTPUTS:
        # Earlier launches would have to store too much. So it takes only their sums, and does the maths again.
        in_memory = partial(is_stored, from_registers=lambda position: nodes[position].op.sums)
        offer.terms = expand(nodes, jobs.shapes, (job.node, view), in_memory)
    for term in offer.terms:
        position, op = term[0], nodes[term[0]].op
        if in_memory(position):
            if position in required and required[position].jobs & ~progress.done:
                return None
            offer.stored.append(term)
        elif isinstance(op, Product | Scatter | ProductSum) and not jobs.is_empty_sum(position):
            offer.products[term] = accumulated(jobs, term, len(shape))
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
