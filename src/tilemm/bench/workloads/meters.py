"""What a device can tell of a call: its time, its memory and its kernels."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import framework_peers
from tilemm.bench.timing import race, race_on_host, set_count
from tilemm.bench.workloads.workload import Function, Inputs, Tensor

_BURST_MICROSECONDS = 20_000  # with no graph, a burst starts with the card idle, so it is longer than a replay


class HostMeter:
    """For the CPU, and for the emulator, which is never timed."""

    torch_device, _activity = "cpu", "CPU"

    def __init__(self, device: str | None) -> None:
        self.device = device  # as `fuse` takes it

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def wait(self) -> None:
        """Host calls have ended when they return."""

    def release(self) -> None:
        gc.collect()

    def set_count(self, inputs: Inputs) -> int:
        return 1

    def with_peak_bytes(self, call: Callable[[], list[Tensor]]) -> tuple[list[Tensor], int | None]:
        return call(), None

    def race(self, functions: Mapping[str, Function], sets: Sequence[Inputs]) -> dict[str, float]:
        if self.device != "cpu":
            return {}
        return race_on_host({name: partial(sets[0].run, function) for name, function in functions.items()})

    def kernels(self, call: Callable[[], object]) -> list[tuple[str, float]]:
        """The name and microseconds of each, in order. One that starts early counts from its predecessor's end."""
        call()
        self.wait()
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, self._activity)]) as profile:
            call()
            self.wait()
        events = [e for e in profile.events() if e.device_type.name == self._activity and e.cpu_parent is None]
        events.sort(key=lambda event: event.time_range.start)
        ends = itertools.accumulate((event.time_range.end for event in events), max, initial=-math.inf)
        spans = zip(events, itertools.pairwise(ends), strict=True)
        return [(event.name, float(end - max(event.time_range.start, before))) for event, (before, end) in spans]


class GpuMeter(HostMeter):
    _activity = "CUDA"

    def __init__(self, stream: Stream) -> None:
        super().__init__(None)
        self._stream, self.torch_device = stream, f"cuda:{stream.device.index}"

    def current(self) -> Any:
        torch.cuda.set_device(self.torch_device)
        return torch.cuda.stream(torch.cuda.ExternalStream(self._stream.handle, self._stream.device.index))

    def wait(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        super().release()
        torch.cuda.empty_cache()

    def set_count(self, inputs: Inputs) -> int:
        return set_count(inputs.fewest_bytes or sum(argument.nbytes for argument in inputs.arguments))

    def with_peak_bytes(self, call: Callable[[], list[Tensor]]) -> tuple[list[Tensor], int | None]:
        """Above what was in use before, so the results count."""
        gc.collect()  # garbage that is freed during the call would hide as much of its peak
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return call(), torch.cuda.max_memory_allocated() - before

    def race(self, functions: Mapping[str, Function], sets: Sequence[Inputs]) -> dict[str, float]:
        contenders = {
            name: framework_peers.contender(self._stream, Inputs.run, [(inputs, function) for inputs in sets])
            for name, function in functions.items()
        }
        if not sets[0].trained:
            return race(self._stream, contenders, len(sets))
        no_graph = {name: one._replace(capture=lambda enqueue: enqueue) for name, one in contenders.items()}
        return race(self._stream, no_graph, len(sets), replay_microseconds=_BURST_MICROSECONDS)
