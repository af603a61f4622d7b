"""Runs the differential fuzzer for a while, and reports which of the planner's combinations it reached.

python tools/fuzz.py --device cuda --seconds 300
python tools/fuzz.py --device cuda --case 1234    # again, from a report with the same seed
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import queue
import random
import sys
import time
from collections import Counter
from collections.abc import Container, Iterator

from fuzzer.aims import Aim, Combination, census
from fuzzer.cases import Case, Verdict, run_case
from fuzzer.libraries import LIBRARIES

from tilemm.backends.cuda import driver
from tilemm.backends.emulator.backend import emulated_target

_PATIENCE = 60  # seconds for one case. A wrong barrier hangs, and a fault can end a worker.


class Cases:
    """Case number n aims at combination n modulo their count, so that its number alone repeats it."""

    def __init__(self, settings: argparse.Namespace) -> None:
        self._settings = settings
        self.aims: dict[Combination, list[Aim]] = census(
            driver.device(0).target if settings.device == "cuda" else emulated_target(90)
        )
        self._order = random.Random(settings.seed).sample(list(self.aims), len(self.aims))

    def __getitem__(self, number: int) -> Case:
        wanted, settings = self._order[number % len(self._order)], self._settings
        return Case(f"{settings.seed} {number}", settings.device, self.aims[wanted], wanted, tuple(settings.libraries))

    def numbers(self, reached: Container[Combination]) -> Iterator[int]:
        """Of every eight rounds, seven are for the combinations that are still missing."""
        for number in itertools.count():
            if number // len(self._order) % 8 == 0 or self[number].wanted not in reached:
                yield number


def fuzz(cases: Cases, seconds: float, workers: int) -> bool:
    reached, counts, running = Counter[Combination](), Counter[str](), set[int]()
    finished: queue.Queue[tuple[int, Verdict]] = queue.Queue()
    numbers, end = cases.numbers(reached), time.monotonic() + seconds
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        while running or time.monotonic() < end:
            while len(running) < workers and time.monotonic() < end:
                running.add(number := next(numbers))
                pool.apply_async(
                    run_case,
                    [cases[number]],
                    callback=lambda verdict, number=number: finished.put((number, verdict)),
                    error_callback=lambda error, number=number: finished.put((number, Verdict(set(), 0, repr(error)))),
                )
            try:
                number, verdict = finished.get(timeout=_PATIENCE)
            except queue.Empty:
                print(f"These cases never ended: {sorted(running)}")
                counts["findings"] += len(running)
                break
            running.remove(number)
            reached.update(verdict.reached)
            counts.update(cases=1, gradients=verdict.gradients, findings=bool(verdict.finding))
            if verdict.finding:
                print(f"==== Case {number}\n{verdict.finding}", flush=True)
        else:
            pool.close()
            pool.join()
    for combination in sorted({*cases.aims, *reached}) if reached else ():
        print(f"{reached[combination] or 'missed':>6}  {combination}")
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    if reached:
        print(f"It reached {len(cases.aims.keys() & reached)} of the {len(cases.aims)} combinations that it aimed at.")
    return not counts["findings"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "emulator", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, nargs="+", help="runs only these")
    settings = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    cases = Cases(settings)
    if settings.case:
        sys.exit("\n".join(run_case(cases[number]).finding for number in settings.case).strip() or 0)
    sys.exit(not fuzz(cases, settings.seconds, settings.workers))


if __name__ == "__main__":
    main()
