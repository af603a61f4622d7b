"""Lets large temporaries live in results that are not written yet, which lowers a call's peak of memory.

The results must be new arrays: an `out` could be one of the inputs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilemm.fusion.chain import Buffer, Chain, Fusion, Maths
from tilemm.fusion.views import Access

SMALLEST_BYTES = 8 << 20  # less is not worth another order of launches
_MOST_FUSIONS = 64  # the search for an order is quadratic


def with_borrowed_results(chain: Chain) -> Chain:
    buffers = dict(enumerate((*chain.results, *chain.temporaries), chain.arrays))
    first_temporary = chain.arrays + len(chain.results)
    pairs = [
        (temporary, result)
        for temporary in buffers
        if temporary >= first_temporary and _bytes(buffers[temporary]) >= SMALLEST_BYTES
        for result in range(chain.arrays, first_temporary)
        if _form(buffers[temporary]) == _form(buffers[result])
    ]
    if not pairs or len(chain.fusions) > _MOST_FUSIONS:
        return chain
    orders = chain.fusions, _largest_first(chain.fusions, buffers)
    fusions, loans = max(
        ((order, _loans(order, pairs)) for order in orders),
        key=lambda found: sum(_bytes(buffers[temporary]) for temporary in found[1]),
    )
    return replace(chain, fusions=tuple(map(partial(_moved, loans=loans), fusions)))


def _bytes(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * buffer.dtype.size


def _form(buffer: Buffer) -> tuple[object, ...]:
    return buffer.shape, buffer.strides, buffer.dtype


def _written(fusion: Fusion) -> set[int | None]:
    return {access.buffer for maths in (fusion.maths, *(f.maths for f in fusion.finishes)) for access in maths.outputs}


def _largest_first(fusions: Sequence[Fusion], buffers: Mapping[int, Buffer]) -> list[Fusion]:
    """Those that write the most come first, each straight after what it needs. So small results stay free longest."""
    written = list(map(_written, fusions))
    used = [{access.buffer for access in fusion.accesses} for fusion in fusions]
    sizes = [sum(_bytes(buffers[buffer]) for buffer in own if buffer is not None) for own in written]
    by_size = sorted(range(len(fusions)), key=lambda number: -sizes[number])
    order: dict[int, Fusion] = {}

    def place(number: int) -> None:
        for other in by_size:
            conflicts = written[other] & used[number] or used[other] & written[number]
            if other < number and other not in order and conflicts:
                place(other)
        order.setdefault(number, fusions[number])

    for number in by_size:
        place(number)
    return list(order.values())


def _loans(fusions: Sequence[Fusion], pairs: Sequence[tuple[int, int]]) -> dict[int, int]:
    """The result in which each temporary can live."""
    first: dict[int | None, int] = {}
    last: dict[int | None, int] = {}
    for number, fusion in enumerate(fusions):
        for access in fusion.accesses:
            first.setdefault(access.buffer, number)
            last[access.buffer] = number
    loans: dict[int, int] = {}
    for temporary, result in pairs:
        if temporary in loans or temporary not in first or result not in first:
            continue
        end, others = last[temporary], [other for other, lender in loans.items() if lender == result]
        in_time = end < first[result] or (end == first[result] and _is_in_place(fusions[end], temporary, result))
        if in_time and all(last[other] < first[temporary] or end < first[other] for other in others):
            loans[temporary] = result
    return loans


def _is_in_place(fusion: Fusion, temporary: int, result: int) -> bool:
    """Whether each element is read only by the thread that then writes it."""
    if len(fusion.maths.outputs) != 1 or fusion.finishes or fusion.maths.outputs[0].buffer != result:
        return False
    read = fusion.maths.outputs[0]._replace(buffer=temporary)
    reads = [access for access in fusion.accesses if access.buffer == temporary]
    return reads == [read] and read in fusion.maths.inputs


def _moved(fusion: Fusion, loans: Mapping[int, int]) -> Fusion:
    def moved(access: Access) -> Access:
        return access if access.buffer is None else access._replace(buffer=loans.get(access.buffer, access.buffer))

    def with_moved(maths: Maths) -> Maths:
        return maths._replace(inputs=tuple(map(moved, maths.inputs)), outputs=tuple(map(moved, maths.outputs)))

    return replace(
        fusion,
        products=tuple(product.with_accesses(moved) for product in fusion.products),
        maths=with_moved(fusion.maths),
        finishes=tuple(finish._replace(maths=with_moved(finish.maths)) for finish in fusion.finishes),
        only_if=fusion.only_if and moved(fusion.only_if),
    )
