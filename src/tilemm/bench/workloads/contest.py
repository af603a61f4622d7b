"""Runs one workload: tilemm and each peer are checked, and those that are right are raced."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tilemm.api import fuse
from tilemm.bench.results import OURS, OUT_OF_MEMORY, Row, Run
from tilemm.bench.workloads import checks
from tilemm.bench.workloads.meters import HostMeter
from tilemm.bench.workloads.models import Model
from tilemm.bench.workloads.workload import Function, Inputs, Tensor, Workload
from tilemm.errors import Error

_PEER_LENIENCE = 4  # a peer may round more often than tilemm does, and still counts
_LONGEST_CAUSE, _FRAMES_SHOWN = 600, 3  # tilemm's own errors need no frames to explain them


def run_workload(workload: Workload, meter: HostMeter, peers: Sequence[str], profile: bool) -> Row:
    """Whatever fails is recorded in the row."""
    runs: dict[str, Run] = {}
    times: dict[str, float] = {}
    try:
        with meter.current():
            times = _contest(workload, meter, peers, profile, runs)
    except Exception as error:
        runs[OURS] = Run(failure=cause_of(error))
    return row_of(workload, runs, times)


def row_of(workload: Workload | Model, runs: dict[str, Run], times: dict[str, float]) -> Row:
    problem = workload.name, workload.shape, workload.dtype, workload.precision, workload.layout
    peer_times = {name: time for name, time in times.items() if name != OURS}
    right = runs[OURS].failure is None
    return Row(*problem, "auto", workload.flops, right, None, None, times.get(OURS), peer_times, runs=runs)


def cause_of(error: BaseException) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or OUT_OF_MEMORY in text:  # a compiler wraps it
        return OUT_OF_MEMORY
    frames = [] if isinstance(error, Error) else traceback.extract_tb(error.__traceback__)[-_FRAMES_SHOWN:]
    places = "".join(f" < {Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}{places}"


def _contest(
    workload: Workload, meter: HostMeter, peers: Sequence[str], profile: bool, runs: dict[str, Run]
) -> dict[str, float]:
    meter.release()
    if peers:
        torch.compiler.reset()
    inputs = workload.make_inputs(meter.torch_device, seed=0)
    checked = partial(_checked, workload, meter, inputs, checks.reference(workload, inputs))
    functions: dict[str, Function] = {OURS: fuse(workload.function, device=meter.device, precision=workload.precision)}
    runs[OURS] = checked(functions[OURS], lenience=1)
    if runs[OURS].failure:
        return {}
    for name in peers:
        function = workload.peers[name](workload.peers_function or workload.function)
        runs[name] = checked(function, lenience=_PEER_LENIENCE)
        if not runs[name].failure:
            functions[name] = function
    del checked
    meter.release()

    others = [workload.make_inputs(meter.torch_device, seed) for seed in range(1, meter.set_count(inputs))]
    times = meter.race(functions, [inputs, *others])
    if profile:
        for name, function in functions.items():
            runs[name] = replace(runs[name], kernels=kernels_of(meter, partial(inputs.run, function)))
    return times


def _checked(
    workload: Workload, meter: HostMeter, inputs: Inputs, expected: list[Tensor], function: Function, lenience: float
) -> Run:
    meter.release()
    try:
        results, peak_bytes = _second_call(meter, partial(inputs.run, function))
        found = checks.compare(results, expected, workload.eps)
    except Exception as error:
        return Run(failure=cause_of(error))
    failure = None if found.share_of_bound <= lenience else f"wrong, by {found.share_of_bound:.3g} times the bound"
    return Run(peak_bytes, found.relative_error if math.isfinite(found.relative_error) else None, failure)


def _second_call(meter: HostMeter, call: Callable[[], list[Tensor]]) -> tuple[list[Tensor], int | None]:
    _poison(call())
    return meter.with_peak_bytes(call)


def _poison(results: list[Tensor]) -> None:
    """The allocator gives this memory to the next call, where an element that is not written then shows."""
    for result in results:
        result.fill_(math.nan)


def kernels_of(meter: HostMeter, call: Callable[[], object]) -> list[tuple[str, float]]:
    """The times of the race are worth keeping where the profiler cannot run."""
    try:
        return meter.kernels(call)
    except Exception as error:
        return [(f"no profile: {cause_of(error)}", 0.0)]
