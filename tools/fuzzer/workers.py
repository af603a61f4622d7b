"""Runs cases in other processes, since a wrong barrier hangs and a fault can end a process or spoil its GPU context."""

from __future__ import annotations

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait

from fuzzer.cases import Case, Verdict, run_case

PATIENCE = 150  # seconds for one case, with a new process's imports and the shrinking of a finding


def verdicts(
    cases: Iterator[Case], count: int, patience: float = PATIENCE, run: Callable[[Case], Verdict] = run_case
) -> Iterator[tuple[Case, Verdict]]:
    """In the order in which they end. A case is drawn only when one of the `count` workers is free."""
    workers: list[_Worker] = []
    try:
        while True:
            while sum(worker.case is not None for worker in workers) < count and (case := next(cases, None)):
                if all(worker.case for worker in workers):
                    workers.append(_Worker(run))
                next(worker for worker in workers if not worker.case).start(case, patience)
            busy = [worker for worker in workers if worker.case]
            if not busy:
                return
            wait([worker.connection for worker in busy], min(worker.deadline for worker in busy) - time.monotonic())
            for worker in busy:
                if verdict := worker.verdict():
                    case, worker.case = worker.case, None
                    if verdict.finding and (case.device == "cuda" or worker.is_lost):
                        workers.remove(worker)
                        worker.stop()
                    yield case, verdict
    finally:
        for worker in workers:  # so that they all end at once
            worker.connection.close()
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, run: Callable[[Case], Verdict]) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, its_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(its_end, run), daemon=True)
        self._process.start()
        its_end.close()
        self.case: Case | None = None
        self.deadline, self.is_lost = 0.0, False

    def start(self, case: Case, patience: float) -> None:
        self.case, self.deadline = case, time.monotonic() + patience
        self.connection.send(case)

    def verdict(self) -> Verdict | None:
        """None while it is still at work."""
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self._process.join(5)
                finding = f"Its process ended with status {self._process.exitcode}."
        elif time.monotonic() < self.deadline:
            return None
        else:
            finding = "It never ended."
        self.is_lost = True
        return Verdict(finding=finding)

    def stop(self) -> None:
        self.connection.close()
        self._process.join(0 if self.is_lost or self.case else 3)
        self._process.kill()


def _serve(connection: Connection, run: Callable[[Case], Verdict]) -> None:
    while True:
        try:
            case = connection.recv()
        except EOFError:
            return
        try:
            connection.send(run(case))
        except Exception:
            connection.send(Verdict(finding=f"The fuzzer itself failed.\n{traceback.format_exc()}"))
