"""Times the Hopper schedules of many problems beside cuBLASLt, as data for fit_cost_model.py. Needs a Hopper card.

python tools/measure_schedules.py tools/timings/h100.jsonl middling sweeps round integers layouts epilogues types
python tools/measure_schedules.py tools/timings/h100_one_wave.jsonl one-wave --schedules 12
python tools/measure_schedules.py tools/timings/h100_held_out.jsonl held-out
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from multiprocessing.synchronize import Lock
from pathlib import Path

import numpy as np
from timed_problems import HOPPER, SETS, Timings, header, name_of, problem_of

from tilemm.backends.cuda import driver, nvrtc
from tilemm.backends.cuda.driver import check
from tilemm.backends.cuda.graphs import Stream, take_turns
from tilemm.backends.cuda.launcher import CudaExecutable
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.bench import cublaslt
from tilemm.bench.cases import PLAIN, Case, random_array
from tilemm.bench.device_arrays import DeviceArray
from tilemm.bench.timing import set_count
from tilemm.ir.dtypes import FLOAT16, DType
from tilemm.plan.launch import Plan, PlanBuilder
from tilemm.plan.sm90 import cost, ranking
from tilemm.plan.sm90.candidates import candidates
from tilemm.plan.sm90.launches import add_wgmma
from tilemm.plan.target import TYPICAL, Target
from tilemm.plan.tensors import Layout

_POOL_BYTES, _REPEATED_ELEMENTS, _ALIGNMENT = 1 << 30, 1 << 20, 512
_REPLAY_MICROSECONDS, _ROUNDS = 300, 3
_WITHIN = 1.4  # of the best predicted time
_FEWEST, _MICROSECONDS = 12, 5000  # a problem has as many schedules as run in that time
_IN_ZONES = 5  # more, since few are
_HOT = 3e8  # operations a microsecond, from which the card rests between replays


@cache
def cases_of(sets: tuple[str, ...]) -> list[Case]:
    return [case for name in sets for case in SETS[name]()]


def plans_of(case: Case, target: Target, most: int) -> tuple[dict[str, Plan], float]:
    """The planner's choice, the most promising schedules, and a draw of others. It also gives the predicted time."""
    problem = problem_of(case, target)
    listed = candidates(problem, target, HOPPER, False)
    times = cost.predict(listed, target)
    near = [listed[number].schedule for number in np.argsort(times) if times[number] <= _WITHIN * times.min()]
    half = int(np.clip(_MICROSECONDS / times.min(), _FEWEST, most)) // 2
    drawn = random.Random(case.flops).sample(near[half:], min(half, len(near[half:])))
    in_zones, plans = [schedule for schedule in near if schedule.in_zones][:_IN_ZONES], {}
    for schedule in (ranking.ranked(problem, target, HOPPER, False)[0], *near[:half], *drawn, *in_zones):
        builder = PlanBuilder(target, len(case.binding().layouts))
        add_wgmma(builder, problem, schedule, "")
        plans[name_of(schedule)] = builder.finish()
    return plans, float(times.min())


