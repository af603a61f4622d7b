"""Views: how the positions of a fusion map to the positions of a value.

Transposes, slices, reshapes and broadcasts never run. Each is pushed down to the arrays, and becomes a way of reading
one.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tilemm.fusion.codings import Coding, part_blocks
from tilemm.ir.dtypes import INT64, DType
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.subscripts import Shape, Subscripts, axis_groups, selected

INDEXED = -1  # in place of an axis of the fusion: the one that a gather's indices walk
BLOCKS = -2  # likewise: the blocks of rows of a quantised operand's part


class Run(NamedTuple):
    axis: int  # of the fusion
    step: int
    length: int  # of that axis


class Walk(NamedTuple):
    """The position along one axis of a value: `start`, and for each run its step times the position along its axis."""

    start: int = 0
    runs: tuple[Run, ...] = ()  # several, where a reshape has split the axis

    @property
    def axis(self) -> int | None:
        """The fusion's, along which it takes its smallest steps."""
        return min(self.runs, key=lambda run: abs(run.step)).axis if self.runs else None

    def is_whole(self, size: int) -> bool:
        """Whether it takes all of an axis of this size, in order, along one axis of the fusion."""
        return self == along(self.axis or 0, size)


FIXED = Walk()
View = tuple[Walk, ...]  # one for each axis of a value


def along(axis: int, length: int) -> Walk:
    return FIXED if length == 1 else Walk(0, (Run(axis, 1, length),))


def combined(start: int, terms: Iterable[tuple[int, Walk]]) -> Walk:
    """`start`, and each walk times its factor."""
    runs = []
    for factor, walk in terms:
        start += factor * walk.start
        runs += [run._replace(step=factor * run.step) for run in walk.runs]
    return Walk(start, tuple(sorted(runs)))


class Access(NamedTuple):
    """How a fusion reads or writes a buffer. With no buffer, the value is the position itself, along its one axis."""

    buffer: int | None
    dtype: DType
    view: View
    indexed: int | None = None  # for a gather, the length of the axis that is INDEXED
    padded: bool = False  # a store may go on to the end of the vector in which a row of the buffer ends
    coding: Coding[Access] | None = None  # if the buffer has the codes of a quantised operand

    def changed(self, change: Callable[[Access], Access]) -> Access:
        """With the arrays of its coding too."""
        return change(self)._replace(coding=self.coding.changed(change)) if self.coding else change(self)

    def through(self, view: View) -> Access:
        """Given an access that is written in the axes of a value, the same for this view of that value."""
        walks = (combined(walk.start, (_stepped(run, view) for run in walk.runs)) for walk in self.view)
        if not self.coding:
            return self._replace(view=tuple(walks))
        return self._replace(view=tuple(walks), coding=self.coding.changed(lambda part: part.through(view)))

    def reshaped(self, shape: Shape, new: Shape, strides: Sequence[int]) -> Access | None:
        """The same for another shape of the value, if the buffer's strides allow it.

        Axes that are merged are walked as their last one, beyond its end.
        """
        steps, view = [0] * len(shape), [FIXED] * len(shape)
        for walk, stride in zip(self.view, strides, strict=True):
            for run in walk.runs:
                steps[run.axis] += run.step * stride
        groups = [] if 0 in shape else axis_groups(new, shape)
        for others, axes in groups:
            if any(steps[outer] != steps[inner] * shape[inner] for outer, inner in itertools.pairwise(axes)):
                return None
            view[axes[-1]] = _flat(identity(new), new, others)
        return self.through(tuple(view))


def merges_axes(shape: Shape, new: Shape) -> bool:
    return 0 not in shape and any(len(axes) > 1 for _, axes in axis_groups(new, shape))


def _stepped(run: Run, view: View) -> tuple[int, Walk]:
    return run.step, along(BLOCKS, run.length) if run.axis == BLOCKS else view[run.axis]


