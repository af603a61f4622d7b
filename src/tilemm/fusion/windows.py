"""A window is a box of a fusion's positions. This finds what it touches of a buffer, and makes it a fusion."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilemm.fusion import views
from tilemm.fusion.chain import Fusion
from tilemm.fusion.views import Access, Walk
from tilemm.ir.shapes import Shape

Box = tuple[range, ...]  # one for each axis, of a fusion or of a buffer
_TILE = 256  # windows start on multiples of it, while they are longer


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def halved(size: int) -> int:
    half = -(-size // 2)
    return half + -half % _TILE if size > _TILE else half


def free_axes(fusion: Fusion) -> list[int]:
    """Those along which its parts are independent, and need not count from 0."""
    if fusion.groups or fusion.sorts_among is not None:
        return []
    fixed = {axis for finish in fusion.finishes for axis in finish.axes}
    if fusion.selects:
        fixed.add(len(fusion.shape) - 1)
    for coded in (operand[0] for operand in fusion.operands if operand[0].coding):
        fixed |= views.axes_of(coded.view)
    return [axis for axis in range(len(fusion.shape)) if axis not in fixed]


def _extent(walk: Walk, window: Box) -> range:
    low = high = walk.start
    for axis, step, length in walk.runs:
        own = window[axis] if 0 <= axis < len(window) else range(length)
        ends = step * own[0], step * own[-1]
        low, high = low + min(ends), high + max(ends)
    return range(low, high + 1)


def merged_axes(access: Access, shape: Shape) -> range:
    """Of the buffer: the first that the access walks as one, by going beyond the end of the last of them."""
    for last, extent in enumerate(_extent(walk, ()) for walk in access.view):
        if extent.start < 0 or extent.stop > shape[last]:
            covering = (first for first in range(last) if math.prod(shape[first : last + 1]) >= extent.stop)
            return range(max(covering, default=0) if extent.start >= 0 else 0, last + 1)
    return range(0)


def touched(access: Access, window: Box) -> Box:
    """The smallest box of its buffer that holds all that the window reads or writes through the access."""
    return tuple(_extent(walk, window) for walk in access.view)


def windows_writing(fusion: Fusion, output: Access, box: Box) -> list[Box]:
    """Together they write all that the fusion writes in this box of an output's buffer, and little else."""
    found, free = [whole(fusion.shape)], free_axes(fusion)
    for walk, wanted in zip(output.view, box, strict=True):
        found = [part for window in found for part in _within(window, walk, wanted, free)]
    return found


def _within(window: Box, walk: Walk, wanted: range, free: list[int]) -> Iterator[Box]:
    extent = _extent(walk, window)
    if extent.stop <= wanted.start or wanted.stop <= extent.start:
        return
    runs = [run for run in walk.runs if 0 <= run.axis < len(window) and len(window[run.axis]) > 1]
    outer = max(runs, key=lambda run: abs(run.step), default=None)
    if (extent[0] in wanted and extent[-1] in wanted) or not outer or outer.axis not in free:
        yield window
        return

    def along(positions: range) -> Box:
        return (*window[: outer.axis], positions, *window[outer.axis + 1 :])

    # The steps of the outer run that lie wholly inside make one window. The step at either end is cut further.
    own, step = window[outer.axis], abs(outer.step)
    first = _extent(walk, along(own[:1]))
    before, after = wanted[0] - first[0], wanted[-1] - first[-1]
    before, after = (before, after) if outer.step > 0 else (-after, -before)
    start, stop = max(0, -(-before // step)), max(0, after // step + 1)
    if inside := own[start:stop]:
        yield along(inside)
    for end in sorted({start - 1, stop} - {-1}):
        if end < len(own) and own[end] not in inside:
            yield from _within(along(own[end : end + 1]), walk, wanted, free)


def hull(boxes: list[Box]) -> Box:
    return tuple(range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in zip(*boxes, strict=True))


def restricted(fusion: Fusion, window: Box, pieces: Mapping[Access, tuple[int, Box]]) -> Fusion:
    """`pieces` has the accesses that go to another buffer, which holds only this box of their own."""
    is_whole = window == whole(fusion.shape)

    def moved(access: Access) -> Access:
        buffer, box = pieces.get(access, (access.buffer, None))
        view = []
        for number, (start, runs) in enumerate(access.view):
            start += sum(step * window[axis].start for axis, step, _ in runs if 0 <= axis < len(window))
            own = (run._replace(length=len(window[run.axis])) if 0 <= run.axis < len(window) else run for run in runs)
            view.append(Walk(start - (box[number].start if box else 0), tuple(own)))
        return access._replace(buffer=buffer, view=tuple(view), padded=access.padded and is_whole and not box)

    fusion = fusion.with_accesses(moved)
    products = fusion.products if is_whole else tuple(product._replace(symmetry=0) for product in fusion.products)
    return replace(fusion, shape=tuple(map(len, window)), products=products)
