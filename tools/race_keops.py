"""Races the Gaussian kernel against pykeops, which must be installed. Needs a GPU.

python tools/race_keops.py docs/results/keops.json

KeOps waits for the device in each call, and so cannot be timed in a graph as a suite's peers are.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from pykeops.torch import LazyTensor

import tilemm as tm
from tilemm.backends.cuda.graphs import take_turns

POINTS, CHECKED_ROWS = 100_000, 64
Tensor = torch.Tensor


def by_differences(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    return torch.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v


def by_a_product(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    return torch.exp(2 * (x @ y.T) - (x * x).sum(-1)[:, None] - (y * y).sum(-1)) @ v


def in_keops(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    return (-((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)).exp() @ v


def checked_call(function: Callable[..., Tensor], width: int) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    x, y = torch.randn(2, POINTS, width, device="cuda") * width**-0.5
    v = torch.rand(POINTS, 1, device="cuda")
    exact = by_a_product(x[:CHECKED_ROWS].double(), y.double(), v.double())
    torch.testing.assert_close(function(x, y, v)[:CHECKED_ROWS].double(), exact, rtol=1e-4, atol=0)
    return partial(function, x, y, v)


def microseconds(call: Callable[[], Tensor]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def contenders() -> dict[int, dict[str, Callable[[], Tensor]]]:
    functions = {"pykeops": in_keops, "tilemm, by differences": tm.fuse(by_differences)}
    functions["tilemm, by a product"] = tm.fuse(by_a_product)
    return {width: {name: checked_call(one, width) for name, one in functions.items()} for width in (3, 64)}


def race(calls: dict[int, dict[str, Callable[[], Tensor]]], output: Path) -> None:
    times = {
        f"{POINTS:,} points of width {width}": take_turns(
            {name: partial(microseconds, call) for name, call in named.items()}, rounds=5, rest=0.02
        )
        for width, named in calls.items()
    }
    output.write_text(json.dumps({"version": 1, "microseconds": times}, indent=1) + "\n")
    print(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    race(contenders(), parser.parse_args().output)