def coded_access(op: Dequantize, dtype: DType, shape: Shape, parts: Sequence[Access]) -> Access:
    """For a quantised array of this shape, given its parts in their own axes. Only its whole K can be read."""
    *batch, row, k = identity(shape)

    def part(access: Access, height: int | None) -> Access:
        if height in (1, None) or height >= shape[-2]:
            return access.through((*batch, row if height == 1 else FIXED, k))
        blocks = -(-shape[-2] // height)
        return access.through((*batch, along(BLOCKS, blocks), k))

    others = map(part, parts[1:], (height for height, _ in part_blocks(op).values()))
    return parts[0]._replace(coding=Coding(op, dtype, tuple(others), Access(None, INT64, (row,))))


class Misfit(Exception):
    """No view of a reshape's argument gives this view of its result. `split` is a way to make the fusion's axes fit."""

    position: int  # the reshape's

    def __init__(self, split: tuple[int, int] | None = None) -> None:
        self.split = split  # an axis, and the length of its inner part


def squeezed(shape: Shape) -> Shape:
    """Fusions have no axes of size 1, so that values which differ only in those can share one."""
    return tuple(size for size in shape if size != 1)


def whole_view(shape: Shape, sizes: Shape, axes: Sequence[int] | None = None) -> View | None:
    """Visits every element once, along these axes of a fusion of these sizes, or all. None unless they refine it."""
    axes = range(len(sizes)) if axes is None else axes
    parts, view = tuple(sizes[axis] for axis in axes), [FIXED] * len(shape)
    if math.prod(parts) != math.prod(shape):
        return None
    for own, theirs in axis_groups(shape, parts):
        if len(own) > 1:
            return None
        view[own[0]] = _flat(tuple(map(along, axes, parts)), parts, theirs)
    return tuple(view)


def refined(first: Shape, second: Shape) -> Shape | None:
    """The coarsest sizes into which both shapes can be split."""
    cuts = sorted({1}.union(*(itertools.accumulate(shape, operator.mul) for shape in (first, second))))
    pairs = list(itertools.pairwise(cuts))
    fits = math.prod(first) == math.prod(second) and not any(later % earlier for earlier, later in pairs)
    return tuple(later // earlier for earlier, later in pairs) if fits else None


def identity(shape: Shape) -> View:
    return tuple(map(along, range(len(shape)), shape))


def axes_of(view: View) -> set[int]:
    return {run.axis for walk in view for run in walk.runs}


def broadcast(view: View, shape: Shape) -> View:
    """The view of an argument of this shape, given the view of the value that it is broadcast to."""
    walks = view[len(view) - len(shape) :]
    return tuple(FIXED if size == 1 else walk for walk, size in zip(walks, shape, strict=True))


def subscripted(subscripts: Subscripts, shape: Shape, view: View) -> View:
    """The view of a value of this shape, given the view of what the subscripts select from it."""
    inner = []
    walks, sizes = iter(view), iter(shape)
    for subscript in subscripts:
        if subscript is None:
            next(walks)
        elif isinstance(subscript, tuple):
            taken = selected(subscript, next(sizes))
            inner.append(combined(taken.start, [(taken.step, next(walks))]))
        else:
            inner.append(Walk(subscript % next(sizes)))
    return tuple(inner)


def reshaped(shape: Shape, new: Shape, view: View) -> View:
    """The view of a value of this shape, given the view of it in the new one. It can raise Misfit."""
    inner = [FIXED] * len(shape)
    for others, axes in axis_groups(new, shape):
        for axis, walk in zip(axes, _digits(_flat(view, new, others), [shape[axis] for axis in axes]), strict=True):
            inner[axis] = walk
    return tuple(inner)


def _flat(view: View, shape: Shape, axes: Sequence[int]) -> Walk:
    """The row-major position along these axes together."""
    return combined(0, ((math.prod(shape[a] for a in axes[i + 1 :]), view[axis]) for i, axis in enumerate(axes)))


def _digits(flat: Walk, sizes: Sequence[int]) -> list[Walk]:
    """The opposite. Each run must stay within one of the axes, and never carry into the next."""
    walks, unit, left = [], math.prod(sizes), flat.runs
    for size in sizes:
        period, unit = unit, unit // size
        own, left = [run for run in left if abs(run.step) >= unit], tuple(run for run in left if abs(run.step) < unit)
        for axis, step, length in own:
            if period % step == 0 and length > (inner := period // abs(step)) > 1 and length % inner == 0:
                raise Misfit((axis, inner))
        walk = Walk(flat.start // unit % size, tuple(run._replace(step=run.step // unit) for run in own))
        reaches = [run.step * (run.length - 1) for run in walk.runs]
        low, high = (walk.start + sum(end(0, reach) for reach in reaches) for end in (min, max))
        if low < 0 or high >= size or any(run.step % unit for run in own):
            raise Misfit
        walks.append(walk)
    return walks
