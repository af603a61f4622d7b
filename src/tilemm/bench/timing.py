"""The timing method, on the GPU and on the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from tilemm.backends.cuda.graphs import Stream, take_turns
from tilemm.kernels.kernel import ceil_div

ROTATED_BYTES = 160_000_000  # well past L2
MAX_SETS = 32  # so inputs of under about 1.5 MB do stay in L2
_SLOW_MICROSECONDS = 200_000  # such a call is long enough to be its own average
Key = TypeVar("Key")


class Contender(NamedTuple):
    call: Callable[[int], object]  # on the input set of this number
    capture: Callable[[Callable[[], object]], Callable[[], object]]


def set_count(input_bytes: int) -> int:
    return min(MAX_SETS, ceil_div(ROTATED_BYTES, input_bytes))


def race(
    stream: Stream,
    contenders: Mapping[Key, Contender],
    sets: int,
    rounds: int = 9,
    replay_microseconds: int = 6000,
    rest: float = 0.02,
) -> dict[Key, float]:
    """Each contender's median microseconds a call, from replays of a CUDA graph."""

    def graph(contender: Contender, calls: int) -> Callable[[], object]:
        def enqueue() -> None:
            for number in range(calls):
                contender.call(number % sets)

        return contender.capture(enqueue)

    timers, slow = {}, {}
    for name, contender in contenders.items():
        contender.call(0)
        stream.synchronize()
        estimate = stream.time(partial(contender.call, 0))
        if estimate > _SLOW_MICROSECONDS:
            slow[name] = estimate
            continue
        if estimate < replay_microseconds:  # a short call's time is hidden by the host's, unless it is in a graph
            probe = graph(contender, 4)
            estimate = min(stream.time(probe) for _ in range(2)) / 4
        calls = max(min(2, sets) if estimate < replay_microseconds else 1, round(replay_microseconds / estimate))
        replay = graph(contender, calls)
        replay()  # the first replay uploads the graph
        timers[name] = partial(lambda replay, calls: stream.time(replay) / calls, replay, calls)
    stream.synchronize()
    return slow | take_turns(timers, rounds, rest)


def race_on_host(calls: Mapping[Key, Callable[[], object]]) -> dict[Key, float]:
    """Each call's median microseconds. A slow one is timed once."""

    def once(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    first = {name: once(call) for name, call in calls.items()}
    quick = {name: partial(once, call) for name, call in calls.items() if first[name] < _SLOW_MICROSECONDS}
    return first | take_turns(quick, 9, 0)


def host_microseconds(
    call: Callable[[], object], calls: int, rounds: int = 5, settle: Callable[[], object] = lambda: None
) -> float:
    call()
    times = []
    for _ in range(rounds):
        settle()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)
