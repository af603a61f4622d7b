"""Streams, CUDA graphs and event timing, for tuning and for benchmarks."""

from __future__ import annotations

import ctypes
import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from typing import TypeVar

from tilemm.backends.cuda.driver import Device, check, function_of_cuda_12

Key = TypeVar("Key")


def take_turns(timers: Mapping[Key, Callable[[], float]], rounds: int, rest: float) -> dict[Key, float]:
    """Each timer's median. A card that runs hot lowers its clock, so the order rotates, and the card rests between."""
    names = list(timers)
    times: dict[Key, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for place in range(len(names)):
            name = names[(place + number) % len(names)]
            time.sleep(rest)
            times[name].append(timers[name]())
    return {name: statistics.median(found) for name, found in times.items()}


def is_capturing(device: Device, stream: int) -> bool:
    with device.current() as driver:
        status, state = driver.cuStreamIsCapturing(stream)
    return bool(status or state)  # asking about the legacy stream fails while another is captured


class Stream:
    def __init__(self, device: Device) -> None:
        self.device = device
        with device.current() as driver:
            self.handle = int(
                check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), "making a stream")
            )
            self._events = [check(driver.cuEventCreate(0), "making an event") for _ in range(2)]
            weakref.finalize(self, driver.cuStreamDestroy, self.handle).atexit = False
            for event in self._events:
                weakref.finalize(self, driver.cuEventDestroy, event).atexit = False

    def synchronize(self) -> None:
        self.device.synchronize(self.handle)

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], None]:
        """Records what `enqueue` puts on this stream. Returns a function that puts all of it there again."""
        with self.device.current() as driver:
            check(
                driver.cuStreamBeginCapture(self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED),
                "capturing",
            )
            try:
                enqueue()
            finally:
                ended = driver.cuStreamEndCapture(self.handle)
            graph = check(ended, "capturing")
            executable = check(driver.cuGraphInstantiate(graph, 0), "building a graph")
            driver.cuGraphDestroy(graph)

        def replay() -> None:
            check(driver.cuGraphLaunch(executable, self.handle), "replaying a graph")

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable).atexit = False
        return replay

    def time(self, enqueue: Callable[[], object]) -> float:
        """The microseconds that the device spends on what `enqueue` puts on this stream."""
        start, end = self._events
        with self.device.current() as driver:
            check(driver.cuEventRecord(start, self.handle), "timing")
            enqueue()
            check(driver.cuEventRecord(end, self.handle), "timing")
            check(driver.cuEventSynchronize(end), "timing")
            # The bindings ask for a newer form of this, which drivers before 570 lack.
            elapsed_time = function_of_cuda_12("cuEventElapsedTime", *[ctypes.c_void_p] * 3)
            milliseconds = ctypes.c_float()
            check(elapsed_time(ctypes.byref(milliseconds), int(start), int(end)), "timing")
            return 1000 * milliseconds.value
