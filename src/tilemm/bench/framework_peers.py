"""torch and CuPy as peers, where they are installed. They work on the benchmark's own memory and stream."""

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
    if case.peers == ("CuPy",):
        return {"CuPy": _cupy_contender(stream, sets)} if importlib.util.find_spec("cupy") else {}
    if not (case.peers and case.function.in_torch and (torch := cuda_torch())):
        return {}
    function = partial(case.function.in_torch, torch)
    if case.peers == ("torch._int_mm",):
        function = torch._int_mm
    elif case.peers == ("torch._scaled_mm",):
        one = torch.ones((), device=f"cuda:{stream.device.index}")
        function = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16, use_fast_accum=False)
    tensors = [[as_tensor(array) for array in arrays] for arrays in sets]
    return {name: contender(stream, variant, tensors) for name, variant in variants(function, case.peers).items()}


def _cupy_contender(stream: Stream, sets: Sequence[Sequence[DeviceArray]]) -> Contender:
    """Its matmul cannot be captured in a graph."""
    import cupy

    def as_cupy(array: DeviceArray) -> Any:
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(array.address, array.buffer.size, array), 0)
        return cupy.ndarray(array.layout.shape, array.layout.dtype.numpy, memory, array.layout.byte_strides)

    arrays = [list(map(as_cupy, one)) for one in sets]

    def call(number: int) -> None:
        with cupy.cuda.ExternalStream(stream.handle):
            cupy.matmul(*arrays[number])

    return Contender(call, lambda enqueue: enqueue)


def variants(function: Callable[..., Any], names: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """The function as each of these peers runs it."""
    torch = cuda_torch()
    torch.backends.cuda.matmul.allow_tf32 = False
    if set(names) & set(_MODES):
        torch.compiler.reset()

    def variant(name: str) -> Any:
        def own(*args: Any) -> Any:
            return function(*args)

        own.__code__ = own.__code__.replace()  # Dynamo keeps what it compiles on the code object
        return torch.compile(own, mode=_MODES[name], dynamic=False) if name in _MODES else own

    return {name: variant(name) for name in names}


def contender(stream: Stream, function: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> Contender:
    """Runs a function of torch tensors on the benchmark's stream."""
    torch = cuda_torch()
    on_stream = torch.cuda.ExternalStream(stream.handle, stream.device.index)

    def run(work: Callable[..., Any], *args: Any) -> Any:
        with torch.cuda.stream(on_stream):
            return work(*args)

    def capture(enqueue: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=on_stream):
            enqueue()
        return partial(run, graph.replay)

    return Contender(lambda number: run(function, *sets[number]), capture)


def as_tensor(array: DeviceArray) -> Any:
    torch = cuda_torch()
    interface = {"version": 2, "shape": (array.buffer.size,), "typestr": "|u1", "data": (array.address, False)}
    device, layout = f"cuda:{array.buffer.device.index}", array.layout
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    return raw.view(getattr(torch, layout.dtype.name)).as_strided(layout.shape, layout.strides).detach()
