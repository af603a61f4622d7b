"""Times every Hopper schedule on many problems, as data for fit_cost_model.py. Needs an H100.

python tools/measure_schedules.py fitting.json
python tools/measure_schedules.py large.json --set large --within 1.25
python tools/measure_schedules.py held_out.json --set held-out --within 100
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tilemm.backends.cuda import driver, nvrtc
from tilemm.backends.cuda.graphs import Stream, take_turns
from tilemm.backends.cuda.launcher import CudaExecutable
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.backends.cuda.tuning import stored_form
from tilemm.bench import cases, suites
from tilemm.bench.cases import Case
from tilemm.bench.timing import set_count
from tilemm.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilemm.kernels.common.methods import Method
from tilemm.kernels.kernel import Kernel
from tilemm.options import Config
from tilemm.plan.folding import fold
from tilemm.plan.launch import Plan, PlanBuilder
from tilemm.plan.problem import Problem
from tilemm.plan.sm90 import cost
from tilemm.plan.sm90.candidates import Candidate, candidates
from tilemm.plan.sm90.launches import add_wgmma
from tilemm.plan.sm90.schedules import Schedule
from tilemm.plan.target import TYPICAL
from tilemm.runtime.binding import Binding

H100 = TYPICAL[90]
FUNCTIONS = {
    f.name: f for f in (cases.PLAIN, suites.RELU, suites.TANH_GELU, suites.ERF_GELU, suites.RESIDUAL, suites.RBF)
}
_POOL_BYTES = 1 << 30


def random_cases(
    seed: int, count: int, layouts: list[str], functions: list[cases.Function], large: bool = False
) -> list[Case]:
    """Sizes are log-uniform. Few of those are as large as a model's layers, so large ones are drawn apart."""
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        step = rng.choice([8, 64, 128, 256])
        value = low * (high / low) ** rng.random()
        return round(value / step) * step or max(8, round(value / 8) * 8)

    found: list[Case] = []
    while len(found) < count:
        function = rng.choice(functions)
        layout = rng.choice(layouts) if function is cases.PLAIN else "NT"
        batch = rng.choice([8, 32]) if function is cases.PLAIN and rng.random() < 0.08 else 1
        case = Case(size(12, 24000), size(128, 24000), size(96, 20000), BFLOAT16, layout, function, batch)
        elements = batch * (case.m * case.n + (case.m + case.n) * case.k)
        if (2e7 < elements < 4e8 and case.flops < 8e11) if large else (elements < 2e8 and case.flops < 4e11):
            found.append(case)
    return found


_MIX = ["NT"] * 3 + ["NN", "TN", "TT"], [cases.PLAIN] * 16 + list(FUNCTIONS.values())[2:]
SETS: dict[str, Callable[[], list[Case]]] = {
    "fitting": lambda: random_cases(1, 1500, *_MIX),
    "large": lambda: random_cases(3, 500, ["NT"] * 4 + _MIX[0], _MIX[1][8:], large=True),
    "held-out": lambda: random_cases(2, 60, ["NT", "NN", "TN", "TT"], [cases.PLAIN]),
}


def bind(case: Case) -> tuple[Binding, Problem]:
    binding = case.binding()
    problem = next(fold(binding.chain, binding.layouts))[0]
    return binding, replace(problem, prepared_for=Method(case.dtype, case.dtype, FLOAT32))


def listed(case: Case) -> list[Candidate]:
    return candidates(bind(case)[1], H100, Config(), False)


def promising(case: Case, within: float) -> list[Schedule]:
    found = listed(case)
    times = cost.predict(found, H100)
    return [found[number].schedule for number in np.argsort(times) if times[number] <= within * times.min()]


def plans_of(case: Case, schedules: Iterable[Schedule]) -> dict[Schedule, Plan]:
    binding, problem = bind(case)
    plans = {}
    for schedule in schedules:
        builder = PlanBuilder(H100, len(binding.layouts))
        add_wgmma(builder, problem, schedule, "")
        plans[schedule] = builder.finish()
    return plans


def _compile(source: str) -> None:
    nvrtc.cached_cubin(source, H100.arch)


def compile_all(kernels: Iterable[Kernel]) -> None:
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(_compile, [kernel.source() for kernel in set(kernels)], chunksize=1)


class Rig:
    """Every problem reads from one pool of normal values, since only the time matters here."""

    def __init__(self) -> None:
        self.device = driver.device(0)
        self.stream = Stream(self.device)
        self.out, self.workspace = DeviceBuffer(self.device, _POOL_BYTES), DeviceBuffer(self.device, 64 << 20)
        self.pools = {dtype: DeviceBuffer(self.device, _POOL_BYTES) for dtype in (FLOAT16, BFLOAT16)}
        for dtype, pool in self.pools.items():
            values = (np.random.default_rng(0).standard_normal(1 << 24, np.float32) / 8).astype(dtype.numpy)
            for offset in range(0, _POOL_BYTES, values.nbytes):
                pool.upload(values.ctypes.data, values.nbytes, offset)

    def time(
        self, case: Case, plans: dict[Schedule, Plan], rounds: int, replay_microseconds: float
    ) -> dict[Schedule, float]:
        sizes = [-(-layout.span[1] // 512) * 512 for layout in bind(case)[0].layouts[:-1]]
        sets = [
            [self.pools[case.dtype].address + number * sum(sizes) + sum(sizes[:i]) for i in range(len(sizes))]
            + [self.out.address, self.workspace.address]
            for number in range(set_count(sum(sizes)))
        ]

        def timer(plan: Plan, calls: int) -> Callable[[], float]:
            executable = CudaExecutable(self.device, plan)

            def enqueue() -> None:
                for number in range(calls):
                    executable.run(sets[number % len(sets)], [], self.stream.handle)

            replay = self.stream.capture(enqueue)
            # The first replay keeps the device busy while the timed one is launched.
            return lambda: (replay(), self.stream.time(replay) / calls)[1]

        with self.device.current():
            estimate = timer(next(iter(plans.values())), 2)()
            calls = len(sets) * max(1, round(replay_microseconds / estimate / len(sets)))
            rest = calls * estimate * 2e-6 if estimate > 15 else 0
            return take_turns({schedule: timer(plan, calls) for schedule, plan in plans.items()}, rounds, rest)


def record(case: Case, times: dict[Schedule, float]) -> dict[str, object]:
    problem = {name: getattr(case, name) for name in ("m", "n", "k", "layout", "batch", "batched_b")}
    schedules = [stored_form(schedule) | {"time": round(t, 3)} for schedule, t in times.items()]
    return problem | {"dtype": case.dtype.name, "function": case.function.name, "schedules": schedules}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--set", choices=SETS, default="fitting")
    parser.add_argument(
        "--within", type=float, default=1.4, help="skip schedules predicted to be this much slower than the best"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=600, help="stop after this long")
    parser.add_argument("--compile-only", action="store_true", help="fill the disk cache, which needs no GPU")
    options = parser.parse_args()

    work = {case: plans_of(case, promising(case, options.within)) for case in SETS[options.set]()}
    compile_all(launch.kernel for plans in work.values() for plan in plans.values() for launch in plan.launches)
    if options.compile_only:
        return
    rig, deadline = Rig(), time.monotonic() + options.seconds
    records = [
        record(case, rig.time(case, plans, options.rounds, 400))
        for case, plans in work.items()
        if time.monotonic() < deadline
    ]
    options.output.write_text(json.dumps(records))
    print(f"Timed {len(records)} of {len(work)} problems.")


if __name__ == "__main__":
    main()
