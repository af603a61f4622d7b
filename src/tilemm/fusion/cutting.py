"""Cuts a Program, for given shapes, into as few stages as it can.

A stage starts from one job that is ready to run, and takes every other that shares a product, an operand or a
full-size input with it. Its reductions take the maths that follows them into their finishing launch.

A later stage can need a value that an earlier one had in registers, as a softmax needs its product. If that value
is on its way to memory anyway, the earlier stage stores it unrounded. If it is only reduced, it is computed again.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tilemm.fusion import chunks, views
from tilemm.fusion.agenda import Agenda
from tilemm.fusion.chain import Chain, Finish, Product, Stage
from tilemm.fusion.emitter import MAX_INPUTS, Emitter, Term, arguments_of, expand
from tilemm.fusion.formula import Step
from tilemm.fusion.jobs import Home, Job, Jobs
from tilemm.fusion.views import Access, View, Walk
from tilemm.ir.dtypes import FLOAT32, DType
from tilemm.ir.graph import (
    AGAIN,
    PRODUCT_OPS,
    STREAMED,
    SUMMING_OPS,
    VIEW_OPS,
    Program,
    pointwise_sources,
    without_views,
)
from tilemm.ir.shapes import Shape

_MAX_OUTPUTS, _MAX_REDUCTIONS = 4, 8  # of one kernel: more would crowd the sums out of the registers
_MAX_REDUCED_BATCH_AXES = 2  # a kernel has no more
_MAX_OFFERS = 32  # for one stage, so that cutting stays linear where very many jobs are ready
Summed = tuple[Product, DType]
Key = TypeVar("Key")


def lower(program: Program, shapes: Sequence[Shape], scattered: Collection[int] = ()) -> Chain:
    """`scattered` are the arrays whose leading axes cannot be walked as one."""
    return _Cutter(Jobs(program, shapes, scattered), len(program.results)).chain()


@dataclass
class _Offer:
    """A job, worked out as far as what it would bring into a stage."""

    job: Job
    view: View
    terms: list[Term] = field(default_factory=list)
    stored: list[Term] = field(default_factory=list)  # of those, the ones that an earlier launch computed
    products: dict[Term, Summed] = field(default_factory=dict)
    reduced: list[Term] = field(default_factory=list)  # by the stage that is being made
    full_size: set[Term] = field(default_factory=set)  # inputs that vary along every axis
    inputs: int = 0
    axes: tuple[int, ...] = ()  # that it reduces


@dataclass
class _Draft:
    shape: Shape
    main: Emitter
    products: list[Summed] = field(default_factory=list)
    origins: Counter[tuple[int, ...]] = field(default_factory=Counter)  # the passes that compute each product
    full_size: set[Term] = field(default_factory=set)
    finishes: dict[tuple[int, ...], tuple[Emitter, list[int]]] = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)


class _Cutter:
    def __init__(self, jobs: Jobs, results: int) -> None:
        self.jobs, self.nodes, self.shapes, self.results = jobs, jobs.nodes, jobs.shapes, results
        self.done = 0
        self.ready: list[Job] = []  # the earliest in the program first
        self.waiting = Agenda[Job]()
        self.rounded_due = Agenda[tuple[tuple[int, DType], Home]]()
        self.required_due = Agenda[tuple[int, Home]]()
        self.drafts: list[_Draft] = []
        self.scalars: dict[tuple[int, DType], int] = {}
        self.homes: dict[int, Home] = {}  # the nodes that are in memory unrounded
        self.in_registers: dict[int, tuple[Emitter, View]] = {}  # and those that an earlier launch could store
        self.streams: dict[Job, chunks.Stream] = {}
        self.stream_users: dict[Job, list[Job]] = {}
        self._find_streams()
        writes = [job for job in jobs.all if job.target and job not in self.streams]
        self.written = pointwise_sources(self.nodes, (job.node for job in writes if job.node is not None))

    def chain(self) -> Chain:
        self._advance(0)
        while self.ready:
            self._next_stage()
        assert self.done.bit_count() == len(self.jobs.all)
        stages, buffers = self._stages(), list(self.jobs.buffers)
        for stream in self.streams.values():
            number = stream.buffer - self.jobs.arrays
            stages = chunks.in_chunks(stages, stream)
            buffers[number] = buffers[number]._replace(shape=stream.chunk)
        results, temporaries = buffers[: self.results], buffers[self.results :]
        return Chain(self.jobs.arrays, tuple(results), tuple(temporaries), tuple(stages), tuple(self.scalars))

    def _find_streams(self) -> None:
        """A large operand that is marked as streamed has a stage to itself, and so has each product that uses it."""
        jobs = self.jobs
        for operand, users in jobs.users.items():
            node = self.nodes[operand]
            if (node.op, node.detail) != ("astype", STREAMED):
                continue
            home = jobs.rounded[operand, node.dtype]
            sums = sum(math.prod(self.shapes[user]) * node.dtype.compute.size for user in users)
            chunk = chunks.chunk_shape(self.shapes[operand], node.dtype, sums)
            if chunk != self.shapes[operand]:
                assert home.access.buffer is not None
                maker = jobs.all[home.jobs.bit_length() - 1]
                first = len(jobs.all)
                for user in users:
                    jobs.require(user)
                self.stream_users[maker] = jobs.all[first:]
                for job in jobs.all[first:]:
                    maker.after |= jobs.needs(job) & ~maker.bit
                self.streams[maker] = chunks.Stream(home.access.buffer, self.shapes[operand], chunk)

    def _advance(self, finished: int) -> None:
        """Takes note of these finished jobs and of any new ones: what is ready now, and what is in memory."""
        jobs = self.jobs
        new = jobs.all[self.waiting.added :]
        finished |= sum(job.bit for job in new if 0 in job.shape)
        self.done |= finished
        for job in new:
            self.waiting.add(job, jobs.needs(job), self.done)
        ready = (*self.ready, *self.waiting.newly_ready(finished, self.done))
        self.ready = sorted((job for job in ready if not job.bit & self.done), key=lambda job: job.node or 0)

        def now_stored(homes: Mapping[Key, Home], due: Agenda[tuple[Key, Home]]) -> list[tuple[Key, Home]]:
            for entry in itertools.islice(homes.items(), due.added, None):
                due.add(entry, entry[1].jobs, self.done)
            return due.newly_ready(finished, self.done)

        streamed = {stream.buffer for stream in self.streams.values()}
        for (position, dtype), home in now_stored(jobs.rounded, self.rounded_due):
            node = self.nodes[position]
            unrounded = dtype is node.dtype.compute or (node.op == "astype" and dtype is node.dtype)
            if unrounded and node.op != "array" and home.access.buffer not in streamed:
                self.homes.setdefault(position, home)
        self.homes.update(now_stored(jobs.required, self.required_due))

    def _next_stage(self) -> None:
        offers: list[_Offer] = []
        for number, job in enumerate(self.ready):
            if offers and number >= _MAX_OFFERS:
                break
            offers += filter(None, [self._offer(job, views.whole_view(job.shape))])
        offers.sort(key=lambda offer: offer.job.bit)
        # A product first, since a job with none can often ride along with one.
        seed = min(offers, key=lambda offer: (not offer.products, offer.job.node or 0))
        if misfits := self._parts(seed) or self._misfits(seed):
            for position in misfits:
                self.jobs.require(position)
            self._advance(0)
            return

        draft = self._start(seed)
        if seed.job in self.streams:
            self._close(draft)
            for user in self.stream_users[seed.job]:
                offer = self._offer(user, views.whole_view(user.shape))
                assert offer
                self._close(self._start(offer))
            return
        others = [offer for offer in offers if offer is not seed and offer.job not in self.streams]
        while joiner := next((offer for offer in others if self._can_join(draft, offer)), None):
            others = [offer for offer in others if offer is not joiner]
            self._take(draft, joiner)
        self._add_maths_after_reductions(draft)
        self._close(draft)

    def _offer(self, job: Job, view: View) -> _Offer | None:
        """None if the job must wait for a value that it cannot compute itself."""
        offer, required = _Offer(job, view), self.jobs.required
        if job.node is None:
            return offer

        def in_memory(position: int) -> bool:
            if position in required:
                return not required[position].jobs & job.bit
            worth_storing = not sums_only or self.nodes[position].op in SUMMING_OPS
            return position in self.homes or (position in self.in_registers and worth_storing)

        # Where it would take many values from earlier registers, it takes their sums and does the maths again.
        for sums_only in (False, True):  # noqa: B007
            offer.terms = expand(self.nodes, self.shapes, (job.node, view), in_memory)
            if sum(p in self.in_registers and p not in self.homes for p, _ in offer.terms) <= _MAX_OUTPUTS:
                break
        for term in offer.terms:
            position, op = term[0], self.nodes[term[0]].op
            if in_memory(position):
                if position in required and required[position].jobs & ~self.done:
                    return None
                offer.stored.append(term)
            elif op in PRODUCT_OPS and not self.jobs.is_empty_sum(position):
                offer.products[term] = self._product(*term, len(views.squeezed(job.shape)))
            elif op == "reduce" and not self.jobs.is_empty_sum(position):
                offer.reduced.append(term)
            if in_memory(position) or op in ("array", "position"):
                offer.inputs += 1
                if op != "position" and views.axes_of(term[1]) == views.axes_of(view):
                    offer.full_size.add(term)
        if job.reduction is not None:
            walks = [view[axis] for axis in self.nodes[job.reduction].detail[1]]
            offer.axes = tuple(sorted(views.axes_of(tuple(walks))))
        return offer

    def _product(self, position: int, view: View, stage_axes: int) -> Summed:
        node, depth = self.nodes[position], self.jobs.depth(position)
        a_shape, b_shape = (self.shapes[arg] for arg in node.args)
        summed = tuple(Walk(stage_axes + axis) for axis in range(len(depth)))
        batch = list(view)
        column = (batch.pop(),) if len(b_shape) > 1 else ()
        row = (batch.pop(),) if len(a_shape) > 1 else ()
        if node.op == "gram":
            a_view, b_view = (*summed, *row), (*summed, *column)
        else:
            a_view = (*views.broadcast(tuple(batch), a_shape[:-2]), *row, *summed)
            b_view = (*views.broadcast(tuple(batch), b_shape[:-2]), *summed, *column)
        a, b = self.jobs.operand(position, 0, a_view), self.jobs.operand(position, 1, b_view)
        axes = row[0].axis if row else None, column[0].axis if column else None
        return Product(a, b, depth, *axes, node.precision), node.dtype.compute

    def _parts(self, offer: _Offer) -> set[int]:
        """Of a job with too many products or inputs for one kernel, such as a long sum, the parts to store first."""
        if len(offer.products) <= 2 and offer.inputs <= MAX_INPUTS:
            return set()
        stored, parts = set(offer.stored), set[int]()
        products: dict[Term, frozenset[Summed]] = {}
        inputs: dict[Term, frozenset[Term]] = {}

        def gather(term: Term, below: Sequence[Term], own: Sequence[Summed] = ()) -> None:
            products[term] = frozenset(own).union(*(products.get(arg, ()) for arg in below))
            inputs[term] = frozenset(() if below or own else [term]).union(*(inputs.get(arg, ()) for arg in below))

        def store(term: Term) -> None:
            gather(term, ())
            if self.nodes[term[0]].op in VIEW_OPS:
                store(*arguments_of(self.nodes, self.shapes, *term))
            else:
                parts.add(term[0])

        for term in offer.terms:
            below = [] if term in stored else arguments_of(self.nodes, self.shapes, *term)
            gather(term, below, [offer.products[term]] if term in offer.products else [])
            while len(products[term]) > 2:
                store(max(below, key=lambda arg: len(products.get(arg, ()))))
                gather(term, below)
            if below and term != offer.terms[-1] and len(inputs[term]) > MAX_INPUTS // 3:
                store(term)
        return parts

    def _misfits(self, offer: _Offer) -> set[int]:
        """The products that one kernel cannot compute for this job. They get stages of their own."""
        kept: list[Summed] = []
        misfits = set()
        for (position, view), summed in reversed(offer.products.items()):
            repeats = views.axes_of(view) != views.axes_of(offer.view)
            if repeats or _slot(kept, summed) is None or not _can_reduce(offer.axes, kept, len(offer.view)):
                misfits.add(position)
        return misfits

    def _can_join(self, draft: _Draft, offer: _Offer) -> bool:
        main, products = draft.main, list(draft.products)
        if views.squeezed(offer.job.shape) != draft.shape or len(main.inputs) + offer.inputs > MAX_INPUTS // 2:
            return False
        if len(main.outputs) >= _MAX_OUTPUTS if offer.job.target else len(main.reductions) >= _MAX_REDUCTIONS:
            return False
        if self._misfits(offer) or any(_slot(products, summed) is None for summed in offer.products.values()):
            return False
        if not _can_reduce(set(offer.axes).union(*draft.finishes), products, len(draft.shape)):
            return False
        operands = {product.a for product, _ in draft.products}
        shares_operand = any(operands & {product.a, product.b} for product, _ in offer.products.values())
        return shares_operand or (not offer.products and bool(offer.full_size & draft.full_size))

    def _start(self, offer: _Offer) -> _Draft:
        draft = _Draft(views.squeezed(offer.job.shape), Emitter(self.nodes, self.shapes, self.scalars))
        self._take(draft, offer)
        return draft

    def _take(self, draft: _Draft, offer: _Offer) -> None:
        given: dict[Term, Access | Step] = self._reads(offer)
        for term, summed in offer.products.items():
            slot = _slot(draft.products, summed)
            assert slot is not None
            given[term] = Step("product", (), summed[1], slot)
            node = self.nodes[term[0]]
            draft.origins[tuple(without_views(self.nodes, arg) for arg in node.args)] = 1 + (node.detail[-1:] == AGAIN)
        draft.full_size |= offer.full_size
        draft.main.add(offer.terms, given)
        job = offer.job
        draft.jobs.append(job)
        if job.target:
            draft.main.write(None if job.node is None else (job.node, offer.view), job.target.through(offer.view))
            return

        assert job.node is not None and job.reduction is not None
        node = self.nodes[job.reduction]
        finish, numbers = draft.finishes.setdefault(offer.axes, (Emitter(self.nodes, self.shapes, self.scalars), []))
        term = job.reduction, views.broadcast(offer.view, self.shapes[job.reduction])
        finish.add([term], {term: Step("reduced", (), node.dtype, len(numbers))})
        numbers.append(draft.main.reduce((job.node, offer.view), node.detail[0]))

    def _reads(self, offer: _Offer) -> dict[Term, Access | Step]:
        for position, _ in offer.stored:
            if position not in self.homes:
                node, (emitter, view) = self.nodes[position], self.in_registers[position]
                access = self.jobs.new_buffer(position, node.dtype if node.op == "astype" else node.dtype.compute)
                emitter.write((position, view), access.through(view))
                self.homes[position] = Home(access, 0)
        return {(position, view): self.homes[position].access.through(view) for position, view in offer.stored}

    def _add_maths_after_reductions(self, draft: _Draft) -> None:
        reductions = sum(job.bit for job in draft.jobs if not job.target)
        for job in sorted(self.waiting.filed_under(reductions), key=lambda job: job.bit):
            waits = self.jobs.needs(job) & ~self.done & ~reductions
            if not job.target or job.node is None or waits or job.bit & self.done or job in self.streams:
                continue
            for axes, (finish, _) in draft.finishes.items():
                kept = [axis for axis in range(len(draft.shape)) if axis not in axes]
                if views.squeezed(job.shape) != tuple(draft.shape[axis] for axis in kept):
                    continue
                offer = self._offer(job, views.whole_view(job.shape, kept))
                if not offer or offer.products or len(finish.inputs) + offer.inputs > MAX_INPUTS // 2:
                    break
                if all(term in finish.emitted for term in offer.reduced):
                    finish.add(offer.terms, self._reads(offer))
                    finish.write((job.node, offer.view), job.target.through(offer.view))
                    draft.jobs.append(job)
                    break

    def _close(self, draft: _Draft) -> None:
        self.drafts.append(draft)
        self._advance(sum(job.bit for job in draft.jobs))
        for finish, _ in draft.finishes.values():
            for position, view in finish.emitted:
                if self.nodes[position].op == "reduce" and finish.steps[finish.emitted[position, view]].op == "reduced":
                    self.in_registers[position] = finish, view
        if any(job in self.streams for job in draft.jobs):
            return
        for (position, view), step in draft.main.emitted.items():
            whole = len(views.axes_of(view)) == len(draft.shape) and math.prod(self.shapes[position]) == math.prod(
                draft.shape
            )
            costly = step in draft.main.after_product and self.nodes[position].op not in VIEW_OPS
            if whole and costly and position in self.written:
                self.in_registers.setdefault(position, (draft.main, view))

    def _stages(self) -> list[Stage]:
        stages, compared = [], set()
        for draft in self.drafts:
            emitters = [finish for finish, _ in draft.finishes.values()]
            fast = all(emitter.has_short_outputs for emitter in (draft.main, *emitters))
            finishes = tuple(
                Finish(axes, tuple(numbers), finish.finish(finish.has_short_outputs))
                for axes, (finish, numbers) in draft.finishes.items()
            )
            maths = draft.main.finish(fast)
            stages.append(Stage(draft.shape, tuple(product for product, _ in draft.products), maths, finishes))
            if any(maths.formula.steps[step].op == "product" for step in maths.formula.compared):
                compared |= set(draft.origins)
        counts = Counter(origin for draft in self.drafts for origin in draft.origins.elements())
        steady = {origin for origin in compared if counts[origin] > 1}
        return [replace(s, steady=not steady.isdisjoint(d.origins)) for s, d in zip(stages, self.drafts, strict=True)]


def _slot(products: list[Summed], summed: Summed) -> int | None:
    """The product's number among a kernel's, to which it is added if it is new. None if it cannot be."""
    product, sum_type = summed

    def form(product: Product) -> tuple[object, ...]:
        return product.row_axis, product.column_axis, product.a.dtype, product.b.dtype, product.precision

    # A split float32 product adds its two small parts in the order of its operands, so that must stay.
    if products and form(product) != form(products[0][0]) and product.a.dtype is not FLOAT32:
        product = product.swapped()
    if (product, sum_type) not in products:
        if len(products) > 1 or any((form(product), sum_type) != (form(other), dtype) for other, dtype in products):
            return None
        products.append((product, sum_type))
    return products.index((product, sum_type))


def _can_reduce(axes: Collection[int], products: list[Summed], stage_axes: int) -> bool:
    in_tile = (products[0][0].row_axis, products[0][0].column_axis) if products else (stage_axes - 1,)
    return sum(axis not in in_tile for axis in axes) <= _MAX_REDUCED_BATCH_AXES
