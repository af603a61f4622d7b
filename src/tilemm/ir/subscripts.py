"""Shapes, and subscripts as an Index or an Assemble holds them: one entry for each, with no `...`.

Under torch.compile sizes can be symbols. So this code only compares them and computes with them, and never hashes one.
"""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import ShapeError

Shape = tuple[int, ...]
Slice = tuple[int | None, int | None, int | None]  # start, stop, step
Subscripts = tuple[Slice | int | None, ...]

WHOLE: Slice = (None, None, None)
MAX_DIMENSION = 2**31 - 1
MAX_AXES = 64  # as in NumPy


def checked_sizes(shape: Shape) -> Shape:
    if any(type(size) is int and not 0 <= size <= MAX_DIMENSION for size in shape):
        raise ShapeError(f"an array cannot be {shape}. Each size must be from 0 to 2^31 - 1.")
    return shape


def reshaped(name: str, shape: Shape, sizes: Shape) -> Shape:
    """The sizes, with the right one in place of a -1."""
    is_open = [type(size) is int and size == -1 for size in sizes]
    count, known = math.prod(shape), math.prod(size for size, open_ in zip(sizes, is_open, strict=True) if not open_)
    fits = (known != 0 and count % known == 0) if any(is_open) else known == count
    if is_open.count(True) > 1 or not fits:
        raise ShapeError(
            f"{name} is {shape}, and cannot be reshaped to {sizes}. "
            f"Give sizes whose product is {count}, with -1 for one at most."
        )
    return checked_sizes(tuple(count // known if open_ else size for size, open_ in zip(sizes, is_open, strict=True)))


def axis_groups(first: Shape, second: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes, neither empty. Sizes of 1 are left out."""
    shapes, groups = (first, second), []
    waiting = [[axis for axis, size in enumerate(shape) if size != 1] for shape in shapes]
    while waiting[0]:
        group: tuple[list[int], list[int]] = [], []
        counts = [1, 1]
        while not group[0] or counts[0] != counts[1]:
            side = 1 if counts[1] < counts[0] else 0
            group[side].append(waiting[side].pop(0))
            counts[side] *= shapes[side][group[side][-1]]
        groups.append(group)
    return groups


def selected(entry: Slice, size: int) -> range:
    """The positions that a slice takes from an axis."""
    return range(size)[slice(*entry)]


def as_key(subscripts: Subscripts) -> tuple[Any, ...]:
    """What Python would write between the brackets."""
    return tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in subscripts)


def subscripted_shape(subscripts: Subscripts, name: str, shape: Shape) -> Shape:
    result = []
    sizes = iter(shape)
    for entry in subscripts:
        if entry is None:
            result.append(1)
        elif isinstance(entry, tuple):
            result.append(_slice_length(entry, next(sizes)))
        elif not -(size := next(sizes)) <= entry < size:
            raise ShapeError(f"index {entry} is outside {name}, which is {shape}.")
    return tuple(result)


def _slice_length(entry: Slice, size: int) -> int:
    start, stop, step = entry
    if type(size) is int or (step or 1) < 0:
        return len(selected(entry, size))

    def clamped(bound: int) -> int:
        return min(bound, size) if bound >= 0 else max(bound + size, 0)

    first = 0 if start is None else clamped(start)
    end = size if stop is None else clamped(stop)
    return 0 if end <= first else (end - first + (step or 1) - 1) // (step or 1)


def whole_axes(subscripts: Subscripts) -> dict[int, int]:
    """From each axis of the result that takes all of an axis of the argument, to that axis."""
    kept = [number for number, entry in enumerate(subscripts) if not isinstance(entry, int)]
    taken = [number for number, entry in enumerate(subscripts) if entry is not None]
    return {kept.index(number): taken.index(number) for number in taken if subscripts[number] == WHOLE}


def inverse(subscripts: Subscripts, shape: Shape) -> Subscripts | None:
    """The subscripts that undo these, if they only add and drop axes of size 1."""
    axes = zip((entry for entry in subscripts if entry is not None), shape, strict=True)
    if not all(entry == WHOLE if isinstance(entry, tuple) else size == 1 for entry, size in axes):
        return None
    return tuple(0 if entry is None else WHOLE if isinstance(entry, tuple) else None for entry in subscripts)


def are_disjoint(first: Subscripts, second: Subscripts) -> bool:
    """Whether they select no element in common, whatever the sizes are."""

    def taken(entry: Slice | int) -> range:
        start, stop, step = entry if isinstance(entry, tuple) else (entry, entry + 1, 1)
        if (start or 0) < 0 or (step or 1) < 0:
            return range(MAX_DIMENSION)
        return range(start or 0, MAX_DIMENSION if stop is None or stop < 0 else stop, step or 1)

    def disjoint(a: range, b: range) -> bool:
        return bool((a.start - b.start) % math.gcd(a.step, b.step)) or a.stop <= b.start or b.stop <= a.start

    ranges = ([taken(entry) for entry in subscripts if entry is not None] for subscripts in (first, second))
    return any(map(disjoint, *ranges))


def are_well_formed(entries: Any, taken: int, given: int) -> bool:
    """Whether these are subscripts that take a value of `taken` axes, and give one of `given`."""

    def is_slice(entry: Any) -> bool:
        return (
            isinstance(entry, tuple) and len(entry) == 3 and entry[2] != 0 and {*map(type, entry)} <= {int, type(None)}
        )

    if not isinstance(entries, tuple):
        return False
    slices, ints, added = sum(map(is_slice, entries)), sum(type(entry) is int for entry in entries), entries.count(None)
    return (slices + ints + added, slices + ints, slices + added) == (len(entries), taken, given)
