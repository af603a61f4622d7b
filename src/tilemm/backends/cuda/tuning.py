"""`tune=True`: times the planner's best Hopper schedules once, and remembers the winner on disk."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilemm.backends import cache
from tilemm.backends.cuda.driver import Device, check
from tilemm.backends.cuda.graphs import Stream, is_capturing, take_turns
from tilemm.backends.cuda.launcher import CudaExecutable, load
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.plan.hopper import Choice, Traits
from tilemm.plan.launch import Plan
from tilemm.plan.options import Options
from tilemm.plan.planner import Chooser, plan, trust_the_model
from tilemm.plan.problem import Layout, Problem
from tilemm.program.stages import Stage

RECORD_VERSION = 1
_CANDIDATES = 8
_ROUNDS = 5
_REPLAY_MICROSECONDS = 2000
_REST_SECONDS = 0.005


def bucket(size: int) -> int:
    """Rounds up to one of four steps between powers of two, so that nearby sizes share a record."""
    step = 1 << max(0, (size - 1).bit_length() - 3)
    return -(-size // step) * step


def _key(device: Device, problem: Problem, options: Options) -> str:
    traits = Traits.of(problem)
    epilogue = traits.epilogue
    return json.dumps(
        [
            [device.target.name, device.target.sms],
            [bucket(size) for size in (problem.batches, problem.m, problem.n, problem.k)],
            [traits.dtype.name, traits.a_k_major, traits.b_k_major, traits.store.name, problem.result.dtype.name],
            [[step.op for step in epilogue.formula.steps], [[i.dtype.name, i.role.value] for i in epilogue.inputs]],
            [options.batch_invariant, options.kernel.tile, options.kernel.stages],
        ]
    )


def _record(choice: Choice) -> dict[str, Any]:
    return {
        "version": RECORD_VERSION, "tiling": list(choice.tiling), "swap": choice.swap,
        "cluster": choice.cluster.value, "slices": choice.slices,
    }  # fmt: skip


class _Recall:
    """Chooses what is on record, if that schedule can run this problem. It notes the first one that has none."""

    def __init__(self, device: Device, options: Options) -> None:
        self._device, self._options = device, options
        self.untuned: tuple[str, list[Choice]] | None = None

    def __call__(self, problem: Problem, ranked: list[Choice]) -> tuple[Choice, str]:
        key = _key(self._device, problem, self._options)
        stored = cache.read("tuned", key)
        if stored is None:
            self.untuned = self.untuned or (key, ranked[:_CANDIDATES])
        else:
            record = json.loads(stored)
            for choice in ranked:
                if _record(choice) == record:
                    return choice, "the fastest when it was tuned"
        return trust_the_model(problem, ranked)


def _forcing(choice: Choice) -> Chooser:
    return lambda problem, ranked: (choice, "being timed") if choice in ranked else trust_the_model(problem, ranked)


def remembered_plan(device: Device, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> Plan:
    return plan(stage, arrays, result, device.target, options, _Recall(device, options))


class TunedExecutable:
    """Tunes at its first run outside a graph capture. Until then it runs the cost model's choice."""

    def __init__(self, device: Device, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> None:
        recall = _Recall(device, options)
        first = plan(stage, arrays, result, device.target, options, recall)
        self._device, self._result, self._result_buffer = device, result, len(arrays)
        self._executable = CudaExecutable(device, first)
        self._key, choices = recall.untuned or ("", [])
        self._trials = {c: plan(stage, arrays, result, device.target, options, _forcing(c)) for c in choices}
        self.workspace_bytes = max(p.workspace_bytes for p in (first, *self._trials.values()))

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        if (trials := self._trials) and not is_capturing(self._device, stream):
            winner = self._race(trials, addresses, scalars, stream)
            cache.write("tuned", self._key, json.dumps(_record(winner)).encode())
            self._executable, self._trials = CudaExecutable(self._device, trials[winner]), {}
        self._executable.run(addresses, scalars, stream)

    def _race(self, trials: dict[Choice, Plan], addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> Choice:
        """On the caller's inputs, but into a result of our own: theirs can be an input too."""
        device = self._device
        load(device, (launch.kernel for trial in trials.values() for launch in trial.launches))
        with device.current() as driver:
            check(driver.cuStreamSynchronize(stream), "waiting for the inputs")
        start, end = self._result.span
        scratch = DeviceBuffer(device, end - start + 32)
        own = list(addresses)
        own[self._result_buffer] = scratch.address - start + (start + self._result.misalignment) % 16
        timer = Stream(device)

        def graph(trial: Plan, calls: int) -> Callable[[], float]:
            executable = CudaExecutable(device, trial)

            def enqueue() -> None:
                for _ in range(calls):
                    executable.run(own, scalars, timer.handle)

            return partial(timer.time, timer.capture(enqueue))

        once = graph(next(iter(trials.values())), 1)
        calls = max(1, min(200, int(_REPLAY_MICROSECONDS / min(once(), once()))))
        times = take_turns({choice: graph(trial, calls) for choice, trial in trials.items()}, _ROUNDS, _REST_SECONDS)
        scratch.free()
        return min(times, key=times.__getitem__)
