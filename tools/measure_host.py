"""Measures what a call costs on the host: warm, and at its first use. Needs a GPU and torch.

python tools/measure_host.py docs/results/host.json
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tilemm as tm
from tilemm.backends.cuda import driver
from tilemm.bench.machine import describe_machine
from tilemm.bench.timing import host_microseconds

FIRST_CALLS = {
    "relu(a @ b + bias), 4096x4096x4096": (lambda a, b, bias: tm.relu(a @ b.T + bias), 4096, 4096, 4096),
    "gelu(a @ b + bias), 8192x3072x768": (lambda a, b, bias: tm.gelu(a @ b.T + bias), 8192, 3072, 768),
}


def arrays(m: int, n: int, k: int) -> list[torch.Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), (n,))]


def warm_call() -> dict[str, float]:
    a, b, bias = arrays(64, 64, 64)
    fused = tm.fuse(lambda a, b, bias: tm.relu(a @ b + bias))
    calls = (lambda: fused(a, b, bias)), (lambda: torch.relu(torch.addmm(bias, a, b)))
    ours, eager = (host_microseconds(call, 2000, 9, torch.cuda.synchronize) for call in calls)
    return {"tilemm": ours, "eager torch": eager}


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
        "warm_microseconds": warm_call(),
        "first_seconds": {name: in_new_processes(name) for name in FIRST_CALLS},
    }
    output.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    first_call(sys.argv[1]) if sys.argv[1] in FIRST_CALLS else main(Path(sys.argv[1]))
