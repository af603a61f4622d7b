"""Folds a chain's fusions, with their arrays' strides, into Problems, and places its temporaries in the workspace."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilemm.fusion.chain import Chain, Fusion, Maths
from tilemm.fusion.views import BLOCKS, INDEXED, Access
from tilemm.ir.shapes import MAX_DIMENSION, Shape
from tilemm.kernels.kernel import round_up
from tilemm.plan.problem import Merging, Operands, Problem
from tilemm.plan.tensors import RUN, Layout, Tensor

WORKSPACE_ALIGNMENT = 256
_FEWEST_ROWS, _FEWEST_COLUMNS = 64, 8  # that the tensor cores take


class Place(NamedTuple):
    """Where one of a chain's buffers is."""

    buffer: int
    offset: int  # in elements
    layout: Layout


def places_of(layouts: Sequence[Layout]) -> list[Place]:
    return [Place(number, 0, layout) for number, layout in enumerate(layouts)]


def fold(chain: Chain, layouts: Sequence[Layout]) -> Iterator[tuple[Problem, int]]:
    """Each problem in order, with the bytes of workspace that temporaries occupy while it runs.

    `layouts` are the arrays' and the results'. A temporary's memory is used again after its last reader.
    """
    places = dict(enumerate(places_of(layouts)))

    def layout_of(temporary: int) -> Layout:
        buffer = chain.temporaries[temporary - len(layouts)]
        return Layout(buffer.shape, buffer.strides, buffer.dtype)

    for temporary, result, start in chain.aliases:
        places[temporary] = Place(result, start // layout_of(temporary).dtype.size, layout_of(temporary))
    used = [[access.buffer for access in fusion.accesses if access.buffer is not None] for fusion in chain.fusions]
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    live: dict[int, tuple[int, int]] = {}
    for number, fusion in enumerate(chain.fusions):
        for buffer in used[number]:
            if buffer not in places:
                layout = layout_of(buffer)
                size = round_up(layout.span[1], WORKSPACE_ALIGNMENT)
                start = _first_gap(sorted(live.values()), size)
                live[buffer] = start, start + size
                places[buffer] = Place(len(layouts), start // layout.dtype.size, layout)
        occupied = max((end for _, end in live.values()), default=0)
        yield from ((problem, occupied) for problem in _fold_fusion(fusion, places))
        live = {buffer: extent for buffer, extent in live.items() if last_use[buffer] > number}


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    start = 0
    for first, end in taken:
        if first - start >= size:
            break
        start = end
    return start


def tensor_of(access: Access, places: Sequence[Place] | dict[int, Place], sizes: Shape) -> Tensor:
    """What the access touches, with a stride for each of the fusion's axes."""
    place = Place(0, 0, Layout((), (1,), access.dtype)) if access.buffer is None else places[access.buffer]
    strides, offset = [0] * (len(sizes) + 2), place.offset
    for walk, stride in zip(access.view, place.layout.strides, strict=True):
        offset += walk.start * stride
        for run in walk.runs:
            if run.axis < 0 or sizes[run.axis] > 1:
                strides[run.axis] += run.step * stride
    indexed = None if access.indexed is None else (access.indexed, strides[INDEXED])
    buffer = None if access.buffer is None else place.buffer
    return Tensor(
        buffer, access.dtype, offset, tuple(strides[:BLOCKS]), place.layout.misalignment, indexed, access.padded
    )


def _with_room_noted(tensor: Tensor, place: Place, sizes: Shape) -> Tensor:
    last = tensor.offset + sum(max(0, step * (size - 1)) for step, size in zip(tensor.strides, sizes, strict=True))
    return tensor._replace(has_room_after=(last - place.offset + RUN) * tensor.dtype.size <= place.layout.span[1])


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor
    reduced: tuple[bool, ...]  # by each finish


def _fold_fusion(fusion: Fusion, places: dict[int, Place]) -> Iterator[Problem]:
    """One problem, unless the fusion has more than two batch axes that cannot be merged."""
    tensors, depth_strides, sides = [], [], []
    for number, operand in enumerate(fusion.operands):
        depth = fusion.products[number // 2].depth
        for access in operand:
            sides.append(number % 2)
            tensors.append(tensor_of(access, places, (*fusion.shape, *depth)))
            summed = zip(depth, tensors[-1].strides[len(fusion.shape) :], strict=True)
            steps = [stride for size, stride in summed if size > 1]
            depth_strides.append(steps[-1] if steps else 0)
    operands = len(tensors)
    sizes = (*fusion.shape, *fusion.products[0].depth, fusion.stream.depth) if fusion.stream else fusion.shape
    tensors += [tensor_of(access, places, sizes) for access in fusion.accesses[operands:]]
    streamed = len(tensors) - len(fusion.stream.accesses if fusion.stream else ())
    if not fusion.products and fusion.sorts_among is None:
        for number, access in enumerate(fusion.maths.inputs):
            if access.buffer is not None:
                tensors[number] = _with_room_noted(tensors[number], places[access.buffer], fusion.shape)
    *looped, outer, inner, row, column = _choose_axes(fusion, tensors, sides)
    axes = outer, inner, row, column

    for position in itertools.product(*(range(axis.size) for axis in looped)):
        folded = []
        for i, tensor in enumerate(tensors):
            strides = [axis.strides[i] for axis in axes]
            if i < operands:
                strides[2:] = strides[2 + sides[i]], depth_strides[i]
            elif i >= streamed:  # the first product's A, its B, and the inputs of its maths
                down, (across, deep) = strides[2], tensor.strides[-2:]
                strides[2:] = {streamed: (down, deep), streamed + 1: (across, deep)}.get(i, (down, across))
            offset = tensor.offset + sum(at * axis.strides[i] for at, axis in zip(position, looped, strict=True))
            folded.append(tensor._replace(offset=offset, strides=tuple(strides)))
        yield _problem(fusion, axes, iter(folded), places)


def _problem(fusion: Fusion, axes: Sequence[_Axis], tensors: Iterator[Tensor], places: dict[int, Place]) -> Problem:
    """The tensors come in the order of `Fusion.accesses`."""

    def take(count: int) -> tuple[Tensor, ...]:
        return tuple(itertools.islice(tensors, count))

    def fields(maths: Maths, outer: int, inner: int, m: int, n: int) -> dict[str, Any]:
        arrays = {"inputs": take(len(maths.inputs)), "results": take(len(maths.outputs))}
        return {"batch": (outer, inner), "m": m, "n": n, **arrays, "formula": maths.formula, "scalars": maths.scalars}

    def operand(access: Access) -> Tensor:
        return access.changed(lambda own: _with_its_last_axes(next(tensors), own, places))  # type: ignore[arg-type,return-value]

    products = tuple(Operands(operand(p.a), operand(p.b), math.prod(p.depth)) for p in fusion.products)
    groups = fusion.groups and fusion.groups.changed(lambda _: next(tensors))
    main = fields(fusion.maths, *(axis.size for axis in axes))
    mergings = []
    for number, finish in enumerate(fusion.finishes):
        after = fields(finish.maths, *(1 if axis.reduced[number] else axis.size for axis in axes))
        reduced = tuple(axis.reduced[number] for axis in axes)
        mergings.append(Merging(**after, reduced=reduced, reductions=finish.reductions))
    if products:
        main |= {
            "precision": fusion.products[0].precision,
            "scatters": fusion.products[0].scatters,
            "pairing": fusion.products[0].pairing,
            "joined": fusion.joined,
            "groups": groups,
        }
        if all(p.symmetry and main["m"] == fusion.shape[p.row_axis or 0] for p in fusion.products):
            main["symmetry"] = tuple(product.symmetry for product in fusion.products)
    main |= {"sorts_among": fusion.sorts_among, "selects": fusion.selects, "iteration": fusion.iteration}
    if stream := fusion.stream:
        first = Operands(next(tensors), next(tensors), stream.depth)
        middle = fields(stream.maths, axes[0].size, axes[1].size, main["m"], products[0].k)
        main["stream"] = Problem(**middle, products=(first,)), stream.weighing
    return Problem(
        **main, only_if=next(tensors, None), products=products, mergings=tuple(mergings), fixed_order=fusion.fixed_order
    )


def _with_its_last_axes(operand: Tensor, access: Access, places: dict[int, Place]) -> Tensor:
    """The matrices of groups become inner batches, and a part's blocks of rows its indexed axis."""
    if operand.indexed:
        operand = operand._replace(strides=(operand.strides[0], operand.indexed[1], *operand.strides[2:]), indexed=None)
    for number, walk in enumerate(access.view):
        for run in walk.runs:
            if run.axis == BLOCKS and access.buffer is not None:
                return operand._replace(indexed=(run.length, run.step * places[access.buffer].layout.strides[number]))
    return operand


def _choose_axes(fusion: Fusion, tensors: Sequence[Tensor], sides: Sequence[int]) -> list[_Axis]:
    """Any axes to loop over, and then the two of the batch, the rows and the columns. It merges all that it can.

    The operands' tensors come first, and `sides` has 0 for each that belongs to an A, and 1 for a B.
    """
    unit = _Axis(1, (0,) * len(tensors), (False,) * len(fusion.finishes))
    axes = {
        number: _Axis(size, tuple(t.strides[number] for t in tensors), tuple(number in f.axes for f in fusion.finishes))
        for number, size in enumerate(fusion.shape)
        if size > 1
    }
    if fusion.sorts_among is not None:
        *looped, rows, columns = (axes.get(number, unit) for number in range(len(fusion.shape)))
        return [*looped, unit, unit, rows, columns]
    products, groups = fusion.products, fusion.groups
    of_groups = axes.pop(products[0].group_axis, unit) if groups and products[0].group_axis is not None else unit
    in_tile = (products[0].row_axis, products[0].column_axis) if products else (None, len(fusion.shape) - 1)
    row, column = (unit if number is None else axes.pop(number, unit) for number in in_tile)

    def moves(side: int, axis: _Axis) -> bool:
        return any(stride for own, stride in zip(sides, axis.strides, strict=False) if own == side)

    def can_be_rows(axis: _Axis) -> bool:
        """Any axis along which B stays the same can serve as M."""
        if fusion.stream and axis.strides[1 - len(fusion.stream.accesses)]:  # so must the first product's
            return False
        return not moves(1, axis) and not any(p.scatters or p.groups for p in products)

    def regroups(axis: _Axis) -> bool:
        return bool(groups and any(axis.strides[len(sides) :][: len(groups.arrays)]))

    def can_be_columns(axis: _Axis) -> bool:
        """Such as heads that were split off them."""
        keeps_its_rows = fusion.stream or fusion.maths.formula.row_reductions
        return bool(products) and column.size > 1 and not (keeps_its_rows or moves(0, axis) or regroups(axis))

    batch: list[_Axis] = []
    for axis in reversed(axes.values()):
        if can_be_columns(axis) and (both := _merge(axis, column)):
            column = both
        elif can_be_rows(axis) and (both := _merge(axis, row)):
            row = both
        elif batch and (both := _merge(axis, batch[-1])):
            batch[-1] = both
        else:
            batch.append(axis)
    longest = max(filter(can_be_rows, batch), key=lambda axis: axis.size, default=row)
    if row.size < min(_FEWEST_ROWS, longest.size) and not any(row.reduced):
        batch[batch.index(longest)], row = row, longest
    widest = max(filter(can_be_columns, batch), key=lambda axis: axis.size, default=column)
    if column.size < min(_FEWEST_COLUMNS, widest.size) and not any(column.reduced):
        batch[batch.index(widest)], column = column, widest
    batch.sort(key=lambda axis: (any(axis.reduced), can_be_columns(axis), axis.size))
    if groups:  # a launch has one set of groups
        batch += [unit, of_groups] if batch and regroups(batch[-1]) else [of_groups]
    return [unit, unit, *batch, row, column]


def _merge(outer: _Axis, inner: _Axis) -> _Axis | None:
    if inner.size == 1:
        return outer
    follows = all(o == i * inner.size for o, i in zip(outer.strides, inner.strides, strict=True))
    fits = outer.size * inner.size <= MAX_DIMENSION
    return inner._replace(size=outer.size * inner.size) if follows and fits and outer.reduced == inner.reduced else None
