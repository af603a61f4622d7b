"""Draws the docs' tables and the README's chart from docs/results. A test fails if a table is out of date.

python tools/write_figures.py

A table stands between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from tilemm.bench import plots
from tilemm.bench.results import OURS, Results, Row
from tilemm.bench.workloads import SUITES as WORKLOAD_SUITES

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results"
KINDS_OF_SHAPE = {"small": "under 10 us", "skinny": "M up to 256", "middling": "the rest", "large": "over 100 us"}
_BEHIND = 0.95
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def rows_of(suite: str) -> list[Row]:
    return Results.read(RESULTS / f"{suite}.json").rows


def stored(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others numbers."""
    rule = ["---" if number < labels else "--:" for number in range(len(titles))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, rule, *rows))


def time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.{1 if microseconds < 1000 else 0}f}"


def mean_ratio(rows: Sequence[Row]) -> float:
    return statistics.geometric_mean(row.ratio for row in rows)


def suite_table(suite: str, with_mean: bool = False) -> str:
    rows = rows_of(suite)
    labels = {"Function": "function", "Shape": "shape", "Type": "types"}
    labels = {title: name for title, name in labels.items() if len({getattr(row, name) for row in rows}) > 1}
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peer_microseconds))
    with_memory = any(row.extra_bytes for row in rows)
    lines = [
        [
            *(getattr(row, name) for name in labels.values()),
            *map(time, (row.microseconds, *map(row.peer_microseconds.get, peers))),
            f"{row.ratio:.3f}",
            *([f"{row.extra_bytes / 1e6:.1f}"] if with_memory else []),
        ]
        for row in rows
    ]
    text = table([*labels, "tilemm", *peers, "Ratio", *(["Memory, MB"] if with_memory else [])], lines, len(labels))
    lowest = min(row.ratio for row in rows)
    return text + (f"\n\nGeometric mean **{mean_ratio(rows):.3f}**, lowest {lowest:.3f}." if with_mean else "")


def workloads(suite: str) -> str:
    """Each contender's time, with its peak memory in MiB."""

    def cell(row: Row, name: str) -> str:
        if not (run := row.runs.get(name)) or run.failure:
            return run.failure if run else ""
        microseconds = row.microseconds if name == OURS else row.peer_microseconds[name]
        return f"{time(microseconds)} ({run.peak_bytes / 2**20:,.0f})"

    rows = rows_of(suite)
    names = list(dict.fromkeys(name for row in rows for name in row.runs))
    lines = (
        [row.function, row.shape, *(cell(row, name) for name in names), f"{row.ratio:.3f}" if row.ratio else ""]
        for row in rows
    )
    return table(["Function", "Shape", *names, "Ratio"], lines, labels=2)


def ladder() -> str:
    cells: dict[str, dict[str, str]] = {}
    for row in rows_of("ladder"):
        cells.setdefault(f"{row.shape} {row.dtype}", {})[row.kernel] = f"{row.teraflops:.3g}"
    kernels = list(next(iter(cells.values())))
    titles = ["TFLOP/s", *(f"{number} {kernel}" for number, kernel in enumerate(kernels))]
    return table(titles, ([problem, *(found.get(k, "") for k in kernels)] for problem, found in cells.items()))


def host() -> str:
    found = stored("host")
    warm = []
    for name, times in found["warm_microseconds"].items():
        (_, ours), (peer, theirs) = times.items()
        warm.append(
            (f"{name} at 64x64x64", f"{ours:.1f} us", f"{peer} {theirs:.1f} us: a ratio of {theirs / ours:.2f}")
        )
    first = (
        (
            "the first `{}` at {}".format(*name.rsplit(", ", 1)),
            f"{seconds['empty']:.2f} s",
            f"{seconds['full']:.2f} s with a full disk cache",
        )
        for name, seconds in found["first_seconds"].items()
    )
    new = (
        ("`{}` with a new M, up to {}".format(*name.rsplit(", ", 1)), f"{milliseconds:.1f} ms", "")
        for name, milliseconds in found.get("new_shape_milliseconds", {}).items()
    )
    return table(["What", "tilemm", "Beside it"], [*warm, *new, *first], labels=3)


def contenders(name: str) -> str:
    found = stored(name)["microseconds"]
    return table(["", *next(iter(found.values()))], ([row, *map(time, t.values())] for row, t in found.items()))


def planner() -> str:
    def cells(card: str, name: str) -> list[str]:
        losses = list(stored(name).values())
        return [card, str(len(losses)), f"{statistics.mean(losses):.1%}", f"{max(losses):.0%}"]

    titles = ["Card", "Other random problems", "Its choice is behind the best schedule by", "At worst"]
    return table(titles, [cells("H100", "planner"), cells("H200", "planner_h200")])


def errors() -> str:
    found = stored("errors")["errors"]
    lines = (
        [name, *(f"{e['tilemm']:.1e} ({e['cuBLAS']:.1e})" for e in by_data.values())] for name, by_data in found.items()
    )
    return table(["Operands", *next(iter(found.values()))], lines)


def soak() -> str:
    found = stored("soak")
    card, wrong = found["machine"]["device"].split()[1], "some" if found["wrong"] else "no"
    host_growth, device_growth = (found["growth_bytes"][place] for place in ("host", "device"))
    return (
        f"On an {card}, a soak of {found['calls']:,} calls gave {wrong} wrong results. "
        f"Over the last four fifths of them, host\nmemory grew by {host_growth:,} bytes and device memory by "
        f"{device_growth:,}."
    )


