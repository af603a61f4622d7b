"""`tune=True`: times the planner's best Hopper schedules once, and remembers the winner on disk."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilemm.backends import cache
from tilemm.backends.cuda.driver import Device
from tilemm.backends.cuda.graphs import Stream, is_capturing, take_turns
from tilemm.backends.cuda.launcher import CudaExecutable, load
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.fusion.chain import Chain
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div
from tilemm.options import Options
from tilemm.plan.launch import Plan
from tilemm.plan.planner import plan, trust_the_model
from tilemm.plan.problem import Problem
from tilemm.plan.sm90.schedules import Multicast, Schedule, Traits
from tilemm.plan.tensors import Layout
from tilemm.plan.triangles import mirrored

RECORD_VERSION = 1
_CANDIDATES = 10
_ROUNDS = 5
_REPLAY_MICROSECONDS = 2000
_MOST_CALLS = 200  # in one replay
_REST_SECONDS = 0.005


def bucket(size: int) -> int:
    """Rounds up to one of four steps between powers of two, so that nearby sizes share a record."""
    power_of_two = 1 << (size - 1).bit_length()
    step = max(1, power_of_two // 8)
    return ceil_div(size, step) * step


def _key(device: Device, problem: Problem, options: Options) -> str:
    traits = Traits.of(problem)
    epilogue, depth = traits.epilogue, sum(product.k for product in problem.products) if problem.joined else problem.k
    return json.dumps(
        [
            [device.target.name, device.target.sms],
            [bucket(size) for size in (problem.batches, problem.m, problem.n, depth)],
            [str(traits.method), traits.a_k_major, traits.b_k_major, traits.products.name],
            [[store.name for store in traits.stores], [result.dtype.name for result in problem.results]],
            [[reducer.kind, reducer.down, reducer.across] for reducer in epilogue.reductions],
            [[step.op for step in epilogue.formula.steps], [[i.dtype.name, i.role.value] for i in epilogue.inputs]],
            [options.batch_invariant, problem.fixed_order, options.kernel.tile, options.kernel.stages],
            *(["symmetric"] if mirrored(problem) else []),
        ]
    )


def stored_form(schedule: Schedule) -> dict[str, Any]:
    """In the words of version 1."""
    shared = "none" if schedule.multicast is Multicast.NONE else f"share {schedule.multicast}"
    cluster = "sum" if schedule.split_k.in_cluster else shared
    flags = {
        "triangular": schedule.triangular,
        "shares last wave": schedule.shares_last_wave,
        "width": schedule.width,
        "in zones": schedule.in_zones,
    }
    return {
        "tiling": list(schedule.tiling),
        "swap": schedule.swap,
        "cluster": cluster,
        "slices": schedule.split_k.splits,
    } | {name: value for name, value in flags.items() if value}


def _winners(key: str) -> list[dict[str, Any]]:
    """A bucket has several where the winner at one of its sizes cannot run another."""
    record = json.loads(cache.read("tuned", key) or "{}")
    return list(record["winners"]) if record.get("version") == RECORD_VERSION else []


def _remember(key: str, winner: Schedule) -> None:
    record = {"version": RECORD_VERSION, "winners": [*_winners(key), stored_form(winner)]}
    cache.write("tuned", key, json.dumps(record).encode())


class _Recall:
    """Chooses what is forced, or else what is on record, if that can run the problem. It notes the other problems."""

    def __init__(self, device: Device, options: Options, forced: Mapping[str, Schedule] = {}) -> None:
        self._device, self._options, self._forced = device, options, forced
        self.untuned: dict[str, Sequence[Schedule]] = {}

    def __call__(self, problem: Problem, ranked: Sequence[Schedule]) -> tuple[Schedule, str]:
        key = _key(self._device, problem, self._options)
        for winner in [stored_form(self._forced[key])] if key in self._forced else _winners(key):
            for schedule in ranked:
                if stored_form(schedule) == winner:
                    return schedule, "the fastest when it was tuned"
        self.untuned.setdefault(key, ranked[:_CANDIDATES])
        return trust_the_model(problem, ranked)


def remembered_plan(device: Device, chain: Chain, layouts: Sequence[Layout], options: Options) -> Plan:
    return plan(chain, layouts, device.target, options, _Recall(device, options))


class TunedExecutable:
    """Tunes at its first run outside a graph capture. Until then it runs the cost model's schedules."""

    def __init__(self, device: Device, chain: Chain, layouts: Sequence[Layout], options: Options) -> None:
        def plan_with(forced: Mapping[str, Schedule]) -> Plan:
            return plan(chain, layouts, device.target, options, _Recall(device, options, forced))

        recall = _Recall(device, options)
        first = plan(chain, layouts, device.target, options, recall)
        self._device, self._plan_with = device, plan_with
        self._inputs, self._results = chain.arrays, layouts[chain.arrays :]
        self._executable = CudaExecutable(device, first)
        self._trials = {key: {c: plan_with({key: c}) for c in schedules} for key, schedules in recall.untuned.items()}
        # Fusions share their workspace, so no mix of these schedules needs more than the largest.
        plans = [first, *(trial for trials in self._trials.values() for trial in trials.values())]
        self.workspace_bytes = max(found.workspace_bytes for found in plans)

    @property
    def launcher(self) -> Any:
        """None until it has been tuned."""
        return None if self._trials else self._executable.launcher

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        if (untuned := self._trials) and not is_capturing(self._device, stream):
            winners = {key: self._race(trials, addresses, scalars, stream) for key, trials in untuned.items()}
            for key, winner in winners.items():
                _remember(key, winner)
            tuned = self._plan_with(winners)
            if tuned.workspace_bytes <= self.workspace_bytes:  # another process can have changed a record
                self._executable = CudaExecutable(self._device, tuned)
            self._trials = {}
        self._executable.run(addresses, scalars, stream)

    def _race(
        self, trials: dict[Schedule, Plan], addresses: Sequence[int], scalars: Sequence[Any], stream: int
    ) -> Schedule:
        """On the caller's inputs, but into results of our own: theirs can be inputs too."""
        device = self._device
        load(device, (launch.kernel for trial in trials.values() for launch in trial.launches))
        device.synchronize(stream)
        own, scratch = list(addresses), []
        for number, result in enumerate(self._results, self._inputs):
            start, end = result.span
            scratch.append(DeviceBuffer(device, end - start + 2 * VECTOR_BYTES))
            own[number] = scratch[-1].address - start + (start + result.misalignment) % VECTOR_BYTES
        timer = Stream(device)

        def graph(trial: Plan, calls: int) -> Callable[[], float]:
            executable = CudaExecutable(device, trial)

            def enqueue() -> None:
                for _ in range(calls):
                    executable.run(own, scalars, timer.handle)

            return partial(timer.time, timer.capture(enqueue))

        once = graph(next(iter(trials.values())), 1)
        calls = max(1, min(_MOST_CALLS, int(_REPLAY_MICROSECONDS / min(once(), once()))))
        times = take_turns(
            {schedule: graph(trial, calls) for schedule, trial in trials.items()}, _ROUNDS, _REST_SECONDS
        )
        for buffer in scratch:
            buffer.free()
        return min(times, key=times.__getitem__)
