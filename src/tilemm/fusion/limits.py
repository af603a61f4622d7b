"""What one kernel can do, and which values must be stored first so that a job fits."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilemm.fusion import views
from tilemm.fusion.chain import Ragged
from tilemm.fusion.emitter import MAX_INPUTS, Term
from tilemm.fusion.jobs import Jobs
from tilemm.fusion.lowering import arguments_of
from tilemm.fusion.offers import Accumulated, Offer
from tilemm.fusion.views import Access
from tilemm.ir.dtypes import FLOAT32

MAX_PRODUCTS = 2
MAX_REDUCTIONS = 8  # more would crowd the accumulators out of the registers
MAX_JOINED_INPUTS = MAX_INPUTS // 2  # beyond this, sharing a kernel no longer pays
_MAX_PART_INPUTS = MAX_INPUTS // 3  # an op has up to three arguments
_MAX_REDUCED_BATCH_AXES = 2  # a kernel has no more


def parts_to_store(offer: Offer, jobs: Jobs) -> set[int]:
    """Of a job with too many products or inputs for one kernel, such as a long sum, the parts to store first."""
    if len(offer.products) <= MAX_PRODUCTS and offer.inputs <= MAX_INPUTS:
        return set()
    stored, parts = set(offer.stored), set[int]()
    products: dict[Term, frozenset[Accumulated]] = {}
    inputs: dict[Term, frozenset[Term]] = {}

    def gather(term: Term, below: Sequence[Term], own: Sequence[Accumulated] = ()) -> None:
        products[term] = frozenset(own).union(*(products.get(arg, ()) for arg in below))
        inputs[term] = frozenset(() if below or own else [term]).union(*(inputs.get(arg, ()) for arg in below))

    def store(term: Term) -> None:
        gather(term, ())
        if jobs.nodes[term[0]].op.is_view:
            store(*arguments_of(jobs.nodes, jobs.shapes, term))
        else:
            parts.add(term[0])

    for term in offer.terms:
        below = [] if term in stored else arguments_of(jobs.nodes, jobs.shapes, term)
        gather(term, below, [offer.products[term]] if term in offer.products else [])
        while len(products[term]) > MAX_PRODUCTS:
            store(max(below, key=lambda arg: len(products.get(arg, ()))))
            gather(term, below)
        if below and term != offer.terms[-1] and len(inputs[term]) > _MAX_PART_INPUTS:
            store(term)
    return parts


def misfits(offer: Offer, jobs: Jobs) -> set[int]:
    """The products that one kernel cannot compute for this job. They get fusions of their own."""
    kept: list[Accumulated] = []
    found = set()
    for (position, view), product in reversed(offer.products.items()):
        repeats = views.axes_of(view) != views.axes_of(offer.view)
        own = -2 if product.product.scatters else 0 if product.product.groups else None
        if own is not None and view[own] != views.along(view[own].axis or 0, jobs.shapes[position][own]):
            found.add(position)  # an index or a group's start must count along the kernel's own axis
        elif repeats or slot_of(kept, product) is None or not can_reduce(offer.axes, kept, len(offer.shape)):
            found.add(position)
    return found


def slot_of(products: list[Accumulated], wanted: Accumulated) -> int | None:
    """The product's number among a kernel's, to which it is added if it is new. None if it cannot be."""

    def form(one: Accumulated) -> tuple[object, ...]:
        product = one.product
        types = *map(_type_of, (product.a, product.b)), product.precision, one.dtype
        return product.row_axis, product.column_axis, product.groups, product.pairing, *types

    if (
        any(one.later or one.product.scatters or _ragged(one) is Ragged.DEPTH for one in (wanted, *products))
        and products
    ):
        return 0 if products == [wanted] else None
    # A split float32 product adds its two small parts in the order of its operands, so that must stay.
    if (
        products
        and form(wanted) != form(products[0])
        and wanted.product.a.dtype is not FLOAT32
        and not wanted.product.groups
    ):
        wanted = wanted._replace(product=wanted.product.swapped())
    if wanted not in products:
        if len(products) == MAX_PRODUCTS or any(form(wanted) != form(other) for other in products):
            return None
        products.append(wanted)
    return products.index(wanted)


def _type_of(operand: Access) -> object:
    coding = operand.coding
    return (coding.op, coding.dtype, *(part.dtype for part in coding.parts)) if coding else operand.dtype


def can_reduce(axes: Collection[int], products: list[Accumulated], fusion_axes: int) -> bool:
    if products and _ragged(products[0]) is Ragged.ROWS and products[0].product.row_axis in axes:
        return False  # its tiles start on any row, so they have no fixed places for their partials
    in_tile = (products[0].product.row_axis, products[0].product.column_axis) if products else (fusion_axes - 1,)
    is_grouped = bool(products) and _ragged(products[0]) is not Ragged.NONE  # the groups take a batch axis
    return sum(axis not in in_tile for axis in axes) <= (0 if is_grouped else _MAX_REDUCED_BATCH_AXES)


def _ragged(one: Accumulated) -> Ragged:
    return one.product.groups.ragged if one.product.groups else Ragged.NONE
