"""What tilemm needs of an array library."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from tilemm.ir.dtypes import UINT8, DType
from tilemm.ir.graph import Program
from tilemm.ir.shapes import Shape
from tilemm.options import Options
from tilemm.plan.tensors import Layout
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.trace import Write

Run = Callable[[Sequence[Any]], Sequence[Any]]  # a program, from its arrays to its results
Form = tuple[Shape, DType]
HOST = -1  # in place of a GPU's index


class Diverted(Exception):
    """The call belongs to a framework's compiler or engine. The argument names the module of `tilemm.frameworks`."""


def framework(name: str) -> Any:
    """The way up to a module of `tilemm.frameworks`, which is imported only once a call needs it."""
    return importlib.import_module(f"tilemm.frameworks.{name}")


class Description(NamedTuple):
    layout: Layout
    device: int


class Differentiable(Protocol):
    """What a library's autograd gets of a call: see runtime/passes.py."""

    differentiable: list[bool]  # for each result
    hidden: list[int]  # the residuals that are neither arguments nor results

    def forward(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]: ...

    def backward(self, residuals: Sequence[Any], upstream: Sequence[Any]) -> list[Any]: ...

    def recorded_backward(self, residuals: Sequence[Any], upstream: Sequence[Any]) -> list[Any]: ...


class QuickReader(NamedTuple):
    """For warm calls. Two calls with the same key and mode here would have the same key from their Adapter."""

    # From any nests of arguments: a key, the arrays, their addresses and the numbers. None leaves them to the Adapter.
    read: Callable[..., tuple[bytes, list[Any], list[int], list[Any]] | None]
    mode: Callable[[], Any]  # and so does None here


class Adapter(ABC):
    library: str
    truncates_into_out = True  # a float result may go into an integer `out` although nothing names that type
    waits = False  # its arrays name no stream, so a call on a GPU must end before it returns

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

    def workspace_allocator(self, size: int, device: int) -> Callable[[], tuple[Any, int]]:
        return self.allocator((size,), UINT8, device)

    def quick_reader(self, heeds_modes: bool) -> QuickReader | None:
        """`heeds_modes` is false for calls that leave `mode` out of their keys."""
        return None

    def check_type(self, kind: type) -> None:  # noqa: B027
        """Runs for each new subclass of the library's array. It may divert."""

    def mode(self) -> Any:  # noqa: B027
        """Runs once in each call, for the key: the library's own state that a call depends on. It may divert."""

    def dialect(self, array: Any) -> Dialect:
        """For a call with this array, in the library's present modes."""
        return Dialect(Library.OTHER, type(array))

    def class_of(self, array: Any) -> type:
        """What `isinstance` should find in its stand-in."""
        return type(array)

    def stream_getter(self, device: int) -> Callable[[], int]:
        """A function that returns the caller's current stream."""
        return lambda: 0

    def wants_gradient(self, array: Any, name: str) -> bool:
        """Runs for a new key, so the key must hold the answer."""
        return False

    def record(self, passes: Differentiable, arrays: list[Any]) -> Sequence[Any]:
        """Runs the forward pass under the library's autograd. Only a library whose arrays want gradients needs it."""
        raise NotImplementedError

    def call_program(
        self, program: Program, options: Options, arrays: Sequence[Any], forms: Sequence[Form], numbers: Sequence[Any]
    ) -> list[Any]:
        """Under all the library's modes and transforms. An array that is None has its form. As for `record`."""
        raise NotImplementedError

    def seed(self, array: Any) -> Any:
        """An int64 with no dimensions from the library's generator, on the array's device. Only torch has one."""
        raise NotImplementedError

    def enabling_gradients(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def run_and_write(self, writes: Sequence[Write], run: Run, arrays: Sequence[Any]) -> list[Any]:
        """Runs a program, and copies results into its arrays, under the library's autograd. As for `record`."""
        raise NotImplementedError

    def check_writable(self, out: Any) -> None:  # noqa: B027
        pass

    def note_write(self, out: Any) -> None:  # noqa: B027
        pass
