"""Fits the rates of src/tilemm/plan/cost.py to the output of measure_schedules.py, and prints them. Needs SciPy.

python tools/fit_cost_model.py fitting.json
python tools/fit_cost_model.py held_out.json --score-only
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
from measure_schedules import FUNCTIONS, H100, ranked

from tilemm.bench.cases import Case
from tilemm.kernels.wgmma import Tiling
from tilemm.plan import cost
from tilemm.plan.candidates import Candidate
from tilemm.plan.hopper import Choice, Cluster
from tilemm.program.dtypes import ARRAY_TYPES

Timed = list[tuple[Candidate, float]]  # in the planner's order


def load(path: Path) -> dict[Case, Timed]:
    found = {}
    for entry in json.loads(path.read_text()):
        times = {Choice(Tiling(*s["tiling"]), s["swap"], Cluster(s["cluster"]), s["slices"]): s["time"] for s in entry.pop("schedules")}
        case = Case(**entry | {"dtype": ARRAY_TYPES[entry["dtype"]], "function": FUNCTIONS[entry["function"]]})
        found[case] = [(candidate, times[candidate.choice]) for candidate in ranked(case) if candidate.choice in times]
    return found


def regret(chosen: list[float], problems: list[Timed]) -> str:
    losses = np.array(chosen) / [min(time for _, time in timed) for timed in problems] - 1
    return f"{losses.mean():.2%} slower than the best schedule on average, and {losses.max():.1%} at worst"


def fit(problems: list[Timed]) -> cost.Rates:
    from scipy.optimize import least_squares

    work = cost.Work(*np.array([cost.count_work(c, H100) for timed in problems for c, _ in timed], float).T)
    measured = np.log([time for timed in problems for _, time in timed])
    group = np.repeat(np.arange(len(problems)), list(map(len, problems)))
    # Only the order among a problem's good schedules decides anything.
    behind = measured - np.log([min(time for _, time in timed) for timed in problems])[group]
    weight = 0.15 + np.exp(-behind / 0.12)

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        error = np.log(cost.microseconds(work, cost.Rates(*np.exp(logarithms)))) - measured
        common = (np.bincount(group, weight * error) / np.bincount(group, weight))[group]
        return weight * (error - 0.8 * common)

    start = np.log(cost.RATES)
    highest = np.where(["sharpness" in name for name in cost.Rates._fields], np.log(16), start + 5)
    rates = cost.Rates(*np.exp(least_squares(residuals, start, bounds=(start - 5, highest), loss="soft_l1", f_scale=0.02).x))
    predicted = cost.microseconds(work, rates)
    chosen = [timed[predicted[group == number].argmin()][1] for number, timed in enumerate(problems)]
    print(f"The fitted model's choice is {regret(chosen, problems)}.")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("--score-only", action="store_true")
    options = parser.parse_args()
    problems = list(load(options.measurements).values())
    print(f"On {len(problems)} problems, the planner's choice is {regret([timed[0][1] for timed in problems], problems)}.")
    if not options.score_only:
        print("".join(f"    {name}: float = {value:.4g}\n" for name, value in fit(problems)._asdict().items()))


if __name__ == "__main__":
    main()
