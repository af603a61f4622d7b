"""Times a layer under `jax.jit` against a direct call of it. Needs a GPU, torch and JAX, and takes about 20 seconds.

python tools/measure_jax.py
"""

from __future__ import annotations

import json
import os
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch
from measure_models import WHERE, Race

import tilemm as tm
import tilemm.jax

# For each number of layers in a call, those in a burst. Its first dispatch and last wait weigh less in a long one.
BURSTS = {8: (192,), 32: (192, 576)}
dense = tm.fuse(lambda x, w, bias: tm.gelu(x @ w.T + bias))


def layers(x: object, weights: list[object], bias: object) -> list[object]:
    return [dense(x, w, bias) for w in weights]


def wait(results: object) -> None:
    jax.block_until_ready(results)
    torch.cuda.synchronize()


def measure(count: int) -> dict[str, dict[str, float]]:
    """Microseconds for one layer at 8192x3072x768, of `count` in a call."""
    weights = [torch.randn(3072, 768, **WHERE) / 28 for _ in range(count)]
    args = torch.randn(8192, 768, **WHERE), weights, torch.randn(3072, **WHERE)
    in_jax = jax.tree.map(jax.dlpack.from_dlpack, args)
    jitted = {
        "in jax.jit": jax.jit(layers),
        "with no command buffers": jax.jit(layers, compiler_options={"xla_gpu_enable_command_buffer": ""}),
        "exported": jax.jit(tilemm.jax.export(jax.jit(layers))(*in_jax).call),
    }
    calls = {"directly": partial(layers, *args)} | {name: partial(call, *in_jax) for name, call in jitted.items()}
    return {
        f"of {count} in a call, in bursts of {burst}": Race(calls, burst // count, count, wait).run()
        for burst in BURSTS[count]
    }


if __name__ == "__main__":
    for count in BURSTS:
        for name, times in measure(count).items():
            ratios = {way: f"{time:.1f} us, {time / times['directly']:.3f}x" for way, time in times.items()}
            print(name, json.dumps(ratios, indent=1), flush=True)
