"""Decides how each node of a Program is split over a mesh of devices. It moves no data, and knows no framework."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilemm.fusion.rewrites.slices import WHOLE
from tilemm.ir.graph import Node
from tilemm.ir.shapes import Shape

Split = tuple[int | None, ...]  # for each dimension of the mesh, the axis that it divides, if any
AxisMap = dict[int, int]  # from a node's axes to those of one argument
SUMMED = -1  # in place of an axis of the node: the one that its product or reduction sums over


class Sharding(NamedTuple):
    """With `SUMMED` in its split, each device computes only a part of the node, and the parts must be combined."""

    split: Split
    arguments: tuple[Split, ...]  # that it needs of each


def axis_maps(node: Node, shape: Shape, arguments: Sequence[Shape]) -> list[AxisMap]:
    """For each argument, the axes along which it can be divided together with the node."""

    def aligned(own: Shape, argument: Shape) -> AxisMap:
        skipped = len(own) - len(argument)
        return {axis + skipped: axis for axis, size in enumerate(argument) if size == own[axis + skipped]}

    if node.op == "transpose":
        return [dict(enumerate(node.detail))]
    if node.op == "index":
        kept = [number for number, entry in enumerate(node.detail) if not isinstance(entry, int)]
        taken = [number for number, entry in enumerate(node.detail) if entry is not None]
        return [{kept.index(number): taken.index(number) for number in taken if node.detail[number] == WHOLE}]
    if node.op == "matmul":
        a, b = arguments
        batch = shape[: len(shape) - (len(a) > 1) - (len(b) > 1)]
        rows, columns = (
            ({len(batch): len(a) - 2} if len(a) > 1 else {}),
            ({len(shape) - 1: len(b) - 1} if len(b) > 1 else {}),
        )
        return [
            aligned(batch, a[:-2]) | rows | {SUMMED: len(a) - 1},
            aligned(batch, b[:-2]) | columns | {SUMMED: max(0, len(b) - 2)},
        ]
    return [aligned(shape, argument) for argument in arguments]


def propagate(nodes: Sequence[Node], shapes: Sequence[Shape], arrays: Sequence[Split], mesh: Shape) -> list[Sharding]:
    """A node follows its largest divided argument. A product is summed across devices only if nothing else divides."""
    found: list[Sharding] = []
    for node, shape in zip(nodes, shapes, strict=True):
        if node.op == "array":
            found.append(Sharding(_without_empty_parts(arrays[node.detail[0]], shape, mesh), ()))
            continue
        given = [settled(found[arg].split) for arg in node.args]
        if node.op == "reduce":
            found.append(Sharding(tuple(SUMMED if axis in node.detail[1] else axis for axis in given[0]), (given[0],)))
            continue
        maps = axis_maps(node, shape, [shapes[arg] for arg in node.args]) if not node.dtype.is_number else []
        largest_first = sorted(range(len(maps)), key=lambda i: -math.prod(shapes[node.args[i]]) * (node.op != "matmul"))
        split = []
        for dimension in range(len(mesh)):
            offered = [own for i in largest_first for own, axis in maps[i].items() if axis == given[i][dimension]]
            split.append(min(offered, key=lambda own: own == SUMMED, default=None))
        sizes = {**dict(enumerate(shape)), SUMMED: shapes[node.args[0]][-1]} if node.op == "matmul" else shape
        chosen = _without_empty_parts(tuple(split), sizes, mesh)
        found.append(Sharding(chosen, tuple(mapped(chosen, axes) for axes in maps)))
    return found


def settled(split: Split) -> Split:
    """After the parts are combined, every device has the whole."""
    return tuple(None if axis == SUMMED else axis for axis in split)


def mapped(split: Split, axes: AxisMap) -> Split:
    return tuple(None if axis is None else axes.get(axis) for axis in split)


def _without_empty_parts(split: Split, sizes: Shape | dict[int, int], mesh: Shape) -> Split:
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
