"""Cuts a Program, for given shapes, into as few fusions as it can.

A fusion starts from one job that is ready to run, and takes every other that shares a product, an operand or a
full-size input with it. Its reductions take the maths that follows them into their finishing launch.

A later fusion can need a value that an earlier one had in registers, as a softmax needs its product. If that value
is on its way to memory anyway, the earlier one stores it unrounded. If it is only reduced, it is computed again.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from tilemm.fusion import chunks, limits, squares, streams, views
from tilemm.fusion.assembly import OpenFusion, finish_all
from tilemm.fusion.chain import Chain, Fusion
from tilemm.fusion.emitter import Scalars, Term
from tilemm.fusion.jobs import Job, Jobs
from tilemm.fusion.offers import Offer, offer_of, offer_within
from tilemm.fusion.progress import Progress
from tilemm.ir.graph import Program, pointwise_sources
from tilemm.ir.shapes import Shape

_TINY = 8  # times smaller than a grouped product's result
_MAX_OFFERS = 32  # for one fusion, so that cutting stays linear where very many jobs are ready


def cut(program: Program, shapes: Sequence[Shape], strides: Sequence[Shape]) -> Chain:
    """`strides` are the arrays', and then those of any results that are not contiguous."""
    jobs, results = Jobs(program, shapes, strides), len(program.results)
    chunked = chunks.find_chunked_operands(jobs)
    middles = streams.find_middles(jobs, results)
    large = squares.large_squares(jobs.nodes, shapes, program.results)
    never_whole = {*chunked, *middles, *(job for job in jobs.all if job.node in large)}
    scalars: Scalars = {}
    fusions = finish_all(_fusions(jobs, chunked, _worth_storing(jobs, never_whole), scalars))

    arrays, buffers = jobs.buffers.arrays, list(jobs.buffers.written)
    for operand in chunked.values():
        fusions = chunks.in_chunks(fusions, operand)
        buffers[operand.buffer - arrays] = buffers[operand.buffer - arrays]._replace(shape=operand.chunk)
    temporaries, most = tuple(buffers[results:]), squares.most_elements(jobs.nodes, shapes, program.results)
    found = {number for number, buffer in enumerate(temporaries, arrays + results) if math.prod(buffer.shape) > most}
    found.update(middles.values())
    chain = Chain(arrays, tuple(buffers[:results]), temporaries, tuple(fusions), tuple(scalars))
    return replace(chain, squares=tuple(sorted(found)), merged=frozenset(jobs.buffers.merged))


def _worth_storing(jobs: Jobs, never_whole: Container[Job]) -> set[int]:
    """The nodes that are on their way to memory anyway, and so may be stored unrounded too."""
    writes = (job for job in jobs.all if job.target and not (job.is_guess or job.only_if or job in never_whole))
    guesses = (job for job in jobs.all if job.is_guess)

    def behind(some: Iterable[Job]) -> set[int]:
        return pointwise_sources(jobs.nodes, (job.node for job in some if job.node is not None))

    return behind(writes) - behind(guesses)


def _fusions(
    jobs: Jobs, chunked: Mapping[Job, chunks.ChunkedOperand], worth_storing: Container[int], scalars: Scalars
) -> list[OpenFusion | Fusion]:
    progress = Progress(jobs, {operand.buffer for operand in chunked.values()})
    opened: list[OpenFusion | Fusion] = []
    while progress.ready:
        if sorting := next((job for job in progress.ready if job.sort), None):
            assert sorting.sort
            opened.append(sorting.sort)
            progress.advance(sorting.bit)
            continue
        if not (chosen := _first_and_others(progress)):
            continue
        first, offers = chosen
        opened.append(fusion := OpenFusion(first, progress, scalars))
        if first.job in chunked:
            fusion.close(worth_storing=())
            for user in chunked[first.job].users:
                offer = offer_of(user, progress)
                assert offer
                opened.append(reader := OpenFusion(offer, progress, scalars))
                reader.close(worth_storing)
            continue
        others = [offer for offer in offers if offer.job not in chunked]
        while joiner := next(filter(fusion.gains_from, others), None):
            others = [offer for offer in others if offer is not joiner]
            fusion.take(joiner)
        fusion.take_maths_after_reductions(excluded=chunked)
        fusion.close(worth_storing)
    assert progress.done.bit_count() == len(jobs.all)
    return opened


def _first_and_others(progress: Progress) -> tuple[Offer, list[Offer]] | None:
    """The offer that starts the next fusion, and those that might join. None if new jobs must store values first."""
    jobs, known = progress.jobs, len(progress.jobs.all)
    offers = _offers(progress)
    if len(jobs.all) > known:  # for a reshape
        return None
    # A product first, since a job with none can often ride along with one.
    first = min(offers, key=lambda offer: (not offer.products, offer.job.node or 0))
    first = next((offer for offer in offers if _goes_before(offer, first)), first)
    if too_much := limits.parts_to_store(first, jobs) or limits.products_to_store(first, jobs):
        for position in too_much:
            jobs.require(position)
        progress.advance(0)
        return None
    return _aligned(first, offers, progress)


def _offers(progress: Progress) -> list[Offer]:
    offers: list[Offer] = []
    for number, job in enumerate(progress.ready):
        if offers and number >= _MAX_OFFERS:
            break
        if offer := offer_of(job, progress):
            offers.append(offer)
    return sorted(offers, key=lambda offer: offer.job.bit)


def _goes_before(offer: Offer, first: Offer) -> bool:
    """What is tiny beside a grouped product, as the routing weights are, so that its epilogue can have them."""
    is_tiny = not offer.products and math.prod(offer.shape) * _TINY <= math.prod(first.shape)
    return is_tiny and any(one.product.groups for one in first.products.values())


def _aligned(first: Offer, offers: list[Offer], progress: Progress) -> tuple[Offer, list[Offer]]:
    """Jobs that see one value in different shapes can share a fusion whose axes are split for all of them."""

    def sources(offer: Offer) -> set[Term]:
        return set(offer.products or offer.full_size)

    def within(offer: Offer, shape: Shape) -> Offer | None:
        return offer if offer.shape == shape else offer_within(offer.job, progress, shape)

    for other in offers:
        related = not {node for node, _ in sources(first)}.isdisjoint(node for node, _ in sources(other))
        if related and (shape := views.refined(first.shape, other.shape)) and shape != first.shape:
            one, two = within(first, shape), within(other, shape)
            if one and two and sources(one) & sources(two) and not limits.products_to_store(one, progress.jobs):
                first = one
    others = (within(offer, first.shape) for offer in offers if offer.job is not first.job)
    return first, [offer for offer in others if offer]
