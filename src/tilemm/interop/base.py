"""What tilemm needs of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from tilemm.plan.problem import Layout
from tilemm.program.dtypes import DType
from tilemm.program.shapes import Shape

HOST = -1  # in place of a GPU's index


class Description(NamedTuple):
    layout: Layout
    device: int


class Adapter(ABC):
    library: str

    @abstractmethod
    def read(self, array: Any) -> tuple[Any, int, tuple[Any, ...]]:
        """Runs for each array of each call, so it is quick and checks nothing.

        Returns the array to use, its address, and a key that holds all that `describe` looks at. The array to
        use is a copy if the given one cannot be read through an address and strides.
        """

    @abstractmethod
    def describe(self, array: Any, name: str) -> Description:
        """Runs for a new key, and refuses what cannot be used."""

    @abstractmethod
    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        """A function that makes a contiguous array, aligned to 16 bytes, and returns it with its address."""

    def stream_getter(self, device: int) -> Callable[[], int]:
        """A function that returns the caller's current stream."""
        return lambda: 0

    def check_inputs(self, array: Any, name: str) -> None:  # noqa: B027
        """Refuses an input that can be planned for, but not run."""

    def check_writable(self, out: Any) -> None:  # noqa: B027
        pass

    def note_write(self, out: Any) -> None:  # noqa: B027
        pass
