"""What a benchmark found, and its versioned JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tilemm.errors import OptionError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    function: str
    shape: str
    dtype: str
    precision: str
    layout: str
    kernel: str
    flops: int
    right: bool
    largest_relative_error: float | None  # on non-negative data
    mean_relative_error: float | None
    microseconds: float | None = None  # a wrong kernel is never timed, and nor is the emulator
    peer_microseconds: dict[str, float] = field(default_factory=dict)
    extra_bytes: int | None = None  # the most device memory that a call takes beside its results, if measured

    @property
    def types(self) -> str:
        dtype = self.dtype if self.precision == "ieee" else f"{self.dtype} {self.precision}"
        return f"{dtype} {self.layout}"

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peer_microseconds, key=self.peer_microseconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over this row's."""
        peer = self.fastest_peer
        return self.peer_microseconds[peer] / self.microseconds if peer and self.microseconds else None

    @property
    def teraflops(self) -> float | None:
        return self.flops / self.microseconds / 1e6 if self.microseconds else None


@dataclass(frozen=True)
class Results:
    suite: str | None
    machine: dict[str, Any]  # the hardware, and the libraries' versions
    rows: list[Row]

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1, allow_nan=False) + "\n"

    @staticmethod
    def read(path: Path) -> Results:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if (version := stored["version"]) != FORMAT_VERSION:
            raise OptionError(f"{path} has format version {version}, and this tilemm reads {FORMAT_VERSION}. Upgrade.")
        return Results(stored["suite"], stored["machine"], [Row(**row) for row in stored["rows"]])
