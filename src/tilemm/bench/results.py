"""What a benchmark found, and its versioned JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tilemm.errors import OptionError

FORMAT_VERSION = 2  # which added `runs`. Results with none are still written as version 1.
OURS = "tilemm"
OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Run:
    """What became of one contender in a workload, beside its time."""

    peak_bytes: int | None = None  # of device memory above the inputs
    relative_error: float | None = None  # in the Frobenius norm: the largest among the result and the gradients
    failure: str | None = None  # why it was not timed
    kernels: list[tuple[str, float]] = field(default_factory=list)  # names and microseconds, if profiled
    first_call_seconds: float | None = None  # of a model, with its compiling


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
    runs: dict[str, Run] = field(default_factory=dict)  # of tilemm and of each peer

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
        stored = {"version": FORMAT_VERSION, **asdict(self)}
        if not any(row.runs for row in self.rows):
            stored["version"] = 1
            for row in stored["rows"]:
                del row["runs"]
        return json.dumps(stored, indent=1, allow_nan=False) + "\n"

    @staticmethod
    def read(path: Path) -> Results:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if (version := stored["version"]) not in range(1, FORMAT_VERSION + 1):
            raise OptionError(f"{path} has format version {version}, and this tilemm reads {FORMAT_VERSION}. Upgrade.")
        return Results(stored["suite"], stored["machine"], list(map(_row, stored["rows"])))


def _row(stored: dict[str, Any]) -> Row:
    runs = {
        name: Run(**run | {"kernels": list(map(tuple, run["kernels"]))}) for name, run in stored.get("runs", {}).items()
    }
    return replace(Row(**stored), runs=runs)
