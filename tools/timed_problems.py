"""The problems to which the cost model is fitted, and the file that holds their timings."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tilemm.bench import cases, suites
from tilemm.bench.cases import Case, Function
from tilemm.bench.results import Results
from tilemm.ir.dtypes import ARRAY_TYPES, BFLOAT16, E4M3, FLOAT32, INT8, INT32, INT64
from tilemm.options import Config, Options
from tilemm.plan import planner
from tilemm.plan.problem import Problem
from tilemm.plan.sm90 import ranking
from tilemm.plan.sm90.schedules import Multicast, Schedule
from tilemm.plan.target import Target

VERSION, HOPPER = 1, Config("wgmma")
_SWEEP = Path(__file__).parents[1] / "docs/results/sweep.json"
_GATED = Function("(a @ b) * sigmoid(gate)", (("gate", "mn"),))
EPILOGUES = (
    suites.TANH_GELU,
    suites.ERF_GELU,
    suites.RESIDUAL,
    suites.RBF,
    _GATED,
    Function("logsumexp(a @ b, axis=-1)"),
)
_FUNCTIONS = {function.name: function for function in (cases.PLAIN, *EPILOGUES)}
_TYPES = (INT8, "ieee"), (E4M3, "ieee"), (FLOAT32, "tf32"), (FLOAT32, "split"), (INT32, "ieee")
_LONGEST = 1.5e12  # floating-point operations. Longer problems teach no more.
_SKINNY_UP_TO = 128  # rows. Above it the schedules differ the most.


def _random_cases(seed: int, count: int, vary: Callable[[random.Random, Case], Case], large: bool) -> list[Case]:
    """Sizes are log-uniform. Few of those are as large as a model's layers, so large ones are drawn apart."""
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        step, value = rng.choice([16, 64, 128, 256]), low * (high / low) ** rng.random()
        return round(value / step) * step or max(16, round(value / 16) * 16)

    found: list[Case] = []
    while len(found) < count:
        case = vary(rng, Case(size(12, 33000), size(128, 24000), size(96, 33000), BFLOAT16))
        memory = case.batch * (case.m * case.n + (case.m + case.n) * case.k) * case.dtype.size
        if memory < 6e8 and (3e10 < case.flops < 5e11 if large else case.flops < 3e10):
            found.append(case)
    return found


def _in_any_layout(rng: random.Random, case: Case) -> Case:
    return replace(case, layout=rng.choice(["NT", "NN", "TN", "TN", "TT"]), batch=rng.choice([1] * 10 + [8, 32]))


def _with_an_epilogue(rng: random.Random, case: Case) -> Case:
    return replace(case, function=rng.choice(EPILOGUES))


def _in_another_type(rng: random.Random, case: Case) -> Case:
    dtype, precision = rng.choice(_TYPES)
    return replace(case, dtype=dtype, precision=precision, k=min(case.k, 2048) if dtype is INT32 else case.k)


def _in_wide_integers(rng: random.Random, case: Case) -> Case:
    return replace(case, dtype=rng.choice((INT32, INT64)), k=min(case.k, 2048))


