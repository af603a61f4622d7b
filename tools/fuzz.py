"""Runs the differential fuzzer for a while, and reports which of the planner's combinations it reached.

python tools/fuzz.py --device cuda --seconds 300
python tools/fuzz.py --device cuda --case 1234    # again, from a report with the same options
python tools/fuzz.py --device cpu --focus norm cross_entropy
python tools/fuzz.py --device cpu --backend
"""

from __future__ import annotations

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable

from fuzzer.aims import Combination, census
from fuzzer.cases import Case, Verdict, run_case
from fuzzer.libraries import LIBRARIES
from fuzzer.paths import PATHS
from fuzzer.series import Series
from fuzzer.steps import NAMES
from fuzzer.workers import verdicts

from tilemm.backends.cuda import driver
from tilemm.plan.target import TYPICAL


def fuzz(cases: Series, first: int, seconds: float, workers: int, run: Callable[[Case], Verdict]) -> bool:
    reached, paths, counts, failed = Counter[Combination](), Counter[str](), Counter[str](), list[str]()
    for case, verdict in verdicts(cases.for_seconds(first, seconds, reached), workers, run=run):
        reached.update(verdict.reached)
        paths.update(verdict.paths)
        counts.update(cases=1, gradients=verdict.gradients, refusals=verdict.refused, findings=bool(verdict.finding))
        if verdict.finding:
            failed.append(case.seed.split()[-1])
            print(f"==== Case {failed[-1]}\n{verdict.finding}", flush=True)
    for combination in sorted({*cases.aims, *reached}) if reached else ():
        print(f"{reached[combination] or 'missed':>6}  {combination}")
    print("Cases by path: " + ", ".join(f"{paths[name]} {name}" for name in dict.fromkeys([*PATHS, *paths])))
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    if reached:
        print(f"It reached {len(cases.aims.keys() & reached)} of the {len(cases.aims)} combinations that it aimed at.")
    if failed:
        print(f"To repeat the findings, add --case {' '.join(failed)}")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "emulator", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--focus", nargs="+", choices=NAMES, default=[], help="the steps to use most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the case to start from")
    parser.add_argument(
        "--large", action=argparse.BooleanOptionalAction, help="a few large products: by default, except when emulated"
    )
    parser.add_argument("--case", type=int, nargs="+", help="runs only these")
    parser.add_argument(
        "--backend", action="store_true", help="torch's functions under the compile backend, on the host"
    )
    settings = parser.parse_args()
    if settings.backend and settings.device == "cuda":
        parser.error("--backend needs --device cpu or emulator")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # Without a GPU they are the cases of an H100, so that a finding there can be repeated anywhere.
    target = driver.device(0).target if settings.device == "cuda" else TYPICAL[90]
    large = settings.device != "emulator" if settings.large is None else settings.large
    common = Case(str(settings.seed), settings.device, [], None, (*settings.libraries,), (*settings.focus,), large)
    cases, run = Series(common, {} if settings.backend else census(target)), run_case
    if settings.backend:
        from fuzzer.compile_backend import run_case as run
    if settings.case:
        sys.exit("\n".join(run(cases[number]).finding for number in settings.case).strip() or 0)
    sys.exit(not fuzz(cases, settings.first, settings.seconds, settings.workers, run))


if __name__ == "__main__":
    main()