class Rig:
    """Every problem reads from one pool of random values, since only the time matters here."""

    def __init__(self, card: Lock) -> None:
        self.card, self.device = card, driver.device(0)
        self.stream, self.out = Stream(self.device), DeviceBuffer(self.device, _POOL_BYTES)
        self.pool = cache(self._filled)

    def _filled(self, dtype: DType, purpose: str = "operands") -> DeviceBuffer:
        pool, values = (
            DeviceBuffer(self.device, _POOL_BYTES),
            random_array(Layout((_REPEATED_ELEMENTS,), (1,), dtype), 1, 0),
        )
        pool.upload(values.ctypes.data, size := values.nbytes)
        while size < _POOL_BYTES:
            check(driver.api().cuMemcpyDtoD(pool.address + size, pool.address, size), "filling memory")
            size *= 2
        self.device.synchronize(None)
        return pool

    def time(self, case: Case, most: int) -> Timings:
        plans, estimate = plans_of(case, self.device.target, most)
        *inputs, result = case.binding().layouts
        *starts, size = accumulate((-(-one.span[1] // _ALIGNMENT) * _ALIGNMENT for one in inputs), initial=0)
        with self.device.current():
            sets = [
                [
                    DeviceArray(self.pool(case.dtype), number * size + at, one)
                    for at, one in zip(starts, inputs, strict=True)
                ]
                for number in range(set_count(size))
            ]
            # Operands that are split lie in the workspace, and zeros there would draw less power.
            written = self.out.address, self.pool(FLOAT16, "workspace").address
            calls: dict[str | int, cublaslt.Call] = {
                name: partial(self._run, CudaExecutable(self.device, plan), written) for name, plan in plans.items()
            }
            if case.function is PLAIN and case.precision != "split":
                calls |= enumerate(cublaslt.candidates(self.stream, case, sets[0], DeviceArray(self.out, 0, result)))
            count = len(sets) * max(1, round(_REPLAY_MICROSECONDS / estimate / len(sets)))
            count = count if estimate < _REPLAY_MICROSECONDS / 2 else 1
            timers = {name: self._timer(call, sets, count) for name, call in calls.items()}
            with self.card:
                times = take_turns(timers, _ROUNDS, rest=2e-6 * count * estimate * (case.flops > _HOT * estimate))
            ours = {name: float(f"{times[name]:.4g}") for name in plans}
            if (best := min(times.keys() - plans.keys(), key=times.__getitem__, default=None)) is None:
                return Timings(case, ours)
            return Timings(case, ours, round(times[best], 2), self._launched(partial(calls[best], sets[0])))

    def _run(self, executable: CudaExecutable, written: Sequence[int], inputs: Sequence[DeviceArray]) -> None:
        executable.run([*(array.address for array in inputs), *written], [], self.stream.handle)

    def _timer(self, call: cublaslt.Call, sets: list[list[DeviceArray]], count: int) -> Callable[[], float]:
        replay = self.stream.capture(lambda: [call(sets[number % len(sets)]) for number in range(count)])
        # The first replay keeps the device busy while the timed one is launched.
        return lambda: (replay(), self.stream.time(replay) / count)[1]

    def _launched(self, enqueue: Callable[[], object]) -> str:
        """The name of its first kernel, which for cuBLASLt spells the tile and the cluster."""
        api = driver.api()
        check(api.cuStreamBeginCapture(self.stream.handle, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED), "")
        enqueue()
        graph = check(api.cuStreamEndCapture(self.stream.handle), "capturing")
        _, nodes, _ = api.cuGraphGetNodes(graph, api.cuGraphGetNodes(graph, 0)[2])
        launches = [launch for status, launch in map(api.cuGraphKernelNodeGetParams, nodes) if not status]
        api.cuGraphDestroy(graph)
        return str(check(api.cuFuncGetName(launches[0].func), "naming a kernel").decode())[:64]


_rigs: list[Rig] = []


def start_worker(card: Lock) -> None:
    _rigs.append(Rig(card))


def timed_line(sets: tuple[str, ...], most: int, number: int) -> str:
    return _rigs[0].time(cases_of(sets)[number], most).to_json()


def compile_kernels(sets: tuple[str, ...], most: int, number: int) -> None:
    for plan in plans_of(cases_of(sets)[number], TYPICAL[90], most)[0].values():
        for launch in plan.launches:
            nvrtc.cached_cubin(launch.kernel.source(), plan.target.arch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--schedules", type=int, default=44, help="of a problem, at most")
    parser.add_argument("--workers", type=int, default=6, help="that plan and compile, and take turns at the card")
    parser.add_argument("--compile-only", action="store_true", help="fill the disk cache, which needs no GPU")
    options, processes = parser.parse_args(), multiprocessing.get_context("spawn")
    sets = tuple(options.sets)
    numbers = range(len(cases_of(sets)))
    if options.compile_only:
        with processes.Pool() as pool:
            pool.map(partial(compile_kernels, sets, options.schedules), numbers, chunksize=1)
        return
    with processes.Pool(options.workers, start_worker, [processes.Lock()]) as pool, options.output.open("w") as file:
        print(header(driver.device(0).target), file=file)
        for line in pool.imap(partial(timed_line, sets, options.schedules), numbers):
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
