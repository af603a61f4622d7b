from collections.abc import Callable, Mapping, Sequence
from typing import Any

BUILT_FROM: str

class Launcher:
    def __init__(
        self,
        entry_points: Mapping[str, int],
        device: int,
        context: int,
        launches: tuple[tuple[Any, ...], ...],
        error_for: Callable[[str, int, int, int], Exception],
    ) -> None:
        """`error_for` gets what failed, the driver's status, and the numbers of the launch and of its tensor map."""

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int, /) -> None:
        """Each scalar is read as its bytes."""

class TensorReader:
    def __init__(self, classes: tuple[type, ...], exchange: object) -> None:
        """`exchange` is their `__dlpack_c_exchange_api__`. With anything else, their attributes are read instead."""

    def read(self, *values: Any) -> tuple[bytes, list[Any], list[int], list[Any]] | None:
        """A key, and the tensors, their addresses and the numbers in these nests. None if anything is unusual."""

def connect_xla(prepare: Callable[..., tuple[Any, ...]], /) -> dict[tuple[bool, bool], int]:
    """The addresses of the handler's entry points, by whether they are for a GPU and have a reserved workspace.

    frameworks/xla/handler.py has the `prepare` that they call.
    """

def disconnect_xla() -> None:
    """Waits for the handlers that are in Python. Any that needs Python later fails."""

def register_with_xla(api: int, name: str, platform: str, entry_point: int, /) -> str | None:
    """`api` is the address of an XLA's table of functions. If that refuses, this gives its reason."""
