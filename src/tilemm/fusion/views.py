"""Views: how the positions of a fusion map to the positions of a value.

Transposes, slices and broadcasts never run. Each is pushed down to the arrays, and becomes a way of reading one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tilemm.ir.dtypes import DType
from tilemm.ir.subscripts import Shape, Subscripts, selected


class Walk(NamedTuple):
    """The position along one axis of a value: `start + step * (position along the fusion's axis)`."""

    axis: int | None
    start: int = 0
    step: int = 1


FIXED = Walk(None, 0, 0)
View = tuple[Walk, ...]  # one for each axis of a value


class Access(NamedTuple):
    """How a fusion reads or writes a buffer. With no buffer, the value is the position itself, along its one axis."""

    buffer: int | None
    dtype: DType
    view: View

    def through(self, view: View) -> Access:
        """Given an access that is written in the axes of a value, the same for this view of that value."""

        def composed(walk: Walk) -> Walk:
            if walk.axis is None:
                return walk
            inner = view[walk.axis]
            return Walk(inner.axis, walk.start + walk.step * inner.start, walk.step * inner.step)

        return self._replace(view=tuple(map(composed, self.view)))


def squeezed(shape: Shape) -> Shape:
    """Fusions have no axes of size 1, so that values which differ only in those can share one."""
    return tuple(size for size in shape if size != 1)


def whole_view(shape: Shape, axes: Iterable[int] | None = None) -> View:
    """Visits every element once. The value's longer axes go along these axes of the fusion, or along its first ones."""
    numbers = iter(range(len(shape)) if axes is None else axes)
    return tuple(FIXED if size == 1 else Walk(next(numbers)) for size in shape)


def identity(ndim: int) -> View:
    return tuple(map(Walk, range(ndim)))


def axes_of(view: View) -> set[int]:
    return {walk.axis for walk in view if walk.axis is not None}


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
            taken, walk = selected(subscript, next(sizes)), next(walks)
            inner.append(Walk(walk.axis, taken.start + taken.step * walk.start, taken.step * walk.step))
        else:
            inner.append(Walk(None, subscript % next(sizes), 0))
    return tuple(inner)
