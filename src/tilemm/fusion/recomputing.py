"""Keeps squares out of memory. A fusion that reads one runs window by window, and what each needs is made just before.

Windows lie along axes that the reader does not sum over, so they are independent, and no sum is carried between them.
The price is that each reader computes the square for itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tilemm.fusion import squares, views, windows
from tilemm.fusion.chain import Buffer, Chain, Fusion, Maths
from tilemm.fusion.formula import Formula, Output, Step
from tilemm.fusion.loops import Loop, every_window
from tilemm.fusion.pruning import with_outputs
from tilemm.fusion.views import Access, Walk
from tilemm.fusion.windows import Box
from tilemm.ir.dtypes import BOOL, INT64, DType
from tilemm.ir.shapes import Shape

_NEGLIGIBLE = 16  # a square that takes less than one part in so many of the room stays whole


class _TooLarge(Exception):
    """No window of the fusion that reads these squares is small enough."""

    def __init__(self, buffers: Collection[int | None]) -> None:
        self.buffers = buffers


def within_bounds(chain: Chain, loop: Loop) -> Chain:
    sizes = {n: chain.temporary(n).bytes for n in chain.squares if _is_written_and_then_read(chain, n)}
    chosen = {buffer for buffer, size in sizes.items() if size * _NEGLIGIBLE > squares.CHUNK_BYTES}
    while sum(sizes[buffer] for buffer in chosen) > squares.CHUNK_BYTES:
        try:
            return _Recomputing(reduce(_with_axes_merged, chosen, chain), chosen).chain(loop)
        except _TooLarge as error:
            chosen.difference_update(error.buffers)
    return chain


def _is_written_and_then_read(chain: Chain, buffer: int) -> bool:
    """A buffer that chunks.py fills again and again is not."""
    writes = [n for n, fusion in enumerate(chain.fusions) if any(x.buffer == buffer for x in fusion.outputs)]
    reads = [n for n, fusion in enumerate(chain.fusions) if any(x.buffer == buffer for x in fusion.reads)]
    return bool(writes and reads) and writes[-1] < reads[0]


def _with_axes_merged(chain: Chain, buffer: int) -> Chain:
    """Axes that one access walks as one become one for all, so that every access stays within each axis."""
    old = chain.temporary(buffer)
    accesses = (access for fusion in chain.fusions for access in fusion.accesses if access.buffer == buffer)
    merged_by_each = (windows.merged_axes(access, old.shape) for access in accesses)
    if not (axes := next(filter(None, merged_by_each), None)):
        return chain
    if len(axes) == 1 or old.strides[axes[0]] != math.prod(old.shape[axes[1] : axes.stop]) * old.strides[axes[-1]]:
        raise _TooLarge([buffer])

    def merged(access: Access) -> Access:
        if access.buffer != buffer:
            return access
        one = views.combined(0, ((old.strides[axis] // old.strides[axes[-1]], access.view[axis]) for axis in axes))
        return access._replace(view=(*access.view[: axes.start], one, *access.view[axes.stop :]))

    shape = (*old.shape[: axes.start], math.prod(old.shape[axes.start : axes.stop]), *old.shape[axes.stop :])
    temporaries = tuple(old._replace(shape=shape) if one is old else one for one in chain.temporaries)
    fusions = tuple(fusion.with_accesses(merged) for fusion in chain.fusions)
    return _with_axes_merged(replace(chain, temporaries=temporaries, fusions=fusions), buffer)


class _Recomputing:
    def __init__(self, chain: Chain, chosen: Collection[int]) -> None:
        self._chain, self._squares = chain, chosen
        self._first_piece = chain.buffer_count
        self._pieces: list[Buffer] = []
        fusions = chain.fusions
        if any(self._compares(fusion) for fusion in fusions):
            fusions = tuple(_repeatable(one) if self._of_squares(one.accesses) else one for one in fusions)
        self._fusions = fusions
        self._writers: dict[int | None, list[Fusion]] = {}
        for fusion in fusions:
            for output in self._of_squares(fusion.outputs):
                writer = with_outputs(fusion, output.__eq__)
                assert writer
                self._writers.setdefault(output.buffer, []).append(writer)

    def chain(self, loop: Loop) -> Chain:
        loop = loop if self._has_like_windows() else every_window
        fusions: list[Fusion] = []
        for reader in itertools.chain.from_iterable(map(self._readers_in, self._fusions)):
            if not self._of_squares(reader.reads):
                fusions.append(reader)
                continue
            for window, iteration in loop(reader.shape, self._window_shape(reader)):
                fusions += (replace(one, iteration=iteration) for one in self._computed(reader, window, {}, {}))
        temporaries = (*self._chain.temporaries, *self._pieces)
        return replace(self._chain, temporaries=temporaries, fusions=tuple(fusions), squares=())

    def _has_like_windows(self) -> bool:
        """Where a square is joined or reshaped, the fusions that make a piece of it depend on where that lies."""
        writes = [output for fusion in self._fusions for output in self._of_squares(fusion.outputs)]
        return len(writes) == len(self._squares) and all(len(walk.runs) <= 1 for x in writes for walk in x.view)

    def _of_squares(self, accesses: Sequence[Access]) -> list[Access]:
        return [access for access in dict.fromkeys(accesses) if access.buffer in self._squares]

    def _compares(self, fusion: Fusion) -> bool:
        """Whether it needs the very bits that another reader of the square saw."""
        if fusion.selects and self._of_squares(fusion.outputs):
            return True
        maths, steps = fusion.maths, fusion.maths.formula.steps
        compared = (steps[number] for number in maths.formula.compared)
        return any(
            s.op in ("input", "gather") and maths.inputs[int(s.detail)].buffer in self._squares for s in compared
        )

    def _readers_in(self, fusion: Fusion) -> Iterator[Fusion]:
        """What it does beside writing squares. Reductions along different axes need different windows."""
        if not (rest := with_outputs(fusion, lambda output: output.buffer not in self._squares)):
            return
        if len(rest.finishes) < 2 or not self._of_squares(rest.reads):
            yield rest
            return
        for maths in (rest.maths, *(finish.maths for finish in rest.finishes)):
            if part := with_outputs(rest, maths.outputs.__contains__):
                yield part

    def _window_shape(self, reader: Fusion) -> Shape:
        """It halves, each time, the axis that leads to the least reading of the other arrays again."""
        shape, free = reader.shape, windows.free_axes(reader)
        held = self._costs(reader, shape)[1]

        def resized(axis: int, size: int) -> tuple[float, int, Shape]:
            smaller = (*shape[:axis], size, *shape[axis + 1 :])
            return *self._costs(reader, smaller), smaller

        while held > squares.CHUNK_BYTES:
            options = [resized(axis, windows.halved(shape[axis])) for axis in free if resized(axis, 1)[1] < held]
            if not options:
                raise _TooLarge({access.buffer for access in reader.reads})
            _, held, shape = min(options)
        return shape

    def _costs(self, reader: Fusion, shape: Shape) -> tuple[float, int]:
        """The bytes of other arrays that all windows of this shape touch, and those of the pieces that one holds."""
        known = len(self._pieces)
        fusions = self._computed(reader, windows.whole(shape), {}, {})
        held = sum(piece.bytes for piece in self._pieces[known:])
        del self._pieces[known:]
        touched = 0
        for fusion in fusions:
            for access in fusion.accesses:
                if access.buffer is not None and access.buffer < self._first_piece:
                    touched += math.prod(map(len, windows.touched(access, ()))) * access.dtype.size
        return touched * math.prod(reader.shape) / math.prod(shape), held

    def _computed(
        self,
        fusion: Fusion,
        window: Box,
        outputs: dict[Access, tuple[int, Box]],
        at_hand: dict[tuple[int, Box], tuple[int, Box]],
    ) -> list[Fusion]:
        """The window, after the fusions that make what it reads. `at_hand` has the piece for each box so far."""
        before, pieces = list[Fusion](), dict(outputs)
        for access in self._of_squares(fusion.reads):
            assert access.buffer is not None
            wanted = access.buffer, windows.touched(access, window)
            if wanted not in at_hand:
                before += self._made(*wanted, at_hand)
            pieces[access] = at_hand[wanted]
        own = windows.restricted(fusion, window, pieces)
        if fusion.products and fusion.products[0].scatters and (rows := fusion.products[0].row_axis) is not None:
            return [*before, *self._scattering_into(own, window[rows], fusion.shape[rows])]
        return [*before, own]

    def _made(self, square: int, box: Box, at_hand: dict[tuple[int, Box], tuple[int, Box]]) -> list[Fusion]:
        parts = []
        for writer in self._writers[square]:
            output = next(output for output in writer.outputs if output.buffer == square)
            parts += [(writer, output, window) for window in windows.windows_writing(writer, output, box)]
        held = windows.hull([box, *(windows.touched(output, window) for _, output, window in parts)])
        piece = self._new(self._chain.temporary(square)._replace(shape=tuple(map(len, held)))), held
        at_hand[square, box] = piece
        return [f for writer, output, window in parts for f in self._computed(writer, window, {output: piece}, at_hand)]

    def _new(self, buffer: Buffer) -> int:
        self._pieces.append(buffer)
        return self._first_piece + len(self._pieces) - 1

    def _scattering_into(self, fusion: Fusion, rows: range, size: int) -> list[Fusion]:
        """A scatter counts its rows from the window's first, so its indices must too."""
        if len(rows) == size:
            return [fusion]
        (product,) = fusion.products
        sizes, axes = (*fusion.shape, *product.depth), sorted(views.axes_of(product.a.view))
        shape = tuple(sizes[axis] for axis in axes)
        moved = Access(self._new(Buffer(shape, INT64)), INT64, views.identity(shape))
        own_axes = [views.along(axes.index(axis), n) if axis in axes else views.FIXED for axis, n in enumerate(sizes)]
        # As positions these two are parameters, so that all windows share one kernel.
        bounds = (Access(None, INT64, (Walk(position),)) for position in (size, rows.start))
        maths = Maths(_counted_from(product.a.dtype), (product.a.through(tuple(own_axes)), *bounds), (moved,), ())
        indices = moved.through(tuple(views.along(axis, sizes[axis]) for axis in axes))
        return [Fusion(shape, (), maths), replace(fusion, products=(product._replace(a=indices),))]


def _counted_from(index_type: DType) -> Formula:
    """Its inputs are an index, the count of all rows, and the window's first row.

    An index that comes before the window must not become negative, and so count from its end. It goes past all rows.
    """
    steps: list[Step] = []

    def step(op: str, *args: int, dtype: DType = INT64, detail: int | str = 0) -> int:
        steps.append(Step(op, args, dtype, detail))
        return len(steps) - 1

    index = step("convert", step("input", dtype=index_type.compute))
    size, first, zero = step("input", detail=1), step("input", detail=2), step("literal", detail="0")
    row = step("where", step("less", index, zero, dtype=BOOL), step("add", index, size), index)
    counted = step("where", step("less", row, first, dtype=BOOL), size, step("subtract", row, first))
    return Formula(tuple(steps), (Output(counted, INT64),))


def _repeatable(fusion: Fusion) -> Fusion:
    """So that every copy of it gives the same bits."""
    maths = fusion.maths._replace(formula=replace(fusion.maths.formula, exact=True))
    return replace(fusion, maths=maths, fixed_order=bool(fusion.products))
