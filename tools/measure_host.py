"""Measures what a call costs on the host: warm, and at its first use. Needs a GPU and torch.

python tools/measure_host.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

import torch

import tilemm as tm
from tilemm.bench.timing import host_microseconds

FIRST_CALLS = {
    "relu(a @ b + bias), 4096x4096x4096": (lambda a, b, bias: tm.relu(a @ b.T + bias), 4096, 4096, 4096),
    "gelu(a @ b + bias), 8192x3072x768": (lambda a, b, bias: tm.gelu(a @ b.T + bias), 8192, 3072, 768),
}


def arrays(m: int, n: int, k: int) -> list[torch.Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), (n,))]


def warm_call() -> None:
    a, b, bias = arrays(64, 64, 64)
    fused = tm.fuse(lambda a, b, bias: tm.relu(a @ b + bias))
    calls = (lambda: fused(a, b, bias)), (lambda: torch.relu(torch.addmm(bias, a, b)))
    ours, eager = (host_microseconds(call, 2000, 9, torch.cuda.synchronize) for call in calls)
    print(f"warm relu(a @ b + bias): {ours:.1f} us, eager torch {eager:.1f} us, ratio {eager / ours:.2f}")


def first_call(name: str) -> None:
    function, *shape = FIRST_CALLS[name]
    args = arrays(*shape)
    torch.cuda.synchronize()
    start = time.perf_counter()
    tm.fuse(function)(*args)
    torch.cuda.synchronize()
    print(f"{time.perf_counter() - start:.2f} s")


def main() -> None:
    warm_call()
    for name in FIRST_CALLS:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"TILEMM_CACHE_DIR": folder}
            empty, full = (
                subprocess.check_output([sys.executable, __file__, name], env=environment, text=True).strip()
                for _ in range(2)
            )
        print(f"first {name}: {empty} with an empty cache, {full} with a full one")


if __name__ == "__main__":
    first_call(sys.argv[1]) if sys.argv[1:] else main()
