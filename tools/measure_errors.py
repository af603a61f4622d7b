"""Measures each float type's error on a GPU, beside cuBLAS's. Needs torch.

python tools/measure_errors.py docs/results/errors.json
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch

import tilemm as tm
from tilemm.backends.cuda import driver
from tilemm.bench.machine import describe_machine

SIZE, DEPTHS = 2048, (4096, 32768)
DATA = {"normal": torch.randn, "uniform": torch.rand, "log-normal": lambda *args, **kw: torch.randn(*args, **kw).exp()}
TYPES = {
    "float32": (torch.float32, "ieee"),
    "float32 split": (torch.float32, "split"),
    "float32 tf32": (torch.float32, "tf32"),
    "float16": (torch.float16, "ieee"),
    "bfloat16": (torch.bfloat16, "ieee"),
    "float8_e4m3fn": (torch.float8_e4m3fn, "ieee"),
}


def by_cublas(a: torch.Tensor, b: torch.Tensor, precision: str) -> torch.Tensor:
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    if a.dtype.itemsize == 1:
        one = torch.ones((), device="cuda")
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=False)
    return torch.mm(a, b, out_dtype=torch.float32)


def errors(dtype: torch.dtype, precision: str, data: str, depth: int) -> dict[str, float]:
    """Relative, in the Frobenius norm, of a float32 result against the float64 product of the same operands."""
    torch.manual_seed(0)
    a, b = DATA[data](2, SIZE, depth, device="cuda").clamp(max=448).to(dtype)
    exact = a.double() @ b.double().T
    results = {
        "tilemm": tm.matmul(a, b.T, precision=precision, out_dtype="float32"),
        "cuBLAS": by_cublas(a, b.T, precision),
    }
    return {name: float((result - exact).norm() / exact.norm()) for name, result in results.items()}


if __name__ == "__main__":
    found = {
        name: {f"{data}, K = {depth}": errors(*kind, data, depth) for data in DATA for depth in DEPTHS}
        for name, kind in TYPES.items()
    }
    text = json.dumps({"machine": describe_machine(driver.device(0)), "errors": found}, indent=1)
    Path(sys.argv[1]).write_text(f"{text}\n")
