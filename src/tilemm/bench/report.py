"""Results as a table, and as versioned JSON."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from tilemm.bench.run import Row

FORMAT_VERSION = 1


def table(rows: Sequence[Row]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("function", "M x N x K", "type", "kernel"):
        made.add_column(title, no_wrap=True)
    for title in ("time, us", "TFLOP/s", "fastest peer", "its time", "ratio", "rel. error", "check"):
        made.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        case, time, peer = row.case, row.microseconds, row.fastest_peer
        made.add_row(
            case.function.name, case.shape, f"{case.dtype} {case.layout}", row.kernel.kernel,
            f"{time:.1f}" if time else "-", f"{case.flops / time / 1e6:.3g}" if time else "-",
            peer or "none", f"{row.peers[peer]:.1f}" if peer else "-", f"{row.ratio:.3f}" if row.ratio else "-",
            f"{row.accuracy.relative_error:.1e}", "right" if row.accuracy.right else "WRONG",
        )  # fmt: skip
    return made


def summary(rows: Sequence[Row]) -> str:
    ratios = [row.ratio for row in rows if row.ratio]
    meaning = "ratio = the peer's time / ours."
    if len(ratios) > 1:
        meaning += f" Geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}."
    memory = [
        f"{row.case.function.name} takes {row.extra_bytes / 1e6:.1f} MB beside its results, or "
        f"{row.extra_bytes / (row.case.m * row.case.n * row.case.dtype.size):.1%} of one product."
        for row in rows
        if row.extra_bytes is not None
    ]
    return "\n".join([meaning, *memory])


def write_json(path: Path, rows: Sequence[Row], machine: dict[str, Any]) -> None:
    entries = [
        {
            "function": row.case.function.name, "batch": row.case.batch, "batched_b": row.case.batched_b,
            "m": row.case.m, "n": row.case.n, "k": row.case.k, "dtype": row.case.dtype.name, "layout": row.case.layout,
            "kernel": row.kernel.kernel, "microseconds": row.microseconds, "peer_microseconds": row.peers,
            "products": row.case.products, "extra_bytes": row.extra_bytes,
            "right": row.accuracy.right, "relative_error": row.accuracy.relative_error if row.accuracy.right else None,
        }
        for row in rows
    ]  # fmt: skip
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(
            json.dumps({"version": FORMAT_VERSION, "machine": machine, "rows": entries}, indent=1) + "\n"
        )
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
