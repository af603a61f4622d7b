"""Times a layer under `torch.compile` and `jax.jit` against a direct call of it. Needs a GPU, torch and JAX.

python tools/measure_compilers.py docs/results/compilers.json
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch

import tilemm as tm
import tilemm.jax
from tilemm.backends.cuda import driver
from tilemm.backends.cuda.graphs import take_turns
from tilemm.bench.machine import describe_machine
from tilemm.bench.timing import host_microseconds

WHERE = {"device": "cuda", "dtype": torch.bfloat16}
LAYERS_IN_A_CALL, LAYERS_IN_A_BURST = (8, 32), 192
LONG_BURST = 768  # JAX takes about a millisecond to start and to end a burst


def several(layer: Callable[..., object]) -> Callable[..., object]:
    return lambda x, weights, bias: [layer(x, w, bias) for w in weights]


def burst(call: Callable[[], object], calls: int) -> None:
    for _ in range(calls - 1):
        call()
    jax.block_until_ready(call())
    torch.cuda.synchronize()


def measure(count: int, length: int) -> dict[str, float]:
    """Microseconds of wall time for one layer at 8192x3072x768, of `count` in a call and `length` in a burst."""
    ours = several(tm.fuse(lambda x, w, bias: tm.gelu(x @ w.T + bias)))
    own = several(lambda x, w, bias: jax.nn.gelu(x @ w.T + bias, approximate=False))
    weights = [torch.randn(3072, 768, **WHERE) / 28 for _ in range(count)]
    args = torch.randn(8192, 768, **WHERE), weights, torch.randn(3072, **WHERE)
    in_jax = jax.tree.map(jax.dlpack.from_dlpack, args)
    calls = {
        "directly": partial(ours, *args),
        "in torch.compile": partial(torch.compile(ours, fullgraph=True), *args),
        "in jax.jit": partial(jax.jit(ours), *in_jax),
        "exported": partial(jax.jit(tilemm.jax.export(jax.jit(ours))(*in_jax).call), *in_jax),
        "XLA's own": partial(jax.jit(own), *in_jax),
    }
    bursts = {name: partial(burst, call, length // count) for name, call in calls.items()}
    timers = {name: partial(host_microseconds, one, 1, 1) for name, one in bursts.items()}
    return {name: time / length for name, time in take_turns(timers, 9, 0.05).items()}


if __name__ == "__main__":
    found = {f"a layer, of {count} in a call": measure(count, LAYERS_IN_A_BURST) for count in LAYERS_IN_A_CALL}
    found[f"of 8, in bursts of {LONG_BURST}"] = measure(8, LONG_BURST)
    text = json.dumps({"machine": describe_machine(driver.device(0)), "microseconds": found}, indent=1)
    Path(sys.argv[1]).write_text(f"{text}\n")
