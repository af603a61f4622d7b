"""Runs suites as `tilemm bench` does, in less of a GPU's time: rows compile side by side, and are timed one at a time.

python tools/bench_side_by_side.py docs/results plain layers
python tools/bench_side_by_side.py /tmp/tuning models:1,3 --layers 2 --profile    # rows 1 and 3, cut to two layers
"""

from __future__ import annotations

import argparse
import multiprocessing
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rich.console import Console

from tilemm.backends.cuda import driver
from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import device_arrays, on_gpu, programs, report, suites, workloads
from tilemm.bench.machine import describe_machine
from tilemm.bench.results import Results, Row

TASKS = suites.SUITES | {"programs": programs.LAYERS}
RACES = "on_gpu.race", "programs.race", "workloads.meters.race", "workloads.model_contest.race"
READY = "ready"


@dataclass(frozen=True)
class Job:
    suite: str
    number: int
    layers: int | None
    profile: bool

    def run(self) -> list[Row]:
        if self.suite in workloads.SUITES:
            from tilemm.bench.workloads.suite import Suite

            suite = Suite(self.suite, "cuda", profile=self.profile)
            rows = [
                replace(row, layers=self.layers) if self.layers and hasattr(row, "layers") else row
                for row in suite.workloads()
            ]
            with patch.object(Suite, "workloads", lambda _: rows):
                return [suite.run_row(self.number)]
        with (gpu := driver.device(0)).current():
            device_arrays.use_stream(stream := Stream(gpu))
            run: Any = programs.run_layer if self.suite == "programs" else on_gpu.run_on_gpu
            return run(stream, TASKS[self.suite][self.number])


def row_count(suite: str) -> int:
    if suite not in workloads.SUITES:
        return len(TASKS[suite])
    from tilemm.bench.workloads.suite import Suite

    return len(Suite(suite, "cuda").workloads())


def work(job: Job, parent: Connection) -> None:
    """Stops before the first race, until the card is this process's alone."""
    waits = [True]

    def gated(race: Callable[..., Any]) -> Callable[..., Any]:
        def wait_and_race(*args: Any, **options: Any) -> Any:
            if waits and waits.pop():
                if job.suite in workloads.SUITES:
                    import torch

                    torch.cuda.empty_cache()
                parent.send(READY)
                parent.recv()
            return race(*args, **options)

        return wait_and_race

    with ExitStack() as patches:
        for name in RACES if job.suite in workloads.SUITES else RACES[:2]:
            place = patch(f"tilemm.bench.{name}")
            patches.enter_context(patch(f"tilemm.bench.{name}", gated(place.get_original()[0])))
        parent.send(job.run())


class Worker:
    def __init__(self, job: Job) -> None:
        """Returns when the row is ready to be timed, or has ended."""
        context = multiprocessing.get_context("spawn")
        self.job, (self._pipe, theirs) = job, context.Pipe()
        self._process = context.Process(target=work, args=(job, theirs))
        self._process.start()
        theirs.close()
        self._message = self._receive()

    def _receive(self) -> Any:
        with suppress(EOFError):
            return self._pipe.recv()
        print(f"Row {self.job.number + 1} of {self.job.suite} died.", flush=True)
        return []

    def rows(self) -> list[Row]:
        if self._message == READY:
            self._pipe.send(None)
            self._message = self._receive()
        self._process.kill()  # leaving politely takes seconds
        self._process.join()
        return self._message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="it gets SUITE.json for each")
    parser.add_argument("suites", nargs="+", metavar="SUITE[:ROW,ROW]")
    parser.add_argument("--at-once", type=int, default=6, help="the rows that compile together; they share memory")
    parser.add_argument("--layers", type=int, help="of each model")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--before-timing", metavar="COMMAND", help="such as one that waits for other users of the card")
    asked = parser.parse_args()

    jobs = []
    for suite, _, rows in (text.partition(":") for text in asked.suites):
        numbers = [int(row) - 1 for row in rows.split(",")] if rows else range(row_count(suite))
        jobs += [Job(suite, number, asked.layers, asked.profile) for number in numbers]
    with ThreadPoolExecutor(asked.at_once) as pool:
        workers = list(pool.map(Worker, jobs))
    if asked.before_timing:
        subprocess.run(asked.before_timing, shell=True, check=True)

    machine, console = describe_machine(driver.device(0)), Console(markup=False, highlight=False, width=200)
    found = {job.suite: Results(job.suite, machine, []) for job in jobs}
    for worker in workers:
        (results := found[worker.job.suite]).rows.extend(worker.rows())
        (asked.folder / f"{results.suite}.json").write_text(results.to_json())
    for results in found.values():
        console.print(report.table(results.rows))


if __name__ == "__main__":
    main()
