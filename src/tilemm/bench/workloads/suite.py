"""Chooses a suite's rows and peers, and runs the rows so that none can spoil another."""

from __future__ import annotations

import importlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache

from tilemm.backends.cuda.graphs import Stream
from tilemm.bench.results import OURS, Row, Run
from tilemm.bench.workloads.contest import cause_of, row_of, run_workload
from tilemm.bench.workloads.meters import GpuMeter, HostMeter
from tilemm.bench.workloads.model_contest import run_model
from tilemm.bench.workloads.models import Model
from tilemm.bench.workloads.workload import EAGER, Workload
from tilemm.errors import OptionError
from tilemm.runtime.placement import cuda_device

NO_PEER = "none"


@dataclass(frozen=True)
class Suite:
    """It is plain data, so that another process can go on with it."""

    name: str
    device: str
    size_limit: int | None = None
    rows: tuple[str, ...] = ()  # numbers from 1, or parts of names. By default all.
    peers: tuple[str, ...] = ()  # parts of names. By default all on a GPU, and eager torch on the CPU.
    profile: bool = False

    def workloads(self) -> list[Workload | Model]:
        found: list[Workload | Model] = importlib.import_module(f"{__package__}.{self.name}").WORKLOADS
        names = _chosen("row", [workload.name for workload in found], self.rows)
        return [w.cut_down(self.size_limit) if self.size_limit else w for w in found if w.name in names]

    def peer_names(self) -> list[str]:
        known = list(dict.fromkeys(name for workload in self.workloads() for name in workload.peers))
        if self.peers:
            return [name for name in _chosen("peer", [*known, NO_PEER], self.peers) if name != NO_PEER]
        return {"cuda": known, "cpu": [EAGER]}.get(self.device.partition(":")[0], [])

    def run(self) -> Iterator[Row]:
        is_spoilt = False
        for number, workload in enumerate(self.workloads()):
            if is_spoilt:
                yield self._run_in_new_process(number, workload)
                continue
            yield (row := self.run_row(number))
            is_spoilt = any(run.failure for run in row.runs.values()) and not _still_works(self.device)

    def run_row(self, number: int) -> Row:
        workload = self.workloads()[number]
        peers = [name for name in self.peer_names() if name in workload.peers]
        if isinstance(workload, Model):
            return run_model(workload, _meter(self.device), peers, self.profile)
        return run_workload(workload, _meter(self.device), peers, self.profile)

    def _run_in_new_process(self, number: int, workload: Workload | Model) -> Row:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return pool.submit(self.run_row, number).result()
        except Exception as error:
            return row_of(workload, {OURS: Run(failure=cause_of(error))}, {})


def _chosen(kind: str, names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    chosen: set[str] = set()
    for text in wanted:
        by_number = [numbered[text]] if text in numbered else []
        found = by_number if text.isdigit() else [name for name in names if text.lower() in name.lower()]
        if not found:
            listing = "; ".join(f"{number} {name}" for number, name in numbered.items())
            raise OptionError(f"There is no {kind} {text!r}. Give a number, or part of a name: {listing}.")
        chosen.update(found)
    return [name for name in names if name in chosen or not wanted]


@cache
def _stream(number: str) -> Stream:
    """It is never destroyed, since torch's allocator keeps memory that belongs to it."""
    return Stream(cuda_device(number))


def _meter(device: str) -> HostMeter:
    kind, _, number = device.partition(":")
    return GpuMeter(_stream(number)) if kind == "cuda" else HostMeter(device)


def _still_works(device: str) -> bool:
    """After a kernel's fault, every later CUDA call of the process fails."""
    try:
        _meter(device).wait()
    except RuntimeError:
        return False
    return True
