"""What one kernel can do, and which values must be stored first so that a job fits."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilemm.fusion import views
from tilemm.fusion.chain import Ragged, TileProduct
from tilemm.fusion.emitter import MAX_INPUTS, Term
from tilemm.fusion.jobs import Jobs
from tilemm.fusion.lowering import arguments_of
from tilemm.fusion.offers import Offer
from tilemm.fusion.products import Accumulated
from tilemm.fusion.views import Access, View
from tilemm.ir.dtypes import FLOAT32
from tilemm.ir.shapes import Shape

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

    def note(term: Term, below: Sequence[Term], own: Sequence[Accumulated] = ()) -> None:
        products[term] = frozenset(own).union(*(products.get(arg, ()) for arg in below))
        inputs[term] = frozenset(() if below or own else [term]).union(*(inputs.get(arg, ()) for arg in below))

    def store(term: Term) -> None:
        note(term, ())
        if jobs.nodes[term[0]].op.is_view:
            store(*arguments_of(jobs.nodes, jobs.shapes, term))
        else:
            parts.add(term[0])

    for term in offer.terms:
        below = [] if term in stored else arguments_of(jobs.nodes, jobs.shapes, term)
        note(term, below, [offer.products[term]] if term in offer.products else [])
        while len(products[term]) > MAX_PRODUCTS:
            store(max(below, key=lambda arg: len(products.get(arg, ()))))
            note(term, below)
        if below and term != offer.terms[-1] and len(inputs[term]) > _MAX_PART_INPUTS:
            store(term)
    return parts


def products_to_store(offer: Offer, jobs: Jobs) -> set[int]:
    """The products that one kernel cannot compute for this job. They get fusions of their own."""
    kept: list[Accumulated] = []

    def fits(position: int, view: View, product: Accumulated) -> bool:
        is_broadcast = views.axes_of(view) != views.axes_of(offer.view)
        if is_broadcast or not _counts_from_zero(product.product, view, jobs.shapes[position]):
            return False
        return slot_of(kept, product) is not None and can_reduce(offer.axes, kept, len(offer.shape))

    return {position for (position, view), one in reversed(offer.products.items()) if not fits(position, view, one)}


def _counts_from_zero(product: TileProduct, view: View, shape: Shape) -> bool:
    """A scatter's indices and the starts of groups count along the kernel's own axis, so that must be seen whole."""
    if product.scatters:
        return view[-2].is_whole(shape[-2])
    return not product.groups or view[0].is_whole(shape[0])


def slot_of(products: list[Accumulated], wanted: Accumulated) -> int | None:
    """The product's number among a kernel's, to which it is added if it is new. None if it cannot be."""
    if products and any(map(_needs_its_own_kernel, (wanted, *products))):
        return 0 if products == [wanted] else None
    # A split float32 product adds its two small parts in the order of its operands, so that must stay.
    can_swap = wanted.product.a.dtype is not FLOAT32 and not wanted.product.groups
    if products and can_swap and _form_of(wanted) != _form_of(products[0]):
        wanted = wanted._replace(product=wanted.product.swapped())
    if wanted not in products:
        if len(products) == MAX_PRODUCTS or any(_form_of(wanted) != _form_of(other) for other in products):
            return None
        products.append(wanted)
    return products.index(wanted)


def _needs_its_own_kernel(one: Accumulated) -> bool:
    return bool(one.later) or one.product.scatters or one.ragged is Ragged.DEPTH


def _form_of(one: Accumulated) -> tuple[object, ...]:
    """What the products of one kernel have in common."""
    product = one.product
    types = _type_of(product.a), _type_of(product.b), product.precision, one.dtype
    return product.row_axis, product.column_axis, product.groups, product.pairing, *types


def _type_of(operand: Access) -> object:
    coding = operand.coding
    return (coding.op, coding.dtype, *(part.dtype for part in coding.parts)) if coding else operand.dtype


def can_reduce(axes: Collection[int], products: list[Accumulated], fusion_axes: int) -> bool:
    if not products:
        return len(set(axes) - {fusion_axes - 1}) <= _MAX_REDUCED_BATCH_AXES
    product, ragged = products[0].product, products[0].ragged
    if ragged is Ragged.ROWS and product.row_axis in axes:
        return False  # its tiles start on any row, so they have no fixed places for their partials
    batch_axes = set(axes) - {product.row_axis, product.column_axis}
    return len(batch_axes) <= (_MAX_REDUCED_BATCH_AXES if ragged is Ragged.NONE else 0)  # groups take a batch axis
