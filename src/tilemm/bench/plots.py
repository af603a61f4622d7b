"""Results as pictures."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Mapping, Sequence
from typing import Any

from tilemm.bench.results import Results, Row
from tilemm.errors import OptionError

FORMATS = ("png", "svg", "pdf")
_AHEAD, _BEHIND = "#2a7ab0", "#d9822b"
_MOST_BARS, _NAMED_LOSERS = 50, 3


def require_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise OptionError("--plot needs matplotlib. Install it, or tilemm's extra `bench`.")


def picture(results: Results, file_format: str) -> bytes:
    """Ratios for a suite, and otherwise speed against size."""
    rows = [row for row in results.rows if row.microseconds]
    if results.suite in (None, "ladder") or not any(row.ratio for row in rows):
        return speeds(rows, results.machine["device"], file_format)
    title = f"Suite `{results.suite}` on {results.machine['device']}"
    if len(rows) > _MOST_BARS:
        return scattered_ratios([row for row in rows if row.ratio], title, file_format)
    varied = [part for part in ("function", "types", "shape", "kernel") if len({getattr(r, part) for r in rows}) > 1]
    bars = {", ".join(getattr(row, part) for part in varied or ["shape"]): row for row in rows if row.ratio}
    return ratios({name: (row.ratio or 0, row.fastest_peer or "") for name, row in bars.items()}, title, file_format)


def ratios(bars: Mapping[str, tuple[float, str]], title: str, file_format: str) -> bytes:
    """`bars` has each one's ratio and peer."""
    axes = _axes(9, 1.3 + 0.3 * len(bars))
    values = [ratio for ratio, _ in bars.values()]
    drawn = axes.barh(list(bars), values, color=list(map(_colour, values)), height=0.7)
    labels = [f"{ratio:.2f}x {peer}" for ratio, peer in bars.values()]
    axes.bar_label(drawn, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, zorder=1.5)
    axes.set(xlim=(0, 1.35 * max(*values, 1)), ylim=(len(bars) - 0.4, -0.6), title=title)
    axes.set_xlabel("the peer's time over tilemm's: right of the line, tilemm is faster")
    return _saved(axes, file_format)


def scattered_ratios(rows: Sequence[Row], title: str, file_format: str) -> bytes:
    """A point for each row, with the slowest ones named."""
    axes = _axes(9, 5)
    points = sorted((row.ratio or 0, row.microseconds or 0, f"{row.shape} {row.layout}") for row in rows)
    values, times, _ = zip(*points, strict=True)
    axes.scatter(times, values, s=14, c=list(map(_colour, values)))
    for ratio, time, name in points[:_NAMED_LOSERS]:
        axes.annotate(name, (time, ratio), (4, -3), textcoords="offset points", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="tilemm's microseconds", ylabel="the peer's time over tilemm's", title=title)
    return _saved(axes, file_format)


def speeds(rows: Sequence[Row], device: str, file_format: str) -> bytes:
    axes = _axes(9, 5)
    lines: dict[str, dict[float, float]] = {}
    several = len({row.types for row in rows}) > 1
    for row in rows:
        size = (row.flops / 2) ** (1 / 3)
        for name, time in (row.peer_microseconds | {row.kernel: row.microseconds or 0}).items():
            points = lines.setdefault(f"{name}, {row.dtype}" if several else name, {})
            points[size] = row.flops / time / 1e6
    for name, points in lines.items():
        is_ours = any(name.startswith(row.kernel) and row.kernel not in row.peer_microseconds for row in rows)
        style = ("o-" if is_ours else "x--") if len(points) > 1 else ("D" if is_ours else "x")
        axes.plot(*zip(*sorted(points.items()), strict=True), style, label=name)
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="size: the cube root of M x N x K", ylabel="TFLOP/s", title=f"On {device}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    if lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _saved(axes, file_format)


def _colour(ratio: float) -> str:
    return _AHEAD if round(ratio, 2) >= 1 else _BEHIND


def _axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _saved(axes: Any, file_format: str) -> bytes:
    axes.figure.savefig(data := io.BytesIO(), format=file_format, dpi=110)
    return data.getvalue()
