"""Runs one case on the GPU: first the checks, then the race."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import cublaslt, framework_peers
from tilemm.bench.cases import PLAIN, VENDOR, Case, Entrant
from tilemm.bench.checks import POISON, Checker, name_of
from tilemm.bench.cublaslt import Call
from tilemm.bench.device_arrays import DeviceArray
from tilemm.bench.results import Row
from tilemm.bench.timing import Contender, race, set_count
from tilemm.errors import OptionError


class _Rig:
    """A case's memory on the device."""

    def __init__(self, stream: Stream, case: Case) -> None:
        self.stream, self.case, self.checker = stream, case, Checker(case)
        normal, non_negative = self.checker.data
        count = set_count(sum(array.nbytes for array in normal))
        *self.sets, self._non_negative = (
            [DeviceArray.copy_of(stream, array) for array in arrays] for arrays in [*[normal] * count, non_negative]
        )
        self.outs = tuple(DeviceArray.empty(stream, layout) for layout in self.checker.result_layouts)

    def results(self, call: Call, number: int) -> list[NDArray[Any]]:
        for out in self.outs:
            out.buffer.fill(POISON)
        call(self._non_negative if number else self.sets[0])
        self.stream.synchronize()
        return [out.on_host() for out in self.outs]

    def contender(self, call: Call) -> Contender:
        return Contender(lambda number: call(self.sets[number]), self.stream.capture)

    def vendor_calls(self) -> list[Call]:
        """cuBLASLt's algorithms for the whole function, the fastest first."""
        if not (calls := cublaslt.candidates(self.stream, self.case, self.sets[0], self.outs[0])):
            return []
        contenders = dict(enumerate(map(self.contender, calls)))
        heats = race(self.stream, contenders, len(self.sets), rounds=3, replay_microseconds=2000, rest=0.01)
        calls = [calls[number] for number in sorted(heats, key=heats.__getitem__)]
        # Some of them round partial sums to 16 bits. As a peer they count, but not as a row.
        found = self.checker.references[0].check(self.results(calls[0], 0))
        assert found.share_of_bound < math.inf and found.relative_error < 0.02, (
            "cuBLASLt was set up for another problem"
        )
        return calls


def run_on_gpu(stream: Stream, case: Case) -> list[Row]:
    rig = _Rig(stream, case)
    rows: dict[Entrant, Row] = {}
    entrants: dict[Any, Contender] = {}
    for kernel in filter(None, case.kernels):
        call = partial(lambda function, inputs: function(*inputs, out=rig.outs), case.fused(kernel))
        rows[kernel] = rig.checker.row(name_of(kernel), partial(rig.results, call))
        if rows[kernel].right:
            entrants[kernel] = rig.contender(call)
    peers = framework_peers.contenders(stream, case, rig.sets)

    # Where cuBLASLt cannot do the function and nothing else can, its product alone is still a yardstick.
    own, name, calls = rig, "cuBLASLt", rig.vendor_calls()
    if not calls and case.function.name != PLAIN.name and (not peers or VENDOR in case.kernels):
        own, name = _Rig(stream, replace(case, function=PLAIN)), "cuBLASLt, product alone"
        calls = own.vendor_calls()
    if calls:
        peers[name] = own.contender(calls[0])
    if VENDOR in case.kernels:
        rows[VENDOR], entrants[VENDOR] = _vendor_row(own, calls)

    times = race(stream, entrants | peers, len(rig.sets)) if entrants else {}
    peer_times = {peer: times[peer] for peer in peers if times}
    return [
        replace(rows[kernel], microseconds=times[kernel] if rows[kernel].right else None, peer_microseconds=peer_times)
        for kernel in case.kernels
    ]


def _vendor_row(rig: _Rig, calls: Sequence[Call]) -> tuple[Row, Contender]:
    """Of its fastest algorithm that is within the bound, if one is."""
    if not calls:
        cause = (
            f"has no {rig.case.dtype} {rig.case.layout} product of this size" if cublaslt.library() else "is missing"
        )
        raise OptionError(f"Kernel 0 is cuBLASLt, which {cause}. Leave it out, or see `tilemm info`.")
    for call in calls:
        if (row := rig.checker.row("cuBLASLt", partial(rig.results, call))).right:
            break
    return row, rig.contender(call)
