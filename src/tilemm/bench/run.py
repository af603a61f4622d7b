"""Runs one case: first the check, then the race."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.api import Fused, fuse
from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import accuracy, cublaslt, torch_peers
from tilemm.bench.cases import Case
from tilemm.bench.device_arrays import DeviceArray
from tilemm.bench.timing import Contender, host_microseconds, race, set_count
from tilemm.plan.options import Config


@dataclass(frozen=True)
class Row:
    case: Case
    kernel: Config
    accuracy: accuracy.Accuracy
    microseconds: float | None  # None if it is wrong: a wrong kernel is never timed
    peers: dict[str, float]
    extra_bytes: int | None = None  # the most device memory that a call takes beside its results, if measured

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return self.peers[self.fastest_peer] / self.microseconds if self.fastest_peer and self.microseconds else None


def fused(case: Case, **options: Any) -> Fused:
    epilogue = case.function.epilogue
    return fuse(lambda a, b, *inputs: epilogue(a @ b, *inputs), **options)


def run_on_gpu(stream: Stream, case: Case) -> list[Row]:
    arrays = case.arrays()
    count = set_count(sum(array.nbytes for array in arrays))
    sets = [[DeviceArray.copy_of(stream, array) for array in arrays] for _ in range(count)]
    out = DeviceArray.empty(stream, (*arrays[0].shape[:-1], case.n), case.dtype)

    def checked(call: Callable[[Sequence[DeviceArray]], object]) -> accuracy.Accuracy:
        out.fill_with_nan()
        call(sets[0])
        stream.synchronize()
        return _check_sample(case, arrays, out.rows)

    def contender(call: Callable[[Sequence[DeviceArray]], object]) -> Contender:
        return Contender(lambda number: call(sets[number]), stream.capture)

    ours = {
        kernel: partial(lambda f, inputs: f(*inputs, out=out), fused(case, kernel=kernel)) for kernel in case.kernels
    }
    checks = {kernel: checked(call) for kernel, call in ours.items()}
    peers = {}
    if case.torch_peers and (torch := torch_peers.cuda_torch()):
        tensors = [[torch_peers.as_tensor(array) for array in arrays] for arrays in sets]
        for name, function in torch_peers.variants(partial(case.function.in_torch, torch), case.torch_peers).items():
            peers[name] = torch_peers.contender(stream, function, tensors)
    if calls := cublaslt.candidates(stream, case, sets[0], out):
        heats = race(
            stream, dict(enumerate(map(contender, calls))), count, rounds=3, replay_microseconds=2000, rest=0.01
        )
        best = calls[min(heats, key=heats.__getitem__)]
        # Its split sums can be rounded to 16 bits, so this only shows that it does the same work.
        assert checked(best).relative_error < 0.02, "cuBLASLt was set up for another problem"
        peers["cuBLASLt"] = contender(best)
    right = {kernel: contender(call) for kernel, call in ours.items() if checks[kernel].right}
    entrants: dict[Any, Contender] = dict([*right.items(), *peers.items()])
    times = race(stream, entrants, count) if right else {}
    return [Row(case, k, checks[k], times.get(k), {name: times[name] for name in peers if times}) for k in case.kernels]


def run_on_cpu(case: Case) -> list[Row]:
    """The peer is NumPy's own product, without the epilogue."""
    arrays = case.arrays()
    out = np.full((*arrays[0].shape[:-1], case.n), np.nan, case.dtype.numpy)
    rows = []
    for kernel in case.kernels:
        call = partial(fused(case, kernel=kernel), *arrays, out=out)
        call()
        found = _check_sample(case, arrays, lambda numbers: out.reshape(-1, case.n)[numbers])
        ours, peer = (
            host_microseconds(work, 1, 3) if found.right else None for work in (call, lambda: arrays[0] @ arrays[1])
        )
        rows.append(Row(case, kernel, found, ours, {"NumPy": peer} if peer else {}))
    return rows


def _check_sample(
    case: Case, arrays: list[NDArray[Any]], rows_of: Callable[[NDArray[Any]], NDArray[Any]]
) -> accuracy.Accuracy:
    a, b, *inputs = arrays
    numbers, columns = accuracy.sample(case.batch * case.m), accuracy.sample(case.n)
    got, (batches, rows) = rows_of(numbers), np.divmod(numbers, case.m)
    if np.isnan(got).any():
        return accuracy.Accuracy(np.inf, np.inf)
    picks: dict[str, Any] = {"m": rows, "n": columns, "mn": np.ix_(rows, columns)}
    wide = [array[picks[axes]].astype(np.float64) for array, axes in zip(inputs, case.function.inputs, strict=True)]
    left, right, got = a[batches, rows] if a.ndim == 3 else a[rows], b[..., columns], got[:, columns]
    if b.ndim == 3:
        left, right, got = left[:, None], right[batches], got[:, None]
    reference = fuse(case.function.epilogue)
    return accuracy.check(got, left, right, lambda product: reference(product, *wide))