def _small_and_large(seed: int, count: int, vary: Callable[[random.Random, Case], Case]) -> list[Case]:
    return [case for large in (False, True) for case in _random_cases(seed, count // 2, vary, large)]


def _round_cases(seed: int, count: int) -> list[Case]:
    """Sizes as people choose them. Their tiles fit exactly, and their rows meet in the same sets of L2."""
    rng = random.Random(seed)

    def size(least: int, most: int) -> int:
        return 2 ** rng.randint(least, most) * rng.choice((2, 2, 3)) // 2

    drawn = (Case(size(4, 13), size(8, 13), size(7, 14), layout=rng.choice(("NT", "NT", "NN"))) for _ in range(count))
    return [case for case in drawn if case.flops < _LONGEST]


def _swept(*seeds: int) -> list[Case]:
    return [case for seed in seeds for case in suites.sweep(seed) if case.flops < _LONGEST]


def _single_waves() -> list[Case]:
    """Problems whose tiles can all run at once, and are many enough for L2 to be a limit."""
    varied = (
        _random_cases(7, 130, vary, large=False) for vary in (_in_any_layout, _with_an_epilogue, _in_another_type)
    )
    drawn = *itertools.chain(*varied), *_round_cases(8, 200), *_swept(*range(4, 12))
    return [case for case in drawn if case.m > 64 and 2e5 < case.batch * case.m * case.n < 5e6 and case.flops < 1e11]


def _losers() -> list[Case]:
    """The rows of the stored run of suite `sweep` on which cuBLASLt was faster."""
    by_shape = {(case.shape, case.layout): case for case in suites.SUITES["sweep"]}
    return [by_shape[row.shape, row.layout] for row in Results.read(_SWEEP).rows if row.ratio < 1]


SETS: dict[str, Callable[[], list[Case]]] = {
    "sweeps": lambda: _swept(0, 2026),
    "middling": lambda: [case for case in _swept(1, 2, 3) if case.m > _SKINNY_UP_TO],
    "round": lambda: _round_cases(5, 200),
    "layouts": lambda: _small_and_large(1, 130, _in_any_layout),
    "epilogues": lambda: _small_and_large(2, 110, _with_an_epilogue),
    "types": lambda: _small_and_large(3, 60, _in_another_type),
    "integers": lambda: _small_and_large(6, 24, _in_wide_integers),
    "one-wave": _single_waves,
    "losers": _losers,  # never fitted to
    "held-out": lambda: _small_and_large(4, 60, _in_any_layout),
}


def problem_of(case: Case, target: Target) -> Problem:
    """With its operands prepared."""
    binding, options = case.binding(), Options(kernel=HOPPER, precision=case.precision)
    with mock.patch.object(ranking, "ranked"), mock.patch.object(planner, "add_wgmma") as add_wgmma:
        planner.plan(binding.chain, binding.layouts, target, options)
    return add_wgmma.call_args.args[1]


def name_of(schedule: Schedule) -> str:
    tiling, split_k = schedule.tiling, schedule.split_k
    words = {
        f"{tiling.m}x{schedule.width or tiling.n}{'p' * tiling.ping_pong}": True,
        "trimmed" if schedule.width else "swapped": schedule.swap,
        "{}x{}".format(*schedule.multicast.value): schedule.multicast is not Multicast.NONE,
        f"{'cluster' if split_k.in_cluster else 'split'}{split_k.splits}": split_k.splits > 1,
        "shared": schedule.shares_last_wave,
        "zones": schedule.in_zones,
    }
    return " ".join(word for word, applies in words.items() if applies)


class Timings(NamedTuple):
    """Of one problem, in microseconds."""

    case: Case
    schedules: dict[str, float]
    cublaslt: float | None = None  # its best, which launched this:
    launched: str = ""

    def to_json(self) -> str:
        case = self.case
        problem = [case.m, case.n, case.k, case.dtype.name, case.layout, case.function.name, case.batch, case.precision]
        return json.dumps([problem, *self[1:]], separators=(",", ":"))


def header(target: Target) -> str:
    """A file has this line, and then one for each problem."""
    return json.dumps({"version": VERSION, "target": asdict(target)})


def read(path: Path) -> tuple[Target, list[Timings]]:
    first, *lines = map(json.loads, path.read_text().splitlines())
    if first["version"] != VERSION:
        raise ValueError(f"{path} has version {first['version']}, and this tool reads {VERSION}. Use a newer tilemm.")
    return Target(**first["target"]), [
        Timings(Case(m, n, k, ARRAY_TYPES[dtype], layout, _FUNCTIONS[function], batch, precision=precision), *times)
        for (m, n, k, dtype, layout, function, batch, precision), *times in lines
    ]
