"""The compiler's special paths. Some start only at sizes beyond a case's, so their thresholds are lowered."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from tilemm.autodiff import saved_softmax
from tilemm.fusion import chunks, rewrites

# Each is taken where this function gives something other than None.
PATHS = {
    "saved softmax": (saved_softmax.SavedSoftmax, "operand_gradients"),
    "chunks": (chunks, "_restricted"),
    "moved gather": (rewrites, "push_gathers"),
    "moved norm": (rewrites, "move_row_scales"),
    "moved join": (rewrites, "sink_joins"),
    "sum of products": (rewrites, "join_products"),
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

    with ExitStack() as patches:
        if rng.random() < 0.75:
            patches.enter_context(mock.patch.object(saved_softmax, "SMALLEST_BYTES", 1))
        if rng.random() < 0.5:  # a few chunks, whatever the size
            patches.enter_context(mock.patch.object(chunks, "LARGEST_BYTES", elements // rng.choice((1, 2))))
        for name, (owner, attribute) in PATHS.items():
            patches.enter_context(mock.patch.object(owner, attribute, watched(name, getattr(owner, attribute))))
        yield
