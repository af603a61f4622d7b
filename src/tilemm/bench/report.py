"""Results as text."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from rich.table import Table

from tilemm.bench.results import OURS, Row

_LEFT = ("function", "M x N x K", "type", "kernel", "peer")
_LONGEST_NAME, _LONGEST_KERNEL = 40, 80


def duration(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 10_000 else f"{microseconds / 1000:.1f} ms"


def rate(teraflops: float) -> str:
    return f"{teraflops:.1f} TFLOP/s" if teraflops >= 10 else f"{1000 * teraflops:.1f} GFLOP/s"


def _cells(row: Row) -> dict[str, str | None]:
    peer, errors = row.fastest_peer, {"max error": row.largest_relative_error, "mean error": row.mean_relative_error}
    return {
        "function": row.function if len(row.function) <= _LONGEST_NAME else f"{row.function[: _LONGEST_NAME - 3]}...",
        "M x N x K": row.shape,
        "type": row.types,
        "kernel": row.kernel,
        "time": duration(row.microseconds) if row.microseconds else None,
        "speed": rate(row.teraflops) if row.teraflops else None,
        "peer": peer,
        "its time": duration(row.peer_microseconds[peer]) if peer else None,
        "ratio": f"{row.ratio:.3f}" if row.ratio else None,
        **{title: None if error is None else f"{error:.1e}" for title, error in errors.items()},
        "check": _verdict(row),
    }


def _verdict(row: Row) -> str:
    if row.right:
        return "right"
    return "FAILED" if row.runs else "WRONG"  # a workload's own lines give the cause


def contenders(row: Row) -> str:
    """A workload's row in full: a line for each contender, and for each kernel that was profiled."""
    lines = [f"{row.function}, {row.shape}"]
    for name, run in row.runs.items():
        time = row.microseconds if name == OURS else row.peer_microseconds.get(name)
        facts = [
            run.failure,
            duration(time) if time else None,
            None if run.peak_bytes is None else f"{run.peak_bytes / 2**20:,.0f} MiB above the inputs",
            None if run.relative_error is None else f"error {run.relative_error:.1e}",
            None if run.first_call_seconds is None else f"first call {run.first_call_seconds:.1f} s",
        ]
        lines.append(f"  {name}: {', '.join(filter(None, facts))}")
        lines += [f"  {microseconds:10.1f} us  {kernel[:_LONGEST_KERNEL]}" for kernel, microseconds in run.kernels]
    return "\n".join(lines)


def table(rows: Sequence[Row]) -> Table:
    """A column in which no row has anything is left out."""
    cells = list(map(_cells, rows))
    titles = [title for title in cells[0] if any(row[title] for row in cells)]
    made = Table(box=None, pad_edge=False)
    for title in titles:
        made.add_column(title, justify="left" if title in _LEFT else "right", no_wrap=True)
    for row, shown in zip(rows, cells, strict=True):
        made.add_row(*(shown[title] or "-" for title in titles), style=None if row.right else "bold red")
    return made


def summary(rows: Sequence[Row]) -> str:
    lines = []
    if ratios := [row.ratio for row in rows if row.ratio]:
        lines.append("ratio = the fastest peer's time / the row's.")
        if len(ratios) > 1 and len({row.kernel for row in rows}) == 1:
            lines[0] += f" Geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}."
    if any(row.mean_relative_error is not None for row in rows):
        lines.append("Errors are relative to float64, on non-negative data.")
    lines += [f"{r.function} takes {r.extra_bytes / 1e6:.1f} MB beside its results." for r in rows if r.extra_bytes]
    return "\n".join(lines)
