"""Measures what a call costs on the host: warm, at a new shape, and at first. Needs a GPU and torch.

python tools/measure_host.py docs/results/host.json
python tools/measure_host.py eager   # prints only those warm calls, in a few seconds. So do `compiled`, `shapes`.
"""

from __future__ import annotations

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import tilemm as tm
from tilemm.backends.cuda import driver
from tilemm.bench.machine import describe_machine
from tilemm.bench.timing import host_microseconds

Times = dict[str, dict[str, float]]  # for each kind of call, tilemm's microseconds and then its peer's
CALLS, CHAIN, NEW_SHAPES = 2000, 16, 300
FIRST_CALLS = {
    "relu(a @ b + bias), 4096x4096x4096": (lambda a, b, bias: tm.relu(a @ b.T + bias), 4096, 4096, 4096),
    "gelu(a @ b + bias), 8192x3072x768": (lambda a, b, bias: tm.gelu(a @ b.T + bias), 8192, 3072, 768),
}


def arrays(m: int, n: int, k: int) -> list[torch.Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), (n,))]


def microseconds(call: Callable[[], object], calls: int) -> float:
    return host_microseconds(call, calls, 9, torch.cuda.synchronize)


def eager_calls() -> Times:
    a, b, bias = arrays(64, 64, 64)
    fused, trained = tm.fuse(lambda a, b, bias: tm.relu(a @ b + bias)), b.clone().requires_grad_()
    pairs = {
        "a warm `relu(a @ b + bias)`": (lambda: fused(a, b, bias), lambda: torch.relu(torch.addmm(bias, a, b))),
        "a warm `tm.matmul`": (lambda: tm.matmul(a, b), lambda: torch.mm(a, b)),
        "a warm `relu(a @ b + bias)` that autograd records": (
            lambda: fused(a, trained, bias),
            lambda: torch.relu(torch.addmm(bias, a, trained)),
        ),
    }
    return {
        name: {"tilemm": microseconds(ours, CALLS), "eager torch": microseconds(theirs, CALLS)}
        for name, (ours, theirs) in pairs.items()
    }


def inside_a_graph(product: Callable[..., torch.Tensor]) -> float:
    """What one more product adds to a compiled graph, so that entering the graph is left out."""
    a, b, _ = arrays(64, 64, 64)

    def chain(length: int) -> float:
        def products(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            for _ in range(length):
                a = product(a, b)
            return a

        torch.compiler.reset()
        compiled = torch.compile(products, fullgraph=True)
        return microseconds(lambda: compiled(a, b), CALLS // CHAIN)

    return (chain(1 + CHAIN) - chain(1)) / CHAIN


def compiled_calls() -> Times:
    times = {"tilemm": inside_a_graph(tm.matmul), "Inductor's call of cuBLAS": inside_a_graph(torch.mm)}
    return {"`tm.matmul` inside a compiled graph": times}


def new_shapes() -> dict[str, float]:
    """The median milliseconds of a call with an M that is new. Few of them need a kernel that is new too."""
    found = {}
    for name, (function, rows, *others) in FIRST_CALLS.items():
        fused, (a, b, bias), times = tm.fuse(function), arrays(rows, *others), []
        for m in random.Random(0).sample(range(1, rows + 1), NEW_SHAPES):
            part = a[:m]
            start = time.perf_counter()
            fused(part, b, bias)
            times.append(time.perf_counter() - start)
        found[name] = 1e3 * statistics.median(times)
    return found


def first_call(name: str) -> None:
    function, *shape = FIRST_CALLS[name]
    args = arrays(*shape)
    torch.cuda.synchronize()
    start = time.perf_counter()
    tm.fuse(function)(*args)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)


def in_new_processes(name: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TILEMM_CACHE_DIR": folder}
        command = [sys.executable, __file__, name]
        return {cache: float(subprocess.check_output(command, env=environment)) for cache in ("empty", "full")}


def main(output: Path) -> None:
    found = {
        "machine": describe_machine(driver.device(0)),
        "warm_microseconds": eager_calls() | compiled_calls(),
        "new_shape_milliseconds": new_shapes(),
        "first_seconds": {name: in_new_processes(name) for name in FIRST_CALLS},
    }
    output.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    if (argument := sys.argv[1]) in FIRST_CALLS:
        first_call(argument)
    elif part := {"eager": eager_calls, "compiled": compiled_calls, "shapes": new_shapes}.get(argument):
        print(json.dumps(part(), indent=1))
    else:
        main(Path(argument))
