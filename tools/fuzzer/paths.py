"""The compiler's special paths. Some start only at sizes beyond a case's, so their thresholds are lowered."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from tilemm.autodiff import saved_softmax
from tilemm.fusion import chunks, rewrites
from tilemm.fusion.rewrites.sized import SizedIdentity, with_sized_identity

# Each is taken where its function gives something other than None.
_FUNCTIONS = {"saved softmax": (saved_softmax.SavedSoftmax, "operand_gradients"), "chunks": (chunks, "_restricted")}
_IDENTITIES: dict[SizedIdentity, str] = {
    rewrites.push_gathers: "moved gather",
    rewrites.move_row_scales: "moved norm",
    rewrites.sink_joins: "moved join",
    rewrites.join_products: "sum of products",
}
PATHS = (*_FUNCTIONS, *_IDENTITIES.values())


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

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(rewrites, "with_sized_identity", with_watched_identity))
        if rng.random() < 0.75:
            patches.enter_context(mock.patch.object(saved_softmax, "SMALLEST_BYTES", 1))
        if rng.random() < 0.5:  # a few chunks, whatever the size
            patches.enter_context(mock.patch.object(chunks, "LARGEST_BYTES", elements // rng.choice((1, 2))))
        for name, (owner, attribute) in _FUNCTIONS.items():
            patches.enter_context(mock.patch.object(owner, attribute, watched(name, getattr(owner, attribute))))
        yield
