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
