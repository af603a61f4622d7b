"""A fusion while it is being put together from jobs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

from tilemm.fusion import limits, views
from tilemm.fusion.chain import Finish, Fusion, Joined
from tilemm.fusion.emitter import Emitter, Scalars, Term
from tilemm.fusion.formula import Step
from tilemm.fusion.jobs import Job
from tilemm.fusion.lowering import emit_terms
from tilemm.fusion.offers import MAX_OUTPUTS, Offer, offer_within
from tilemm.fusion.products import Accumulated
from tilemm.fusion.progress import Progress
from tilemm.fusion.views import Access
from tilemm.ir.graph import without_views
from tilemm.ir.primitives import Product, Reduce


class OpenFusion:
    """Even after its jobs are done, a later fusion can have it store one more value."""

    def __init__(self, first: Offer, progress: Progress, scalars: Scalars) -> None:
        self._progress, self._scalars = progress, scalars
        self._nodes, self._shapes = progress.jobs.nodes, progress.jobs.shapes
        self._shape = first.shape
        self._main = Emitter(self._nodes, scalars)
        self._products: list[Accumulated] = []
        self._full_size: set[Term] = set()
        self._terms: set[Term] = set()
        self._finishes: dict[tuple[int, ...], tuple[Emitter, list[int]]] = {}  # by the axes that they reduce
        self.computations = Counter[tuple[int, ...]]()  # of each product, by its operands, in both passes together
        self.jobs: list[Job] = []
        self.take(first)

    def gains_from(self, offer: Offer) -> bool:
        """Whether the job fits, and shares a product, an operand or a full-size value with those that are here."""
        return self._has_room_for(offer) and self._shares_with(offer)

    def _has_room_for(self, offer: Offer) -> bool:
        main, products = self._main, list(self._products)
        if offer.job.only_if or self.jobs[0].only_if:
            return False
        if offer.shape != self._shape or len(main.inputs) + offer.inputs > limits.MAX_JOINED_INPUTS:
            return False
        if offer.job.target and len(main.outputs) >= MAX_OUTPUTS:
            return False
        if not offer.job.target and len(main.reductions) >= limits.MAX_REDUCTIONS:
            return False
        if limits.products_to_store(offer, self._progress.jobs):
            return False
        if any(limits.slot_of(products, one) is None for one in offer.products.values()):
            return False
        return limits.can_reduce(set(offer.axes).union(*self._finishes), products, len(self._shape))

    def _shares_with(self, offer: Offer) -> bool:
        if offer.products:
            operands = {one.product.a for one in self._products}
            return any(operands & {one.product.a, one.product.b} for one in offer.products.values())
        is_in_registers = (offer.job.node, offer.view) in self._terms  # as a dropout's mask is, which reads nothing
        return is_in_registers or bool(offer.full_size & self._full_size)

    def take(self, offer: Offer) -> None:
        job, given = offer.job, self._reads(offer)
        for term, product in offer.products.items():
            node, slot = self._nodes[term[0]], limits.slot_of(self._products, product)
            assert slot is not None
            given[term] = Step("product", (), product.dtype, slot)
            operands = tuple(without_views(self._nodes, arg) for arg in node.reads)
            self.computations[operands] = 2 if isinstance(node.op, Product) and node.op.recomputed else 1
        self._full_size |= offer.full_size
        self._terms.update(offer.terms)
        emit_terms(self._main, self._shapes, offer.terms, given)
        self.jobs.append(job)
        if job.target:
            self._main.write(None if job.node is None else (job.node, offer.view), job.target.through(offer.view))
            return

        assert job.node is not None and job.reduction
        position, op = job.reduction
        finish, numbers = self._finishes.setdefault(offer.axes, (Emitter(self._nodes, self._scalars), []))
        term = position, views.broadcast(offer.view, self._shapes[position])
        emit_terms(finish, self._shapes, [term], {term: Step("reduced", (), self._nodes[position].dtype, len(numbers))})
        numbers.append(self._main.reduce((job.node, offer.view), op.kind))

    def take_maths_after_reductions(self, excluded: Container[Job]) -> None:
        """A job that waits only for this fusion's reductions goes into the launch that finishes them."""
        progress, reductions = self._progress, sum(job.bit for job in self.jobs if not job.target)
        for job in sorted(progress.waiting.filed_under(reductions), key=lambda job: job.bit):
            waits = progress.jobs.needs(job) & ~progress.done & ~reductions
            if not job.target or job.node is None or waits or job.bit & progress.done or job in excluded:
                continue
            for axes, (finish, _) in self._finishes.items():
                kept = [axis for axis in range(len(self._shape)) if axis not in axes]
                if views.whole_view(job.shape, self._shape, kept) is None:
                    continue
                offer = offer_within(job, progress, self._shape, kept)
                if not offer or offer.products or len(finish.inputs) + offer.inputs > limits.MAX_JOINED_INPUTS:
                    break
                if all(term in finish.emitted for term in offer.reduced):
                    emit_terms(finish, self._shapes, offer.terms, self._reads(offer))
                    finish.write((job.node, offer.view), job.target.through(offer.view))
                    self.jobs.append(job)
                    break

    def close(self, worth_storing: Container[int]) -> None:
        """Later fusions can have its reductions, and those of its costly values that are `worth_storing`."""
        progress, main = self._progress, self._main
        progress.advance(sum(job.bit for job in self.jobs))
        for finish, _ in self._finishes.values():
            for (position, view), step in finish.emitted.items():
                if isinstance(self._nodes[position].op, Reduce) and finish.steps[step].op == "reduced":
                    progress.in_registers[position] = finish, view
        for (position, view), step in main.emitted.items():
            on_every_axis = len(views.axes_of(view)) == len(self._shape)
            whole = on_every_axis and math.prod(self._shapes[position]) == math.prod(self._shape)
            costly = step in main.after_product and not self._nodes[position].op.is_view
            if whole and costly and position in worth_storing:
                progress.in_registers.setdefault(position, (main, view))

    def finished(self) -> Fusion:
        emitters = [finish for finish, _ in self._finishes.values()]
        fast = all(emitter.has_short_outputs for emitter in (self._main, *emitters))
        finishes = tuple(
            Finish(axes, tuple(numbers), finish.finish(finish.has_short_outputs))
            for axes, (finish, numbers) in self._finishes.items()
        )
        products = tuple(product for one in self._products for product in (one.product, *one.later))
        return Fusion(
            self._shape,
            products,
            self._main.finish(fast),
            finishes,
            joined=self._joined(),
            only_if=self.jobs[0].only_if,
        )

    def _joined(self) -> Joined | None:
        if not self._products or (position := self._products[0].node) is None:
            return None
        last = self._nodes[position].args[-1]
        return Joined(self._main.scalar(last, self._products[0].dtype) if self._nodes[last].dtype.is_number else None)

    def _reads(self, offer: Offer) -> dict[Term, Access | Step]:
        stored = {(position, view): self._progress.access_to(position).through(view) for position, view in offer.stored}
        return {**stored, **offer.tables}


def finish_all(opened: Sequence[OpenFusion | Fusion]) -> list[Fusion]:
    """A product that is computed twice, and compared, must be summed in the same order both times."""
    fusions = [one if isinstance(one, Fusion) else one.finished() for one in opened]
    computed = [Counter[tuple[int, ...]]() if isinstance(one, Fusion) else one.computations for one in opened]
    counts, compared = Counter[tuple[int, ...]](), set[tuple[int, ...]]()
    for products, fusion in zip(computed, fusions, strict=True):
        counts.update(products)
        formula = fusion.maths.formula
        if any(formula.steps[step].op == "product" for step in formula.compared):
            compared.update(products)
    repeated = {operands for operands in compared if counts[operands] > 1}
    return [
        replace(fusion, fixed_order=not repeated.isdisjoint(products))
        for products, fusion in zip(computed, fusions, strict=True)
    ]
