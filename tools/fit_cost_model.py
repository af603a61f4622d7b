"""Fits src/tilemm/plan/sm90/rates.json to the output of measure_schedules.py. Needs JAX, but no GPU.

python tools/fit_cost_model.py tools/timings/h100.jsonl tools/timings/h200.jsonl
python tools/fit_cost_model.py tools/timings/h100_one_wave.jsonl --only zone
python tools/fit_cost_model.py tools/timings/h100.jsonl --score-only --losers
"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from timed_problems import HOPPER, Timings, name_of, problem_of, read

from tilemm.plan.sm90 import cost, ranking
from tilemm.plan.sm90.candidates import candidates
from tilemm.plan.sm90.work import Work, count_work
from tilemm.plan.target import Target

_NEAR_THE_BEST, _LEAST_WEIGHT = 0.1, 0.1  # only the order among a problem's good schedules decides anything
_FORGIVEN = 0.85  # of the error that all of a problem's schedules share
_SHARPNESSES = 3, 30  # a rounded maximum is more of a sum below these, and overflows above
_SHORT_MICROSECONDS, _HIGHEST_STAKES = 25, 4
_DOUBT, _REGRET, _BLUNDER = 0.02, 16, 5  # one large loss is worse than many small ones
_INERTIA = 1.0  # so that a rate which the timings say little about stays where it is
_OUTLIER = 0.015  # a time's error, as a logarithm, from which it no longer counts as its square
_ANY_RATE = 1e-9, 1e6
_EFFORT = {"maxiter": 600, "maxcor": 60, "gtol": 0}


class Table(NamedTuple):
    """A row for each schedule that was timed, and that the planner lists."""

    target: Target
    problems: list[Timings]
    problem: np.ndarray
    names: np.ndarray
    work: Work
    log_time: np.ndarray
    behind: np.ndarray  # the logarithm of its time over the problem's best
    stakes: np.ndarray  # a long problem's schedules lie closer together, and more depends on them
    weight: np.ndarray

    @staticmethod
    def of(path: Path) -> Table:
        target, problems = read(path)
        rows, counted = [], []
        for number, (case, times, *_) in enumerate(problems):
            listed = candidates(problem_of(case, target), target, HOPPER, False)
            timed = {name: one for one in listed if (name := name_of(one.schedule)) in times}
            counted += count_work(timed.values(), target)
            rows += [(number, name, np.log(times[name]), np.log(times[name] / min(times.values()))) for name in timed]
        problem, names, log_time, behind = map(np.array, zip(*rows, strict=True))
        stakes = np.clip(np.sqrt(np.exp(log_time - behind) / _SHORT_MICROSECONDS), 1, _HIGHEST_STAKES)
        weight = _LEAST_WEIGHT + np.exp(-behind * stakes / _NEAR_THE_BEST)
        return Table(target, problems, problem, names, cost.as_arrays(counted), log_time, behind, stakes, weight)

    def loss(self, rates: cost.Rates) -> jax.Array:
        def totals(values: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(values, self.problem, len(self.problems))

        error = jnp.log(cost.formula(self.work, rates, self.target)) - self.log_time
        shared = (totals(self.weight * error) / totals(self.weight))[self.problem]
        # What a planner would lose that chose each schedule the more often, the faster it is predicted to be.
        merit = (shared - error - self.behind) * self.stakes / _DOUBT
        chances = jnp.exp(merit - jax.ops.segment_max(merit, self.problem, len(self.problems))[self.problem])
        regret = totals(chances * self.behind * self.stakes) / totals(chances)
        misfit = jnp.hypot(self.weight * self.stakes * (error - _FORGIVEN * shared), _OUTLIER)
        return misfit.sum() + _REGRET * (regret + _BLUNDER * regret**2).sum()

    def choices(self, rates: cost.Rates) -> list[tuple[Timings, str]]:
        """The schedule that the model prefers, among those that were timed and whatever their kernel."""
        order = np.lexsort((cost.formula(self.work, rates, self.target), self.problem))
        firsts = order[np.unique(self.problem[order], return_index=True)[1]]
        return [(self.problems[self.problem[row]], str(self.names[row])) for row in firsts]


def fitted(tables: list[Table], start: cost.Rates, only: str = "") -> cost.Rates:
    def loss(logarithms: jax.Array) -> jax.Array:
        rates = cost.Rates(*jnp.exp(logarithms))
        total = sum(table.loss(rates) for table in tables) + _INERTIA * ((logarithms - first) ** 2).sum()
        return total / sum(len(table.problem) for table in tables)  # so that the first step is small

    first = np.log(start)
    bounds = [np.log(_SHARPNESSES if "sharpness" in name else _ANY_RATE) for name in start._fields]
    bounds = [free if only in name else (at, at) for name, free, at in zip(start._fields, bounds, first, strict=True)]
    jax.config.update("jax_enable_x64", True)
    with mock.patch.object(cost, "np", jnp):  # so that the planner's own formula gives the gradient
        found = minimize(jax.jit(jax.value_and_grad(loss)), first, jac=True, bounds=bounds, options=_EFFORT)
    return cost.Rates(*(float(f"{rate:.4g}") for rate in np.exp(found.x)))


def report(table: Table, rates: cost.Rates, with_losers: bool) -> dict[str, float]:
    """Returns how far behind the best schedule the choice is, for each problem."""
    lost = {}
    for (case, times, vendor, launched), preferred in table.choices(rates):
        planned = name_of(ranking.ranked(problem_of(case, table.target), table.target, HOPPER, False)[0])
        chosen = planned if planned in times else preferred
        best, name = min(times, key=times.__getitem__), f"{case.shape} {case.dtype} {case.layout} {case.function.name}"
        lost[name] = round(times[chosen] / times[best] - 1, 4)
        if with_losers and vendor and vendor < times[chosen]:
            ways = (f"{role} {way} {vendor / times[way]:.3f}" for role, way in (("chosen", chosen), ("best", best)))
            print(name, *ways, f"cuBLASLt {launched}", sep=" | ")
    mean, worst = statistics.mean(lost.values()), max(lost.values())
    print(f"{table.target.name}, {len(lost)} problems: {mean:.2%} behind the best on average, {worst:.1%} at worst.")
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("timings", type=Path, nargs="+")
    parser.add_argument("--score-only", action="store_true")
    parser.add_argument(
        "--only", default="", metavar="WORD", help="fit the rates whose names hold it, and keep the rest"
    )
    parser.add_argument("--losers", action="store_true", help="list the problems on which cuBLASLt was faster")
    parser.add_argument("--json", type=Path, help="write each problem's loss here")
    options = parser.parse_args()
    tables, rates = list(map(Table.of, options.timings)), cost.fitted_rates()
    if not options.score_only:
        rates = fitted(tables, rates, options.only)
        cost.RATES_FILE.write_text(json.dumps(rates._asdict(), indent=2) + "\n")
        cost.fitted_rates.cache_clear()
    lost = {name: loss for table in tables for name, loss in report(table, rates, options.losers).items()}
    if options.json:
        options.json.write_text(json.dumps(lost, indent=1) + "\n")


if __name__ == "__main__":
    main()
