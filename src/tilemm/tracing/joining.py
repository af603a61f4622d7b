"""Arrays put end to end, and taken apart again. Sizes can be ints or traced ones."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import promote
from tilemm.ir.primitives import Assemble
from tilemm.ir.subscripts import WHOLE
from tilemm.ir.values import ArrayValue, NumberValue, array_argument, nodes_of
from tilemm.tracing.arranging import axis_of, copied, fitted, part


def concatenate(arrays: Sequence[Any], axis: Any = 0) -> Any:
    """The arrays end to end along an axis that they have, in their common type."""
    arrays = _listed("concatenate", arrays)
    first, axis = arrays[0], axis_of(arrays[0], axis)
    for x in arrays:
        if x.ndim != first.ndim or any(x.shape[i] != first.shape[i] for i in range(x.ndim) if i != axis):
            raise ShapeError(
                f"{user_place()}: {first.label} is {first.sizes} and {x.label} is {x.sizes}. "
                f"To be joined along axis {axis}, they must agree in all the others."
            )
    dtype = promote([(x.type_, x.ndim) for x in arrays])
    # The longest, such as a cache that grows, can have any length in later calls. Those after it count from the end.
    longest = max(range(len(arrays)), key=lambda number: arrays[number].sizes[axis])
    lengths = [0 if number == longest else operator.index(x.shape[axis]) for number, x in enumerate(arrays)]
    cuts = [sum(lengths[:i]) if i <= longest else -sum(lengths[i:]) or None for i in range(len(arrays) + 1)]
    kept = [number for number, length in enumerate(lengths) if length or number == longest]
    if len(kept) == 1:
        return copied(arrays[longest].retyped(dtype))
    shape = list(first.shape)
    shape[axis] = arrays[longest].shape[axis] + sum(lengths)
    places = (tuple((cuts[n], cuts[n + 1], None) if i == axis else WHOLE for i in range(first.ndim)) for n in kept)
    whole = first.scope.zeros(shape, dtype)
    return whole.sibling(
        Assemble(tuple(places)), whole, *(arrays[n].retyped(dtype) for n in kept), name="the joined arrays"
    )


def stack(arrays: Sequence[Any], axis: Any = 0) -> Any:
    """The arrays, which have one shape, side by side along a new axis."""
    arrays = _listed("stack", arrays)
    first, axis = arrays[0], axis_of(arrays[0][None], axis)
    for x in arrays:
        if x.shape != first.shape:
            raise ShapeError(
                f"{user_place()}: {first.label} is {first.sizes} and {x.label} is {x.sizes}. "
                "To be stacked, they must have one shape."
            )
    dtype = promote([(x.type_, x.ndim) for x in arrays])
    places: Any = ((*[WHOLE] * axis, number, *[WHOLE] * (first.ndim - axis)) for number in range(len(arrays)))
    whole = first.scope.zeros((*first.shape[:axis], len(arrays), *first.shape[axis:]), dtype)
    return whole.sibling(Assemble(tuple(places)), whole, *(x.retyped(dtype) for x in arrays), name="the stacked arrays")


def _listed(what: str, arrays: Sequence[Any]) -> list[Any]:
    if not len(arrays):
        raise ShapeError(f"{user_place()}: {what} got no arrays. Give it one at least.")
    nodes_of(what, *arrays)
    return [array_argument(what, x) for x in arrays]


def roll(x: Any, shift: Any, axis: Any) -> Any:
    axis = axis_of(x, axis)
    cut = -operator.index(shift) % max(1, operator.index(x.shape[axis]))
    return concatenate([part(x, axis, cut), part(x, axis, None, cut)], axis)


def pad(x: Any, widths: Sequence[tuple[Any, Any]], value: Any = 0) -> Any:
    """`widths` has a pair for each axis. A negative one cuts."""
    for axis, (before, after) in enumerate(widths):
        if before == 0 and after == 0:
            continue
        if before < 0 or after < 0:
            x = part(x, axis, -before if before < 0 else None, after if after < 0 else None)
        edges = [(*x.shape[:axis], width if width > 0 else 0, *x.shape[axis + 1 :]) for width in (before, after)]
        x = concatenate([fitted(value, edges[0], x.type_, x.scope), x, fitted(value, edges[1], x.type_, x.scope)], axis)
    return copied(x)


# ---- Splits


def pieces(x: ArrayValue, axis: int, cuts: Iterable[Any]) -> tuple[ArrayValue, ...]:
    """The views between these positions along one axis."""
    return tuple(part(x, axis, start, stop) for start, stop in itertools.pairwise((0, *cuts, None)))


def split(x: ArrayValue, split_size_or_sections: Any, axis: Any = 0) -> tuple[ArrayValue, ...]:
    """torch's, which takes the size of each piece."""
    axis, sizes = axis_of(x, axis), split_size_or_sections
    if not isinstance(sizes, tuple | list):
        check_at_least("the size of a piece", sizes, 1 if x.sizes[axis] else 0)
        return pieces(x, axis, range(sizes, x.shape[axis], max(1, sizes)))
    for size in sizes:
        check_at_least("the size of a piece", size, 0)
    if sum(sizes) != x.shape[axis]:
        raise ShapeError(f"{user_place()}: the sizes {sizes} must add up to {x.label}'s, which is {x.shape[axis]}.")
    return pieces(x, axis, itertools.accumulate(sizes[:-1]))


def chunk(x: ArrayValue, chunks: Any, axis: Any = 0) -> tuple[ArrayValue, ...]:
    """torch's, which gives this many pieces at most."""
    check_at_least("the number of chunks", chunks, 1)
    axis = axis_of(x, axis)
    found = split(x, -(-x.shape[axis] // chunks), axis)
    return found if x.sizes[axis] else found * operator.index(chunks)  # an empty axis gives them all


def check_at_least(what: str, count: Any, least: int) -> None:
    """A traced count needs no guard here, since the trace is specialised to the cuts that follow from it."""
    value = count.scope.values[count.node] if isinstance(count, NumberValue) else count
    if value < least:
        raise ShapeError(f"{user_place()}: {what} is {value}. Give {least} or more.")