def perplexity() -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        options = ", ".join(f"`{name}={tuple(x) if isinstance(x, list) else x}`" for name, x in row["options"].items())
        return [row["format"], options, f"{row['bits']:.2f}", f"{row['perplexity']:.2f}"]

    return table(["Format", "Options", "Bits", "Perplexity"], map(cells, stored("perplexity")["rows"]), labels=2)


def whole_models() -> list[Row]:
    return [row for row in rows_of("models") if not row.function.startswith("decoding")]


def by_kind(suite: str) -> dict[str, list[Row]]:
    """One mean would hide that the small ones make most of it."""

    def kind(row: Row) -> str:
        m = int(row.shape.rpartition(" of ")[2].partition("x")[0])
        if row.microseconds < 10:
            return "small"
        return "skinny" if m <= 256 else "large" if row.microseconds > 100 else "middling"

    return {name: [row for row in rows_of(suite) if kind(row) == name] for name in KINDS_OF_SHAPE}


def summary(name: str, rows: Sequence[Row]) -> list[str]:
    ratios = [row.ratio for row in rows]
    return [
        name,
        str(len(rows)),
        f"{mean_ratio(rows):.3f}",
        f"{min(ratios):.3f}",
        str(sum(r < _BEHIND for r in ratios)),
    ]


def kinds_of_shape(suite: str) -> str:
    rows = rows_of(suite)
    kinds = {f"{kind}: {KINDS_OF_SHAPE[kind]}": own for kind, own in by_kind(suite).items()}
    kinds |= {"of those, over 400 us": [row for row in rows if row.microseconds > 400], "all": rows}
    return table(["Shapes", "Rows", "Geometric mean", "Lowest", f"Under {_BEHIND}"], starmap(summary, kinds.items()))


def tenfold() -> str:
    rows = (row for path in sorted(RESULTS.glob("tenfold/*.json")) for row in Results.read(path).rows)
    lines = (
        [
            row.function,
            row.shape,
            time(row.microseconds),
            f"{row.teraflops:.0f}",
            f"{row.runs[OURS].peak_bytes >> 20:,}",
        ]
        for row in rows
    )
    return table(["Function", "Shape", "tilemm", "TFLOP/s", "Peak memory, MiB"], lines, labels=2)


def readme_headlines() -> str:
    plain = {kind: mean_ratio(rows) for kind, rows in by_kind("sweep").items()}
    return (
        f"On an H100, as geometric means, unchanged models run at **{mean_ratio(whole_models()):.2f}x** "
        f"torch.compile's speed, and fused epilogues at **{mean_ratio(rows_of('fused')):.2f}x**\nthat of the fastest "
        f"of cuBLASLt, torch and torch.compile. Random 16-bit products run at **{plain['large']:.2f}x** cuBLAS's speed "
        f"when large,\n**{plain['middling']:.2f}x** when middling, **{plain['skinny']:.2f}x** when skinny "
        f"and **{plain['small']:.2f}x** when small.\nfloat32 with "
        f'`precision="split"` runs at **{headlines()["float32 split"][0]:.1f}x** SGEMM\'s, and is more accurate.'
    )


def headlines() -> dict[str, tuple[float, str]]:
    types = {row.types.rpartition(" ")[0]: row for row in rows_of("types")}
    layers = {row.function: row for row in rows_of("programs")}
    found = {
        f"{len(whole_models())} steps of whole models": (mean_ratio(whole_models()), "torch.compile"),
        "layers of experts": (mean_ratio([r for r in rows_of("experts") if "layer" in r.function]), "torch.compile"),
        **{f"{kind} 16-bit products": (mean_ratio(rows), "cuBLAS") for kind, rows in by_kind("sweep").items()},
        f"{len(rows_of('fused'))} fused epilogues": (mean_ratio(rows_of("fused")), "the fastest peer"),
        "odd pitches": (mean_ratio(rows_of("unaligned")), "torch.compile"),
    }
    for name in ("SwiGLU", "MLP, forward and backward", "logsumexp", "nearest centre"):
        found[name] = layers[name].ratio, "torch.compile"
    for name, row in types.items():
        found[name] = row.ratio, row.fastest_peer.removesuffix("Lt")
    return found


FIGURES: dict[str, Callable[[], str]] = {
    **{suite: partial(suite_table, suite, with_mean=True) for suite in ("unaligned", "fused")},
    **{suite: partial(suite_table, suite) for suite in ("plain", "programs", "types", "float32", "types_cpu")},
    **{suite: partial(workloads, suite) for suite in WORKLOAD_SUITES},
    **{figure.__name__: figure for figure in (ladder, host, planner, errors, soak, perplexity, tenfold)},
    **{name: partial(contenders, name) for name in ("compilers", "keops")},
    **{f"{suite}_by_kind": partial(kinds_of_shape, suite) for suite in ("sweep", "plain", "plain_h200")},
    "headlines": readme_headlines,
}


def with_current_figures(text: str) -> str:
    marked = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: f"{found[1]}\n{FIGURES[found[2]]()}\n\n{found[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_figures(page.read_text()))
    ladder_results = Results.read(RESULTS / "ladder.json")
    title = f"tilemm on an {ladder_results.machine['device']}"
    (ROOT / "docs/speed.png").write_bytes(plots.ratios(headlines(), title, "png"))
    (ROOT / "docs/sweep.png").write_bytes(plots.picture(Results.read(RESULTS / "sweep.json"), "png"))
    (ROOT / "docs/ladder.png").write_bytes(plots.picture(ladder_results, "png"))
