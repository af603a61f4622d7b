"""Fits src/tilemm/plan/cost_model.json to the output of measure_schedules.py. Needs SciPy and torch, but no GPU.

python tools/fit_cost_model.py fitting.json large.json
python tools/fit_cost_model.py held_out.json --score-only
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measure_schedules import FUNCTIONS, H100, bind, listed

from tilemm.backends.cuda.tuning import stored_form
from tilemm.bench.cases import Case
from tilemm.ir.dtypes import ARRAY_TYPES
from tilemm.options import Config
from tilemm.plan.sm90 import cost, ranking
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.sm90.work import Work, count_work

Measurements = dict[Case, dict[Schedule, float]]
_MEMBERS, _UNITS = 5, 12  # members are fitted apart, and their mean is again one layer
_STEPS, _DECAY = 2000, 2e-5


class Table(NamedTuple):
    """A row for each schedule of each problem."""

    counts: np.ndarray
    log_time: np.ndarray
    problem: np.ndarray
    behind: np.ndarray  # the logarithm of its time over the problem's best

    @staticmethod
    def of(measurements: Measurements) -> Table:
        rows = [
            (
                count_work([candidate], H100)[0],
                np.log(times[candidate.schedule]),
                number,
                np.log(times[candidate.schedule] / min(times.values())),
            )
            for number, (case, times) in enumerate(measurements.items())
            for candidate in listed(case)
            if candidate.schedule in times
        ]
        return Table(*map(np.array, zip(*rows, strict=True)))

    @property
    def weight(self) -> np.ndarray:
        """Only the order among a problem's good schedules decides anything."""
        return 0.15 + np.exp(-self.behind / 0.12)


def load(path: Path) -> Measurements:
    found = {}
    for entry in json.loads(path.read_text()):
        timed = entry.pop("schedules")
        case = Case(**entry | {"dtype": ARRAY_TYPES[entry["dtype"]], "function": FUNCTIONS[entry["function"]]})
        known = {json.dumps(stored_form(candidate.schedule)): candidate.schedule for candidate in listed(case)}
        times = [(form.pop("time"), json.dumps(form)) for form in timed]
        found[case] = {known[form]: time for time, form in times if form in known}
    return found


def losses(measurements: Measurements) -> np.ndarray:
    """For each problem, how much slower the planner's choice is than the best one that was timed."""
    found = []
    for case, times in measurements.items():
        schedule = ranking.ranked(bind(case)[1], H100, Config(), False)[0]
        found.append(times.get(schedule, max(times.values())) / min(times.values()) - 1)
    return np.array(found)


def fit_rates(table: Table, start: cost.Rates) -> cost.Rates:
    from scipy.optimize import least_squares

    work, weight = Work(*table.counts.T), table.weight

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        error = np.log(cost.formula(work, cost.Rates(*np.exp(logarithms)))) - table.log_time
        common = (np.bincount(table.problem, weight * error) / np.bincount(table.problem, weight))[table.problem]
        return weight * (error - 0.8 * common)

    first = np.log(start)
    return cost.Rates(
        *np.exp(least_squares(residuals, first, bounds=(first - 2, first + 2), loss="soft_l1", f_scale=0.02).x)
    )


def fit_correction(table: Table, rates: cost.Rates) -> dict[str, np.ndarray]:
    import torch

    lowest, highest = np.log1p(table.counts.min(axis=0)), np.log1p(table.counts.max(axis=0))
    columns = (
        cost.features(table.counts, lowest, highest),
        np.log(cost.formula(Work(*table.counts.T), rates)) - table.log_time,
    )
    inputs, base_error, weight, behind = (
        torch.tensor(x, dtype=torch.float32).view(len(x), -1) for x in (*columns, table.weight, table.behind)
    )
    problem = torch.tensor(table.problem)
    torch.manual_seed(0)
    hidden, output = (
        torch.nn.Linear(inputs.shape[1], _MEMBERS * _UNITS),
        (0.1 * torch.randn(_MEMBERS * _UNITS)).requires_grad_(),
    )

    def mean_by_problem(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        totals = (
            torch.zeros(int(problem[-1]) + 1, x.shape[1]).index_add(0, problem, x) for x in (values * weights, weights)
        )
        return torch.div(*totals)

    optimiser = torch.optim.Adam([*hidden.parameters(), output], lr=0.02, weight_decay=_DECAY / _MEMBERS)
    slowing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
    for _ in range(_STEPS):
        error = (
            base_error
            + cost.LARGEST_CORRECTION * (hidden(inputs).tanh() * output).view(-1, _MEMBERS, _UNITS).sum(2).tanh()
        )
        error = error - mean_by_problem(error, weight)[problem]
        misfit = (
            weight * torch.nn.functional.smooth_l1_loss(error, torch.zeros_like(error), beta=0.02, reduction="none")
        ).mean()
        # What a planner would lose that chose each schedule the more often, the faster it is predicted to be.
        regret = mean_by_problem(behind, (-(error + behind) / 0.03).exp()).mean()
        optimiser.zero_grad()
        (2 * misfit + regret).backward()
        optimiser.step()
        slowing.step()
    layer = {"weights": hidden.weight, "biases": hidden.bias, "outputs": output / _MEMBERS}
    return {"lowest": lowest, "highest": highest} | {
        name: value.detach().double().numpy() for name, value in layer.items()
    }


def fit(measurements: Measurements) -> None:
    table = Table.of(measurements)
    rates = fit_rates(table, cost.Rates(**json.loads(cost.MODEL_FILE.read_text())["rates"]))
    layer = ",\n".join(
        f'  "{name}": {json.dumps(values.round(4).tolist())}' for name, values in fit_correction(table, rates).items()
    )
    short_rates = json.dumps({name: float(f"{value:.4g}") for name, value in rates._asdict().items()}, indent=2)
    cost.MODEL_FILE.write_text(f'{{"rates": {short_rates},\n"correction": {{\n{layer}\n}}}}\n')
    cost.fitted.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurements", type=Path, nargs="+")
    parser.add_argument("--score-only", action="store_true")
    parser.add_argument("--json", type=Path, help="also write each problem's loss here")
    options = parser.parse_args()
    measurements = {case: times for path in options.measurements for case, times in load(path).items()}
    if not options.score_only:
        fit(measurements)
    lost = losses(measurements)
    if options.json:
        names = (f"{case.shape} {case.layout}" for case in measurements)
        options.json.write_text(json.dumps(dict(zip(names, lost.round(4).tolist(), strict=True)), indent=1) + "\n")
    print(
        f"On {len(lost)} problems, the planner is {lost.mean():.2%} behind the best schedule on average, "
        f"and {lost.max():.1%} at worst."
    )


if __name__ == "__main__":
    main()
