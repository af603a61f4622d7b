"""Results as text."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from rich.table import Table

from tilemm.bench.results import Row

_LEFT = ("function", "M x N x K", "type", "kernel", "peer")
_LONGEST_NAME = 40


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
        "check": "right" if row.right else "WRONG",
    }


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
    return "\n".join(
        lines + [f"{r.function} takes {r.extra_bytes / 1e6:.1f} MB beside its results." for r in rows if r.extra_bytes]
    )
