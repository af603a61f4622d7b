"""`tilemm bench`."""

import platform
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from tilemm import __version__
from tilemm.backends.cuda import driver, nvrtc
from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import cases, cublaslt, device_arrays, programs, report, run
from tilemm.cli.info import NO_CUBLASLT, package_version
from tilemm.errors import OptionError
from tilemm.plan.options import FAMILIES, Config
from tilemm.program.dtypes import resolve

Task = cases.Case | programs.Layer
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_SUITES: dict[str, Sequence[Task]] = {**cases.SUITES, "programs": programs.LAYERS}


def bench(
    suite: Annotated[str | None, typer.Option(help=f"Run a suite: {', '.join(_SUITES)}. It needs a GPU.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="MxNxK", help="The problem's sizes. It can repeat.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help=f"One of {', '.join(_FLOATS)}.", show_default="float16")] = None,
    layout: Annotated[
        str | None, typer.Option(help="A's and B's: N is row-major, T column-major.", show_default="NT")
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(help="A rung's name, or its number from 1 to 5. It can repeat.")
    ] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results to this file.")] = None,
) -> None:
    """Checks relu(a @ b), or a suite, against float64, and races it against the peers at hand."""
    on_gpu = driver.device_count() > 0
    chosen = (
        _suite(suite, on_gpu, bool(shape or dtype or layout))
        if suite
        else _problems(shape or [], dtype, layout, on_gpu)
    )
    if kernel:
        if not on_gpu:
            raise OptionError("--kernel chooses a GPU kernel, and no GPU was found. `tilemm info` tells why.")
        if suite == "programs":
            raise OptionError("The suite `programs` runs the planner's own choices. Leave out --kernel.")
        numbered = {str(number): name for number, name in enumerate(FAMILIES, start=1)}
        kernels = tuple(Config(numbered.get(name, name)) for name in kernel)
        chosen = [replace(case, kernels=kernels) for case in chosen if isinstance(case, cases.Case)]
    if json and not json.parent.is_dir():
        raise OptionError(f"--json names a file in {json.parent}, and there is no such folder.")

    console, progress = Console(markup=False, highlight=False, soft_wrap=True), Console(stderr=True)
    machine: dict[str, Any] = {
        "tilemm": __version__,
        "numpy": package_version("numpy"),
        "torch": package_version("torch"),
    }
    steps = track(chosen, "Checking and timing", console=progress, transient=True, disable=not progress.is_terminal)
    if on_gpu:
        device = driver.device(driver.current_device_index())
        machine |= {
            "device": device.target.name,
            "cuda": driver.version(),
            "nvrtc": nvrtc.version(),
            "cublaslt": cublaslt.version(),
        }
        console.print(f"On {device.target.name}." + f" {NO_CUBLASLT}" * (not cublaslt.library()))
        with device.current():
            stream = Stream(device)
            device_arrays.use_stream(stream)
            rows = [row for task in steps for row in _run_on_gpu(stream, task)]
    else:
        machine["device"] = f"CPU ({platform.machine()})"
        console.print("No GPU was found, so this runs on the CPU. `tilemm info` tells why.")
        rows = [row for case in steps if isinstance(case, cases.Case) for row in run.run_on_cpu(case)]

    Console(width=max(console.width, 160), markup=False).print(report.table(rows))
    console.print(report.summary(rows))
    if json:
        report.write_json(json, rows, machine)
    if not all(row.accuracy.right for row in rows):
        raise typer.Exit(1)


def _run_on_gpu(stream: Stream, task: Task) -> list[run.Row]:
    return programs.run_layer(stream, task) if isinstance(task, programs.Layer) else run.run_on_gpu(stream, task)


def _suite(name: str, on_gpu: bool, has_problem: bool) -> Sequence[Task]:
    if name not in _SUITES:
        raise OptionError(f"There is no suite {name!r}. The suites are {', '.join(_SUITES)}.")
    if has_problem:
        raise OptionError("A suite has its own shapes, types and layouts. Leave out --suite, or those options.")
    if not on_gpu:
        raise OptionError("The suites race GPU kernels, and no GPU was found. `tilemm info` tells why.")
    return _SUITES[name]


def _problems(shapes: list[str], dtype: str | None, layout: str | None, on_gpu: bool) -> list[cases.Case]:
    case = cases.DEFAULT if on_gpu else cases.DEFAULT_ON_CPU
    if dtype:
        if dtype not in _FLOATS:
            raise OptionError(f"--dtype is {dtype!r}. Use one of {', '.join(_FLOATS)}.")
        case = replace(case, dtype=resolve(dtype, "--dtype"))
    if layout:
        if not re.fullmatch("[NT]{2}", layout.upper()):
            raise OptionError(f"--layout is {layout!r}. Use NN, NT, TN or TT.")
        case = replace(case, layout=layout.upper())
    found = []
    for shape in shapes:
        if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", shape.lower())):
            raise OptionError(f"--shape is {shape!r}. Give three positive sizes, as in 4096x1024x768.")
        found.append(replace(case, m=int(sizes[1]), n=int(sizes[2]), k=int(sizes[3])))
    return found or [case]
