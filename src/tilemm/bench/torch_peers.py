"""torch as a peer: eager, compiled, and compiled with max-autotune. It works on the benchmark's own memory."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from tilemm.backends.cuda.graphs import Stream
from tilemm.bench.cases import Case
from tilemm.bench.device_arrays import DeviceArray
from tilemm.bench.timing import Contender

_MODES = {"torch.compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def cuda_torch() -> Any:
    """The torch module, if it is installed and can use the GPU."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def contenders(stream: Stream, case: Case, sets: Sequence[Sequence[DeviceArray]]) -> dict[str, Contender]:
    if not case.torch_peers or not (torch := cuda_torch()):
        return {}
    torch.backends.cuda.matmul.allow_tf32 = False
    on_stream = torch.cuda.ExternalStream(stream.handle, stream.device.index)
    tensors = [[_as_tensor(torch, array) for array in arrays] for arrays in sets]
    function = case.function.in_torch

    def capture(enqueue: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=on_stream):
            enqueue()
        return partial(run, graph.replay)

    def run(work: Callable[..., Any], *args: Any) -> None:
        with torch.cuda.stream(on_stream):
            work(*args)

    def contender(name: str) -> Contender:
        def own(*args: Any) -> Any:
            return function(torch, *args)

        own.__code__ = own.__code__.replace()  # Dynamo keeps what it compiles on the code object
        work = torch.compile(own, mode=_MODES[name], dynamic=False) if name in _MODES else own
        return Contender(lambda number: run(work, *tensors[number]), capture)

    if set(case.torch_peers) & set(_MODES):
        torch.compiler.reset()
    return {name: contender(name) for name in case.torch_peers}


def _as_tensor(torch: Any, array: DeviceArray) -> Any:
    interface = {"version": 2, "shape": (array.buffer.size,), "typestr": "|u1", "data": (array.address, False)}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{array.buffer.device.index}")
    return raw.view(getattr(torch, array.layout.dtype.name)).as_strided(array.layout.shape, array.layout.strides).detach()
