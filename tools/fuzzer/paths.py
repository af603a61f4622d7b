"""The compiler's special paths. Some start only at sizes beyond a case's, so their thresholds are lowered."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from fuzzer.drafts import Rejected
from tilemm.autodiff import saved_softmax
from tilemm.fusion import chunks, loops, rewrites, searches, squares, streams, windows
from tilemm.fusion.rewrites import pairwise, ranks, thin_sums
from tilemm.fusion.rewrites.sized import SizedIdentity, with_sized_identity
from tilemm.plan import partials, rowwise
from tilemm.plan import streams as stream_plans
from tilemm.plan.sm90 import whole_rows

_MOST_WINDOWS = 4000  # a lowered threshold can cut a case into so many that it takes hours

# Each is taken where its function gives something other than None.
_FUNCTIONS = {
    "saved softmax": (saved_softmax.SavedSoftmax, "operand_gradients"),
    "chunks": (chunks, "_restricted"),
}
_IDENTITIES: dict[SizedIdentity, str] = {
    rewrites.push_gathers: "moved gather",
    rewrites.move_row_scales: "moved norm",
    rewrites.sink_joins: "moved join",
    rewrites.join_products: "sum of products",
}
PATHS = (*_FUNCTIONS, *_IDENTITIES.values())
_OF_LARGE_CASES_OR_HOPPER = {
    "search": (searches._Search, "chain"),
    "whole rows": (whole_rows, "spare_registers"),
    "rows in threads": (rowwise, "RowwiseParams"),
    "stream": (stream_plans, "_config"),
}


@contextmanager
def watching_paths(rng: random.Random, taken: set[str], elements: int) -> Iterator[None]:
    """Adds the names of the paths to `taken`. `elements` is the size of the function's largest value."""

    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if (result := function(*args)) is not None:
                taken.add(name)
            return result

        return call

    def with_watched_identity(scope: Any, results: Any, identity: SizedIdentity) -> list[int]:
        name = _IDENTITIES.get(identity)
        return with_sized_identity(scope, results, watched(name, identity) if name else identity)

    def restricted(*args: Any, original: Callable[..., Any] = windows.restricted) -> Any:
        if next(made) > _MOST_WINDOWS:
            raise Rejected
        return original(*args)

    made = itertools.count()
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(windows, "restricted", restricted))
        patches.enter_context(mock.patch.object(rewrites, "with_sized_identity", with_watched_identity))
        if rng.random() < 0.75:
            patches.enter_context(mock.patch.object(saved_softmax, "SMALLEST_BYTES", 1))
        if rng.random() < 0.5:  # a few chunks, whatever the size
            patches.enter_context(mock.patch.object(chunks, "LARGEST_BYTES", elements // rng.choice((1, 2))))
        if elements % 3:
            patches.enter_context(mock.patch.multiple(rowwise, _FEWEST_TILES=0, _FEWEST_BLOCKS_AN_SM=0))
        if rng.random() < 0.4:
            for owner, attribute, value in _for_small_squares(rng, elements):
                patches.enter_context(mock.patch.object(owner, attribute, value))
        for name, (owner, attribute) in (_FUNCTIONS | _OF_LARGE_CASES_OR_HOPPER).items():
            patches.enter_context(mock.patch.object(owner, attribute, watched(name, getattr(owner, attribute))))
        yield


def _for_small_squares(rng: random.Random, elements: int) -> list[tuple[Any, str, Any]]:
    """Any large temporary then counts as a square, and runs in a few windows."""
    return [
        (squares, "_RATIO", rng.choice((0.01, 0.3, 1))),
        (squares, "CHUNK_BYTES", elements // rng.choice((1, 2))),
        (partials, "PARTIAL_BYTES", max(4096, elements // 8)),
        (partials, "_OPERAND_MULTIPLE", 0),
        (loops, "FEWEST_SAMPLED", 7),
        (streams, "SHORTEST", 16),
        (streams, "_FEWEST_ROWS", 2),
        (thin_sums, "_SHORTEST_SUM", 8),
        (pairwise, "FEWEST_ROWS", 2),
        (searches, "FEWEST_ROWS", 2),
        (searches, "_FEWEST_CHUNKS", 1),
        (ranks, "SHORTEST_SEGMENT", 16),
        (ranks, "_SEGMENT_FOR_EACH", 2),
    ]
