"""Runs suites as `tilemm bench` does, in less of a GPU's time: rows compile side by side, and are timed one at a time.

python tools/bench_side_by_side.py docs/results plain layers
python tools/bench_side_by_side.py /tmp/tuning models:1,3 --layers 2 --profile    # rows 1 and 3, cut to two layers
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import pkgutil
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rich.console import Console

from tilemm.backends.cuda import driver, nvrtc
from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import device_arrays, framework_peers, on_gpu, programs, report, suites, workloads
from tilemm.bench.checks import Checker
from tilemm.bench.machine import describe_machine
from tilemm.bench.results import OUT_OF_MEMORY, Results, Row
from tilemm.options import Options
from tilemm.plan.planner import plan

TASKS = suites.SUITES | {"programs": programs.LAYERS}
QUEUED = "plain", "types", "float32", "ladder", "sweep"  # a few processes share their many rows
# Where a row waits until the card is its own. An eager model can take half of the memory, so that is before its check.
GATES = "on_gpu.race", "programs.race", "workloads.meters.race", "workloads.model_contest.checked"
HUNGRY = "workloads.model_contest._step", "workloads.contest._second_call", "workloads.checks.compare"
AUTOTUNER = "torch._inductor.runtime.benchmarking.benchmarker.benchmark_gpu"
READY, TRIES = "ready", 20
PROCESSES = multiprocessing.get_context("spawn")


@cache
def own_stream() -> Stream:
    device_arrays.use_stream(stream := Stream(driver.device(0)))
    return stream


@dataclass(frozen=True)
class Job:
    suite: str
    number: int
    layers: int | None
    profile: bool
    scale: int = 1

    def run(self) -> list[Row]:
        if self.suite in workloads.SUITES:
            from tilemm.bench.workloads.suite import Suite

            suite = Suite(self.suite, "cuda", peers=("none",) if self.scale > 1 else (), profile=self.profile)
            rows = list(map(self._resized, suite.workloads()))
            with patch.object(Suite, "workloads", lambda _: rows):
                return [suite.run_row(self.number)]
        with driver.device(0).current():
            stream = own_stream()
            run: Any = programs.run_layer if self.suite == "programs" else on_gpu.run_on_gpu
            return run(stream, TASKS[self.suite][self.number])

    def _resized(self, row: Any) -> Any:
        if hasattr(row, "layers"):
            return replace(row, layers=self.layers or row.layers)
        return replace(row, sizes=(self.scale * row.sizes[0], *row.sizes[1:]))


def row_count(suite: str) -> int:
    if suite not in workloads.SUITES:
        return len(TASKS[suite])
    from tilemm.bench.workloads.suite import Suite

    return len(Suite(suite, "cuda").workloads())


def free_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def compiled_at_once(make_contender: Callable[..., Any], *args: Any) -> Any:
    """Otherwise a peer would compile at its first call, when its row has the card."""
    contender = make_contender(*args)
    contender.call(0)
    return contender


def work(job: Job, parent: Connection, lock: Lock) -> None:
    """Stops at the first gate. Before it, the rows take turns at what needs much memory."""
    is_alone, uses_torch = False, job.suite in workloads.SUITES

    def gated(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        nonlocal is_alone
        if not is_alone:
            if uses_torch:
                free_memory()
            parent.send(READY)
            is_alone = parent.recv()
        return call(*args, **options)

    def locked(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with lock:
            return call(*args, **options)

    def in_turn(call: Callable[..., Any], *args: Any) -> Any:
        with lock:
            found = call(*args)
            free_memory()
        return found

    def patient(call: Callable[..., Any], *args: Any) -> Any:
        from tilemm.bench.workloads.contest import cause_of

        for _ in range(0 if is_alone else TRIES):
            try:
                return call(*args)
            except Exception as error:
                if cause_of(error) != OUT_OF_MEMORY:
                    raise
            free_memory()
            time.sleep(random.random())
        return call(*args)

    wrappers = dict.fromkeys(GATES if uses_torch else GATES[:2], gated)
    if uses_torch:
        wrappers["workloads.checks.reference"] = lambda call, *args: in_turn(patient, call, *args)
        wrappers |= dict.fromkeys(HUNGRY, patient)
    else:
        wrappers["framework_peers.contender"] = compiled_at_once
    with ExitStack() as patches:
        for name, wrapper in wrappers.items():
            place = f"tilemm.bench.{name}"
            patches.enter_context(patch(place, partial(wrapper, pkgutil.resolve_name(place))))
        if not uses_torch:  # max-autotune would choose badly among kernels that it timed beside other rows'
            patches.enter_context(patch(AUTOTUNER, partial(locked, pkgutil.resolve_name(AUTOTUNER))))
        parent.send(job.run())


class Worker:
    def __init__(self, lock: Lock, seconds: float, job: Job) -> None:
        """Returns when the row is ready to be timed, or has ended."""
        self.job, self._seconds, (self._pipe, theirs) = job, seconds, PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=work, args=(job, theirs, lock))
        self._process.start()
        theirs.close()
        self._message = self._receive()

    def _receive(self) -> Any:
        with suppress(EOFError):
            if self._pipe.poll(self._seconds):
                return self._pipe.recv()
        self._process.kill()
        print(f"Row {self.job.number + 1} of {self.job.suite} died or hung.", flush=True)
        return []

    def rows(self) -> list[Row]:
        if self._message == READY:
            self._pipe.send(True)
            self._message = self._receive()
        self._process.kill()  # leaving politely takes seconds
        self._process.join()
        return self._message


_card: list[Lock] = []


def join_the_queue(card: Lock) -> None:
    _card.append(card)
    with card:
        Job("float32", 0, None, False).run()  # which loads the libraries


def in_the_queue(job: Job) -> list[Row]:
    """For a row with no peer that compiles. Its reference and its kernels are made while another has the card."""
    case = TASKS[job.suite][job.number]
    checker, bound, gpu = Checker(case), case.binding(), driver.device(0)
    for kernel in filter(None, case.kernels):
        options = Options(kernel=kernel, precision=case.precision)
        for launch in plan(bound.chain, bound.layouts, gpu.target, options).launches:
            nvrtc.cached_cubin(launch.kernel.source(), gpu.arch)
    if case.peers:
        framework_peers.cuda_torch()
    with _card[0], patch.object(on_gpu, "Checker", lambda _: checker):
        rows = job.run()
        gc.collect()
    return rows


def rows_of(jobs: list[Job], asked: argparse.Namespace) -> Iterator[tuple[Job, list[Row]]]:
    queued = [job for job in jobs if job.suite in QUEUED]
    with ThreadPoolExecutor(asked.at_once) as threads:
        start = partial(Worker, PROCESSES.Lock(), asked.timeout)
        workers = list(threads.map(start, (job for job in jobs if job not in queued)))
    if asked.before_timing:
        subprocess.run(asked.before_timing, shell=True, check=True)
    yield from ((worker.job, worker.rows()) for worker in workers)
    if queued:
        with PROCESSES.Pool(asked.at_once, join_the_queue, [PROCESSES.Lock()]) as pool:
            yield from zip(queued, pool.imap(in_the_queue, queued), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="it gets SUITE.json for each")
    parser.add_argument("suites", nargs="+", metavar="SUITE[:ROW,ROW]")
    parser.add_argument("--at-once", type=int, default=6, help="the rows that compile together; they share memory")
    parser.add_argument("--layers", type=int, help="of each model")
    parser.add_argument("--scale", type=int, default=1, help="of a workload's first size. It then has no peers.")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--before-timing", metavar="COMMAND", help="such as one that waits for other users of the card")
    parser.add_argument("--timeout", type=float, default=600, help="the seconds after which a row counts as hung")
    asked = parser.parse_args()

    jobs = []
    for suite, _, rows in (text.partition(":") for text in asked.suites):
        numbers = [int(row) - 1 for row in rows.split(",")] if rows else range(row_count(suite))
        jobs += [Job(suite, number, asked.layers, asked.profile, asked.scale) for number in numbers]

    machine, console = describe_machine(driver.device(0)), Console(markup=False, highlight=False, width=200)
    found = {job.suite: Results(job.suite, machine, []) for job in jobs}
    for job, rows in rows_of(jobs, asked):
        (results := found[job.suite]).rows.extend(rows)
        (asked.folder / f"{results.suite}.json").write_text(results.to_json())
    for results in found.values():
        console.print(report.table(results.rows))


if __name__ == "__main__":
    main()
