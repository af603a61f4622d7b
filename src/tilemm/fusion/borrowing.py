"""Lets large temporaries live in results that are not written yet, which lowers a call's peak of memory.

The results must be new arrays: an `out` could be one of the inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilemm.fusion.chain import Alias, Buffer, Chain, Fusion
from tilemm.fusion.views import Access

SMALLEST_BYTES = 8 << 20  # less is not worth another order of launches
_ALIAS_ALIGNMENT = 256
_MOST_FUSIONS = 64  # the search for an order is quadratic


def with_borrowed_results(chain: Chain) -> Chain:
    buffers = dict(enumerate((*chain.results, *chain.temporaries), chain.arrays))
    results = range(chain.arrays, chain.arrays + len(chain.results))
    large = [buffer for buffer in buffers if buffer not in results and buffers[buffer].bytes >= SMALLEST_BYTES]
    pairs = [(one, result) for one in large for result in results if buffers[one].bytes <= buffers[result].bytes]
    if not pairs or chain.squares or len(chain.fusions) > _MOST_FUSIONS:
        return chain

    of_one_form = [(one, result) for one, result in pairs if _form(buffers[one]) == _form(buffers[result])]

    def in_this_order(fusions: Sequence[Fusion]) -> Chain:
        loans = _loans(fusions, of_one_form)
        moved = tuple(_moved(fusion, loans) for fusion in fusions)
        return replace(chain, fusions=moved, aliases=_aliases(moved, pairs, buffers))

    def workspace_bytes(one: Chain) -> int:
        lives = _lives(one.fusions)
        own = [buffer for buffer in large if buffer in lives and all(buffer != x.temporary for x in one.aliases)]
        return max(sum(buffers[x].bytes for x in own if at in lives[x]) for at in range(len(one.fusions)))

    sizes = [sum(buffers[buffer].bytes for buffer in _written(fusion)) for fusion in chain.fusions]
    # With the largest first, small results stay free longest. With temporaries' readers first, the others' results do.
    largest_first = [(0, -size) for size in sizes]
    readers_first = [
        (int(not any(access.buffer in large for access in fusion.accesses)), size)
        for fusion, size in zip(chain.fusions, sizes, strict=True)
    ]
    orders = chain.fusions, _ordered(chain.fusions, largest_first), _ordered(chain.fusions, readers_first)
    return min(map(in_this_order, orders), key=workspace_bytes)


def _form(buffer: Buffer) -> tuple[object, ...]:
    return buffer.shape, buffer.strides, buffer.dtype


def _written(fusion: Fusion) -> set[int]:
    return {access.buffer for access in fusion.outputs if access.buffer is not None}


def _ordered(fusions: Sequence[Fusion], ranks: Sequence[tuple[int, int]]) -> list[Fusion]:
    """By their ranks, but each straight after what it needs."""
    written = list(map(_written, fusions))
    used = [{access.buffer for access in fusion.accesses} for fusion in fusions]
    ranked = sorted(range(len(fusions)), key=ranks.__getitem__)
    order: dict[int, Fusion] = {}

    def place(number: int) -> None:
        for other in ranked:
            conflicts = written[other] & used[number] or used[other] & written[number]
            if other < number and other not in order and conflicts:
                place(other)
        order.setdefault(number, fusions[number])

    for number in ranked:
        place(number)
    return list(order.values())


def _lives(fusions: Sequence[Fusion]) -> dict[int | None, range]:
    """Of each buffer: from the first fusion that touches it to the last."""
    lives: dict[int | None, range] = {}
    for number, fusion in enumerate(fusions):
        for access in fusion.accesses:
            lives[access.buffer] = range(lives[access.buffer].start if access.buffer in lives else number, number + 1)
    return lives


def _meet(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _loans(fusions: Sequence[Fusion], pairs: Sequence[tuple[int, int]]) -> dict[int, int]:
    """The result of its own form that each temporary can become."""
    lives, loans = _lives(fusions), dict[int, int]()
    for temporary, result in pairs:
        if temporary in loans or temporary not in lives or result not in lives:
            continue
        end, first = lives[temporary][-1], lives[result].start
        in_time = end < first or (end == first and _is_in_place(fusions[end], temporary, result))
        if in_time and not any(_meet(lives[x], lives[temporary]) for x, lender in loans.items() if lender == result):
            loans[temporary] = result
    return loans


def _aliases(
    fusions: Sequence[Fusion], pairs: Sequence[tuple[int, int]], buffers: Mapping[int, Buffer]
) -> tuple[Alias, ...]:
    """For the other temporaries: any part of a result that is written only after their last reader."""
    lives, found = _lives(fusions), dict[int, Alias]()
    for temporary, result in sorted(pairs, key=lambda pair: (-buffers[pair[0]].bytes, buffers[pair[1]].bytes)):
        if temporary in found or not {temporary, result} <= lives.keys() or lives[temporary].stop > lives[result].start:
            continue
        others = [x for x in found.values() if x.result == result and _meet(lives[x.temporary], lives[temporary])]
        start = max((x.start + buffers[x.temporary].bytes for x in others), default=0)
        start += -start % _ALIAS_ALIGNMENT
        if start + buffers[temporary].bytes <= buffers[result].bytes:
            found[temporary] = Alias(temporary, result, start)
    return tuple(found.values())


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

    return fusion.with_accesses(moved)
