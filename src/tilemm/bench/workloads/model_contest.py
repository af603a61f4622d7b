"""Runs one model eagerly, under Inductor and under tilemm's backend. Those that agree with eager torch are raced."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

import tilemm.torch
from tilemm.backends.cuda.graphs import take_turns
from tilemm.bench.results import OURS, Row, Run
from tilemm.bench.workloads.contest import cause_of, kernels_of, row_of
from tilemm.bench.workloads.meters import HostMeter
from tilemm.bench.workloads.models import Built, Model
from tilemm.bench.workloads.workload import EAGER, Tensor
from tilemm.frameworks.torch.backend.torch_compiler import with_empty_caches
from tilemm.quant.quantized import Quantized

# In the Frobenius norm. Two bfloat16 runs of a deep model differ by the first. Dropout adds what two eager runs show.
_ROUNDING, _TIMES_THE_CHANCE = 0.05, 1.5
_BURST_MICROSECONDS, _ROUNDS, _REST_SECONDS = 100_000, 7, 0.02
Step = Callable[[], list[Tensor]]


def run_model(workload: Model, meter: HostMeter, peers: Sequence[str], profile: bool) -> Row:
    """Whatever fails is recorded in the row."""
    caches = TemporaryDirectory()
    try:
        torch.compiler.reset()
        steps = steps_of(workload, meter)
        if set(peers) - {EAGER}:
            _start_the_compiler(meter)
        seconds = {name: first_call(steps[name], meter, caches.name) for name in [OURS, *peers] if name != EAGER}
        runs = checked(steps, [OURS, *peers], meter)
        runs = {name: replace(run, first_call_seconds=seconds.get(name)) for name, run in runs.items()}
        right = {name: steps[name] for name, run in runs.items() if not run.failure}
        times = race(right, meter) if OURS in right and meter.device != "emulator" else {}
        for name, step in right.items() if profile else ():
            runs[name] = replace(runs[name], kernels=kernels_of(meter, step))
    except Exception as error:
        runs, times = {OURS: Run(failure=cause_of(error))}, {}
    caches.cleanup()
    return row_of(workload, runs, times)


def steps_of(workload: Model, meter: HostMeter) -> dict[str, Step]:
    torch.manual_seed(0)
    with torch.device(meter.torch_device):
        built = workload.build(workload)
    model = built.model.to(getattr(torch, workload.dtype)).train(workload.trains)
    compiled = partial(torch.compile, dynamic=False, mode=workload.mode)
    ours = _quantized_twin(model, workload.format) if workload.format else model
    backend = tilemm.torch.backend(device=meter.device)
    forms = {OURS: compiled(ours, backend=backend), EAGER: model, workload.peers[1]: compiled(model)}
    return {name: partial(_step, built, form, workload.trains) for name, form in forms.items()}


def _quantized_twin(model: Any, format: str) -> Any:
    """The model itself takes the dequantised values."""
    twin = tilemm.torch.quantize(copy.deepcopy(model), format)
    for name, weight in twin.named_modules():
        if isinstance(weight, Quantized):
            model.get_parameter(name).data.copy_(weight.dequantize())
    return twin


def _step(built: Built, form: Any, trains: bool) -> list[Tensor]:
    torch.compiler.cudagraph_mark_step_begin()
    with torch.set_grad_enabled(trains):
        result = built.call(form)
    if not trains:  # listing the parameters would take as long as decoding a token
        return [result]
    return [result.detach(), *torch.autograd.grad(result, list(built.model.parameters()), materialize_grads=True)]


def _start_the_compiler(meter: HostMeter) -> None:
    """Or the first contender would pay for the imports and the start-up that both need."""
    weight = torch.ones(8, 8, device=meter.torch_device, requires_grad=True)
    torch.compile(lambda weight: (weight @ weight).softmax(-1).sum())(weight).backward()


def first_call(step: Step, meter: HostMeter, caches: str) -> float | None:
    """The seconds of the call that compiles, with empty caches. One that fails will fail again in the check."""
    meter.release()
    start = time.perf_counter()
    try:
        with with_empty_caches(caches), patch.dict(os.environ, TILEMM_CACHE_DIR=caches):
            step()
        meter.wait()
    except Exception:
        return None
    return time.perf_counter() - start


def checked(steps: dict[str, Step], names: Sequence[str], meter: HostMeter) -> dict[str, Run]:
    expected = steps[EAGER]()
    allowed = [_ROUNDING + _TIMES_THE_CHANCE * chance for chance in _errors(steps[EAGER](), expected)]
    runs = {}
    for name in names:
        meter.release()
        try:
            steps[name]()
            results, peak_bytes = meter.with_peak_bytes(steps[name])
            errors = _errors(results, expected)
            del results
        except Exception as error:
            runs[name] = Run(failure=cause_of(error))
            continue
        is_right = all(error <= bound for error, bound in zip(errors, allowed, strict=True))
        failure = None if is_right else f"wrong: it differs from eager torch by {max(errors):.3g}"
        runs[name] = Run(peak_bytes, max(errors) if is_right else None, failure)
    return runs


def _errors(found: list[Tensor], expected: list[Tensor]) -> list[float]:
    """Of the result, and of all the gradients as one vector. Some are only rounding noise, as that of a key's bias.

    Dropout turns that vector so far that zeros could pass for it. It hardly changes each gradient's norm.
    """

    def norms(tensors: Iterable[Tensor]) -> Tensor:
        return torch.stack([torch.linalg.vector_norm(one, dtype=torch.float32) for one in tensors])

    errors = []
    for part in [slice(1), slice(1, None)] if len(expected) > 1 else [slice(1)]:
        sizes = norms(expected[part])
        differences = norms(map(torch.sub, found[part], expected[part])), norms(found[part]) - sizes
        errors += [float(difference.norm() / sizes.norm()) for difference in differences]
    return errors


def race(steps: dict[str, Step], meter: HostMeter) -> dict[str, float]:
    """Microseconds of wall time, so the host's share counts where it is the limit."""

    def burst(step: Step, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        meter.wait()
        return (time.perf_counter() - start) / calls * 1e6

    def timer(step: Step) -> Callable[[], float]:
        return partial(burst, step, max(1, round(_BURST_MICROSECONDS / min(burst(step, 1), burst(step, 1)))))

    return take_turns({name: timer(step) for name, step in steps.items()}, _ROUNDS, _REST_SECONDS)
