"""Decides how each node of a Program is split over a mesh of devices. It moves no data, and knows no framework."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilemm.ir.graph import Node
from tilemm.ir.primitives import Array, Product, Reshape
from tilemm.ir.rules import AxisMap, Primitive
from tilemm.ir.shapes import Shape
from tilemm.ir.subscripts import axis_groups

# For each dimension of the mesh, the axis that it divides, if any. As in an AxisMap, a summed axis is negative.
Split = tuple[int | None, ...]


class Sharding(NamedTuple):
    split: Split
    arguments: tuple[Split, ...]  # that it needs of each

    @property
    def is_partial(self) -> bool:
        """Whether each device computes only a part of each element, so that the parts must be combined."""
        return self.split != settled(self.split)


def propagate(nodes: Sequence[Node], shapes: Sequence[Shape], arrays: Sequence[Split], mesh: Shape) -> list[Sharding]:
    """A node follows its largest divided argument, and a product its first. It is partial only as a last resort."""
    found: list[Sharding] = []
    for node, shape in zip(nodes, shapes, strict=True):
        sizes = dict(enumerate(shape))
        if isinstance(node.op, Array):
            found.append(Sharding(_without_empty_parts(arrays[node.op.number], sizes, mesh), ()))
            continue
        given, own_shapes = [settled(found[arg].split) for arg in node.args], [shapes[arg] for arg in node.args]
        maps = [] if node.dtype.is_number else axis_maps(node.op, shape, own_shapes, (), ())
        leaders = list(range(len(maps)))
        if not isinstance(node.op, Product):
            leaders.sort(key=lambda i: -math.prod(own_shapes[i]))
        split = []
        for dimension in range(len(mesh)):
            offered = [own for i in leaders for own, axis in maps[i].items() if axis == given[i][dimension]]
            split.append(min(offered, key=lambda own: own < 0, default=None))
        sizes |= {own: own_shapes[i][axis] for i in leaders for own, axis in maps[i].items() if own < 0}
        chosen = _without_empty_parts(tuple(split), sizes, mesh)
        if isinstance(node.op, Reshape):
            kept = axis_maps(node.op, shape, own_shapes, chosen, mesh)[0]
            chosen = tuple(axis if axis in kept else None for axis in chosen)
        found.append(Sharding(chosen, tuple(mapped(chosen, axes) for axes in maps)))
    return found


def axis_maps(op: Primitive, shape: Shape, args: Sequence[Shape], split: Split, mesh: Shape) -> list[AxisMap]:
    """The primitive's own, and those that hold only under this split.

    Where a reshape merges or splits axes, as for heads, the first on each side go together if both divide evenly.
    """
    maps = op.axis_maps(shape, *args)
    if isinstance(op, Reshape) and 0 not in shape:
        for (new, *_), (old, *_) in axis_groups(shape, args[0]):
            parts = math.prod(count for axis, count in zip(split, mesh, strict=True) if axis == new)
            if shape[new] % parts == args[0][old] % parts == 0:
                maps[0][new] = old
    return maps


def settled(split: Split) -> Split:
    """After the parts are combined, every device has the whole."""
    return tuple(None if axis is None or axis < 0 else axis for axis in split)


def mapped(split: Split, axes: AxisMap) -> Split:
    return tuple(None if axis is None else axes.get(axis) for axis in split)


def _without_empty_parts(split: Split, sizes: dict[int, int], mesh: Shape) -> Split:
    """A device with no elements has no maximum. An axis that two dimensions divide must also divide evenly."""
    kept: list[int | None] = []
    for axis, count in zip(split, mesh, strict=True):
        if axis is not None:
            size, earlier = sizes[axis], math.prod(n for other, n in zip(kept, mesh, strict=False) if other == axis)
            fits = size % (earlier * count) == 0 if earlier > 1 else -(-size // count) * (count - 1) < size
            axis = axis if fits and size > 1 else None
        kept.append(axis)
    return tuple(kept)


def local_box(shape: Shape, split: Split, mesh: Shape, coordinates: Sequence[int]) -> tuple[Shape, Shape]:
    """The first position and the shape of one device's part. Parts are as torch.chunk cuts them."""
    starts, sizes = [0] * len(shape), list(shape)
    for axis, count, coordinate in zip(split, mesh, coordinates, strict=True):
        if axis is not None:
            step = -(-sizes[axis] // count)
            starts[axis] += coordinate * step
            sizes[axis] = max(0, min(step, sizes[axis] - coordinate * step))
    return tuple(starts), tuple(sizes)
