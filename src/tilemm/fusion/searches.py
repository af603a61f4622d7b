"""A top-k of long rows of a square takes them a chunk at a time, and carries its winners from each to the next.

The k-th best so far is a bar that few scores pass. So the product flags the groups of columns in which one does, and
need not store the others, and the selection reads only what is flagged. The data decide the time, never the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tilemm.fusion import squares, views, windows
from tilemm.fusion.chain import Buffer, Chain, Fusion, Maths, Selection
from tilemm.fusion.formula import SIEVE_COLUMNS, Formula, Output, Step
from tilemm.fusion.loops import Loop
from tilemm.fusion.views import Access, View, Walk
from tilemm.ir.dtypes import BOOL, Kind
from tilemm.ir.shapes import Shape

FEWEST_ROWS = 128  # a warp takes each. Fewer go in segments: see rewrites/ranks.py.
_FEWEST_CHUNKS = 3  # along a row, since the first has no bar
_COLUMNS_FOR_EACH = 128  # winner, so that under half of the second chunk's groups are flagged
_NARROWEST, _WIDEST = 2048, 1 << 17  # a warp lists a chunk's groups in shared memory
_WHOLE_WORDS = 4 * SIEVE_COLUMNS  # flags are read in fours
_BATCH_AXES = 2  # of a kernel


def chunk_shape(shape: Shape, kept: int, element_bytes: int) -> Shape | None:
    """For scores whose rows run along the last axis. None where chunks would not pay."""
    (*rows, length), room = shape, squares.CHUNK_BYTES // element_bytes
    if math.prod(rows) < FEWEST_ROWS or math.prod(shape) <= room:
        return None
    most_rows = max(room // max(_NARROWEST, _COLUMNS_FOR_EACH * kept), FEWEST_ROWS)
    while math.prod(rows) > most_rows:
        axis = next(axis for axis, size in enumerate(rows) if size > 1)
        rows[axis] = windows.halved(rows[axis])
    columns = min(_WIDEST, room // math.prod(rows)) // _WHOLE_WORDS * _WHOLE_WORDS
    return (*rows, columns) if kept <= columns <= length // _FEWEST_CHUNKS else None


def with_searches(chain: Chain, loop: Loop, sieves: bool) -> Chain:
    """Without `sieves`, every score is stored and read."""
    for selecting in [fusion for fusion in chain.fusions if fusion.selects and len(fusion.outputs) == 2]:
        if search := _Search.of(chain, selecting):
            chain = search.chain(loop, sieves)
    return chain


class _Search:
    def __init__(self, chain: Chain, scoring: Fusion, selecting: Fusion, axes: list[int | None], chunk: Shape) -> None:
        """`axes` has, for each of the selection's, that of the fusion which makes the scores."""
        self._chain, self._scoring, self._selecting, self._axes, self._chunk = chain, scoring, selecting, axes, chunk
        self._first_buffer = chain.buffer_count

    @staticmethod
    def of(chain: Chain, selecting: Fusion) -> _Search | None:
        assert selecting.selects
        (scores,) = selecting.reads
        users = [fusion for fusion in chain.fusions if any(x.buffer == scores.buffer for x in fusion.accesses)]
        chunk = chunk_shape(selecting.shape, selecting.selects.kept, scores.dtype.size)
        if not chunk or scores.buffer not in chain.squares or len(users) != 2:
            return None
        scoring, winners = users[0], [x.buffer for x in selecting.outputs if x.buffer in chain.squares]
        if len(scoring.outputs) != 1 or scoring.finishes or scoring.stream or scoring.only_if:
            return None
        if any(x.buffer in chain.squares for x in scoring.reads) or any(p.scatters for p in scoring.products):
            return None
        if sum(chain.temporary(buffer).bytes for buffer in winners if buffer is not None) > squares.CHUNK_BYTES:
            return None
        axes = _corresponding(scoring, selecting)
        is_free = len(windows.free_axes(scoring)) == len(scoring.shape)
        return _Search(chain, scoring, selecting, axes, chunk) if axes and is_free and _is_one_launch(scoring) else None

    def chain(self, loop: Loop, sieves: bool) -> Chain:
        chain, (scores,) = self._chain, self._selecting.reads
        own = [
            replace(fusion, iteration=iteration)
            for window, iteration in loop(self._selecting.shape, self._chunk)
            for fusion in self._fusions(window, sieves)
        ]
        others = (fusion for fusion in chain.fusions if fusion is not self._scoring)
        fusions = tuple(itertools.chain.from_iterable(own if one is self._selecting else [one] for one in others))
        buffers = Buffer(self._chunk, scores.dtype), Buffer((*self._chunk[:-1], self._chunk[-1] // SIEVE_COLUMNS), BOOL)
        spent = {access.buffer for access in self._selecting.accesses}
        remaining = tuple(buffer for buffer in chain.squares if buffer not in spent)
        return replace(chain, temporaries=(*chain.temporaries, *buffers), fusions=fusions, squares=remaining)

    def _fusions(self, window: windows.Box, sieves: bool) -> Iterator[Fusion]:
        """The chunk's scores, and then the selection from them."""
        scoring, selecting, first = self._scoring, self._selecting, window[-1].start
        assert selecting.selects
        view = views.identity(selecting.shape)
        scores = Access(self._first_buffer, selecting.reads[0].dtype, view)
        flags = Access(self._first_buffer + 1, BOOL, (*view[:-1], views.FIXED))
        pieces = {scores: (self._first_buffer, window), flags: (self._first_buffer + 1, (*window[:-1], range(1)))}

        # Equal vectors must tie, whichever chunks they are in.
        maths = scoring.maths._replace(formula=replace(scoring.maths.formula, exact=True))
        maths = maths._replace(outputs=(self._in_scoring(scores),))
        if sieves and first:
            bar = self._in_scoring(selecting.outputs[0], rank=selecting.selects.kept - 1)
            formula = _sieving(maths.formula, selecting.selects, len(maths.inputs))
            maths = Maths(formula, (*maths.inputs, bar), (*maths.outputs, self._in_scoring(flags)), maths.scalars)
        own = dict(zip(self._axes, window, strict=True))
        yield windows.restricted(
            replace(scoring, maths=maths, fixed_order=bool(scoring.products)),
            tuple(own.get(axis, range(1)) for axis in range(len(scoring.shape))),
            {self._in_scoring(access): piece for access, piece in pieces.items()},
        )
        maths = selecting.maths._replace(inputs=(scores, flags) if sieves else (scores,))
        resumed = replace(selecting, maths=maths, selects=selecting.selects._replace(first=first))
        yield windows.restricted(resumed, window, pieces)

    def _in_scoring(self, access: Access, rank: int = 0) -> Access:
        """One of the selection's. `rank` chooses among its winners."""
        sizes = zip(self._axes, self._selecting.shape, strict=True)
        view: View = tuple(views.FIXED if axis is None else views.along(axis, size) for axis, size in sizes)
        return access.through((*view, Walk(rank)))._replace(indexed=None)


def _is_one_launch(fusion: Fusion) -> bool:
    """Whatever its strides are, and so even if none of its axes merge."""
    if not fusion.products:
        return len(fusion.shape) <= _BATCH_AXES + 1
    in_tile = {fusion.products[0].row_axis, fusion.products[0].column_axis} - {None}
    return len(fusion.shape) <= _BATCH_AXES + len(in_tile)


def _corresponding(scoring: Fusion, selecting: Fusion) -> list[int | None] | None:
    """None unless the one's axes are just the other's, in some order."""
    axes: list[int | None] = [None] * len(selecting.shape)
    for written, read in zip(scoring.outputs[0].view, selecting.reads[0].view, strict=True):
        if written == read == views.FIXED:
            continue
        if written.axis is None or read.axis is None:
            return None
        size = selecting.shape[read.axis]
        if not (written.is_whole(size) and read.is_whole(size)):
            return None
        axes[read.axis] = written.axis
    return axes if math.prod(scoring.shape) == math.prod(selecting.shape) else None


def _sieving(formula: Formula, selection: Selection, bar_number: int) -> Formula:
    """A NaN on either side passes, and the selection then judges it."""
    steps, ((score, dtype),) = list(formula.steps), formula.outputs
    store_keeps_order = dtype.kind is Kind.FLOAT and steps[score].dtype.compute is dtype.compute
    if not store_keeps_order:
        steps.append(Step("convert", (score,), dtype))
        score = len(steps) - 1
    worse = "less" if selection.descends else "greater"
    loses = worse if selection.last_wins else f"{worse}_equal"  # a tie goes to the earlier column, unless the last wins
    bar = len(steps)
    steps += (
        Step("input", (), dtype.compute, bar_number),
        Step(loses, (score, bar), BOOL),
        Step("invert", (bar + 1,), BOOL),
    )
    return replace(formula, steps=tuple(steps), outputs=(*formula.outputs, Output(bar + 2, BOOL)), sieves=True)
