"""Notices a function that draws random numbers or reads a clock. A trace would give its first draw at every call."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tilemm.errors import TraceError
from tilemm.tracing.watches import Reach

_TORCH_DRAWS = {
    *("rand", "randn", "randint", "randperm", "bernoulli", "normal", "multinomial", "poisson", "sample", "rsample"),
    *("rand_like", "randn_like", "randint_like", "uniform_", "normal_", "bernoulli_", "random_", "exponential_"),
}
# With no generator to look at, these show only in that a second trace differs from the first.
_OTHER_SOURCES = {
    *("default_rng", "Random", "RandomState", "SystemRandom", "urandom", "secrets", "uuid4", "next"),
    *("time", "time_ns", "perf_counter", "monotonic", "now"),
}


class Nondeterminism:
    """The generators and clocks that one function can reach."""

    def __init__(self, reach: Reach) -> None:
        self._readers = list(_state_readers(reach))
        self._names_a_source = not _OTHER_SOURCES.isdisjoint(reach.names)
        self._at_first = self.states()

    def states(self) -> list[str]:
        return [repr(read()) for read in self._readers]

    @property
    def suspected(self) -> bool:
        return self._names_a_source or self.states() != self._at_first


def _state_readers(reach: Reach) -> Iterator[Callable[[], Any]]:
    legacy = getattr(sys.modules.get("numpy.random"), "RandomState", ())
    for value in reach.objects.values():
        owner = value if isinstance(value, ModuleType) else getattr(value, "__self__", value)
        if owner is random or (isinstance(owner, random.Random) and not isinstance(owner, random.SystemRandom)):
            yield owner.getstate
        elif owner is np and "random" in reach.names:
            yield lambda: _listed(np.random.get_state())
        elif isinstance(owner, legacy) or getattr(owner, "__name__", None) == "numpy.random":
            yield lambda owner=owner: _listed(owner.get_state())  # type: ignore[misc]
        elif type(owner).__name__ == "Generator" and hasattr(owner, "bit_generator"):
            yield lambda owner=owner: owner.bit_generator.state  # type: ignore[misc]
        elif type(owner).__name__ == "Generator" and hasattr(owner, "initial_seed"):
            yield lambda owner=owner: owner.get_state().tolist()  # type: ignore[misc]
        elif owner is sys.modules.get("torch") and not _TORCH_DRAWS.isdisjoint(reach.names):
            yield lambda owner=owner: owner.get_rng_state().tolist()  # type: ignore[misc]


def _listed(state: Any) -> list[Any]:
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]


def refusal(function: Callable[..., Any]) -> TraceError:
    name = getattr(function, "__name__", "The function")
    return TraceError(
        f"{name} draws a random number, reads a clock or counts its own calls. "
        "It is run only when it is traced, so that value would never change. Pass it as an argument."
    )
