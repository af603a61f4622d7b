"""Makes many mixed calls from several threads and streams, checks each, and watches the memory. Needs torch.

python tools/soak.py --calls 120000 --json docs/results/soak.json

Operands are small whole numbers, so every result has one right answer. Each call takes other rows of them.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import tilemm as tm
from tilemm.backends.cuda import driver
from tilemm.bench.machine import describe_machine

ROUNDS, THREADS, SHIFTS = 10, 4, 16
ALLOWED_GROWTH = 8 << 20  # bytes, from the second round to the last
FUNCTIONS = [
    lambda a, b, v, s: a @ b,
    lambda a, b, v, s: torch.relu(a @ b + v) * s,
    lambda a, b, v, s: (a @ b - v).amax(dim=-1),
    lambda a, b, v, s: (a @ b * s + v).argmin(dim=-1),
    lambda a, b, v, s: torch.where((z := a @ b) > v, z, a[:, 1:] @ b[1:]),
]
# The operands' type, the precision, and the kernels that are asked for.
KINDS = [
    (torch.float16, "ieee", ["auto", "auto", "mma", "register", "shared", "naive"]),
    (torch.bfloat16, "ieee", ["auto"]),
    *((torch.float32, precision, ["auto"]) for precision in ("ieee", "split", "tf32")),
    *((dtype, "ieee", ["auto", "mma"]) for dtype in (torch.float64, torch.int8, torch.int32, torch.int64)),
    (torch.float8_e4m3fn, "ieee", ["auto"]),
]


class Job:
    def __init__(self, rng: random.Random, device: str) -> None:
        dtype, precision, kernels = rng.choice(KINDS)
        sizes = [2, 8, 33, 64, 200, 512, 1000] if device == "cuda" else [2, 8, 33]
        m, n, k = rng.choice([1, *sizes]), rng.choice(sizes), rng.choice([*sizes, 4 * sizes[-1]])
        function, kernel = rng.choice(FUNCTIONS), rng.choice(kernels) if device == "cuda" else "auto"
        self.name = f"function {FUNCTIONS.index(function)}, {m}x{n}x{k}, {dtype} {precision}, {kernel}"
        a, b, v = (torch.randint(-2, 3, shape, device=device).double() for shape in ((m + SHIFTS, k), (k, n), (n,)))
        self.exact = {scale: function(a, b, v, scale) for scale in (1, 2, 3)}
        a, b = (x.T.contiguous().to(dtype).T if rng.random() < 0.5 else x.to(dtype) for x in (a, b))
        self.m, self.args = m, (a, b, v.to(torch.int8))
        self.fused = tm.fuse(function, precision=precision, kernel=kernel)

    def wrong_elements(self, shift: int, scale: int) -> torch.Tensor:
        a, b, v = self.args
        got = self.fused(a[shift : shift + self.m], b, v, scale)
        return (got != self.exact[scale][shift : shift + self.m].to(got.dtype)).sum()


def memory(device: str) -> dict[str, int]:
    gc.collect()
    found = {"host": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")}
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        found["device"] = total - free
    return found


def soak(calls: int, job_count: int, device: str) -> dict[str, object]:
    rng = random.Random(0)
    torch.manual_seed(0)
    jobs = [Job(rng, device) for _ in range(job_count)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # every kernel is compiled before the memory is watched
        list(pool.map(lambda job: [job.wrong_elements(shift, 1) for shift in range(SHIFTS)], jobs))
    streams = [
        torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext() for _ in range(THREADS)
    ]
    each = -(-calls // (ROUNDS * THREADS))

    def work(seed: int) -> set[str]:
        own = random.Random(seed)
        with streams[seed % THREADS]:
            wrong = torch.zeros(len(jobs), dtype=torch.int64, device=device).unbind()
            for _ in range(each):
                number = own.randrange(len(jobs))
                wrong[number].add_(jobs[number].wrong_elements(own.randrange(SHIFTS), own.randint(1, 3)))
            return {job.name for job, count in zip(jobs, wrong, strict=True) if count}

    failed, used = set(), [memory(device)]
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, ROUNDS * THREADS, THREADS):
            failed.update(*pool.map(work, range(first, first + THREADS)))
            used.append(memory(device))
    growth = {place: used[-1][place] - used[2][place] for place in used[0]}
    return {"calls": each * ROUNDS * THREADS, "wrong": sorted(failed), "growth_bytes": growth, "bytes": used[1:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--jobs", type=int, default=150, help="how many different problems there are")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    found = soak(options.calls, options.jobs, options.device)
    print(f"{found['calls']} calls. Wrong: {found['wrong'] or 'none'}. Growth in bytes: {found['growth_bytes']}.")
    if options.json:
        machine = describe_machine(driver.device(0) if options.device == "cuda" else None)
        options.json.write_text(json.dumps({"machine": machine, **found}, indent=1) + "\n")
    sys.exit(bool(found["wrong"]) or max(found["growth_bytes"].values()) > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
