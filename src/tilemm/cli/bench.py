"""`tilemm bench`."""

import importlib.util
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer
from rich.console import Console
from rich.progress import track

from tilemm.backends.cuda.graphs import Stream
from tilemm.bench import cublaslt, device_arrays, framework_peers, plots, programs, report, suites, workloads
from tilemm.bench.cases import VENDOR, Case
from tilemm.bench.machine import describe_machine
from tilemm.bench.on_gpu import run_on_gpu
from tilemm.bench.on_host import run_on_host
from tilemm.bench.results import Results, Row
from tilemm.cli import arguments, files
from tilemm.cli.info import NO_CUBLASLT
from tilemm.errors import OptionError
from tilemm.ir.dtypes import FLOAT16
from tilemm.runtime.placement import cuda_device
from tilemm.testing import plain

Task = Case | programs.Layer
_SUITES = (*suites.SUITES, "programs", *workloads.SUITES)
_DEFAULT_SIZES = {"cuda": 4096, "cpu": 512, "emulator": 256}  # the last two are also the largest in a suite
_WIDE_ENOUGH = 200  # a wrapped table is harder to read than a long line


def bench(
    expression: Annotated[
        str | None, typer.Argument(metavar="[EXPR]", help="Of a and b. By default 'relu(a @ b)'.", show_default=False)
    ] = None,
    shape: arguments.Shapes = None,
    dtype: arguments.DTypeName = None,
    layout: arguments.LayoutName = None,
    inputs: arguments.Inputs = None,
    kernel: arguments.KernelNames = None,
    tile: arguments.Tile = None,
    precision: arguments.Precision = None,
    device: arguments.DeviceName = None,
    suite: Annotated[str | None, typer.Option(metavar="NAME", help=f"Run a suite: {', '.join(_SUITES)}.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Draw other shapes for the suite sweep.")] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|NUMBER", help="Of a suite of workloads, run only this row. It repeats."),
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Race a workload only against this peer, or none. It repeats."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also show the time of each kernel of a workload.")
    ] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw them, as .png, .svg or .pdf.")] = None,
) -> None:
    """Checks and times an expression or a suite. The check is against float64, and the race against the peers."""
    place = arguments.device_of(device)
    kind, _, number = place.partition(":")
    asked = arguments.CaseOptions(expression, shape, dtype, layout, inputs, precision)
    _check_suite(asked, suite, pins_kernels=bool(kernel) or tile is not None)
    if seed is not None and suite != "sweep":
        raise OptionError("--seed draws the shapes of the suite `sweep`. Add --suite sweep, or leave it out.")
    if suite in workloads.SUITES:
        _check_outputs(json, plot, kind)
        return _run_workloads(suite, place, tuple(row or ()), tuple(peer or ()), profile, json, plot)
    if row or peer or profile:
        raise OptionError(f"--row, --peer and --profile go with --suite {' or '.join(workloads.SUITES)}.")
    tasks = _tasks(asked, suite, seed, kind)
    if kernel or tile is not None:
        tasks = [replace(task, kernels=arguments.kernels_of(kernel, tile)) for task in tasks if isinstance(task, Case)]
    cases = [task for task in tasks if isinstance(task, Case)]
    for case in cases:
        if unchecked := case.function.expression.functions - plain.FUNCTIONS.keys():
            raise OptionError(f"bench has no reference for {min(unchecked)}. Use `tilemm run` or `tilemm explain`.")
        arguments.check_kernels_can_run(case.kernels, place)
        if kind == "emulator" and kernel and VENDOR in case.kernels:
            raise OptionError("Kernel 0 is the vendor's library, which the emulator cannot run. Leave it out.")
    _check_outputs(json, plot, kind)

    console = _console()
    if kind == "cuda":
        gpu = cuda_device(number)
        machine = describe_machine(gpu)
        console.print(f"On {gpu.target.name}." if cublaslt.library() else f"On {gpu.target.name}. {NO_CUBLASLT}")
        with gpu.current():
            device_arrays.use_stream(stream := Stream(gpu))
            rows = [row for task in _with_progress(tasks) for row in _run_on_gpu(stream, task)]
    else:
        machine = describe_machine(None) | ({"device": place} if kind == "emulator" else {})
        if kind == "emulator":
            console.print("On the emulator, which checks the kernels and tells nothing of their speed.")
        else:
            console.print(
                "On the CPU." if device else "No GPU was found, so this runs on the CPU. `tilemm info` tells why."
            )
        rows = [row for case in _with_progress(cases) for row in run_on_host(case, place)]
    _conclude(Results(suite, machine, rows), json, plot)


def _run_workloads(
    name: str,
    place: str,
    chosen_rows: tuple[str, ...],
    peers: tuple[str, ...],
    profile: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    kind, _, number = place.partition(":")
    gpu = cuda_device(number) if kind == "cuda" else None
    if not (framework_peers.cuda_torch() if gpu else importlib.util.find_spec("torch")):
        raise OptionError(f"The suite `{name}` runs torch functions. Install torch{' for CUDA' if gpu else ''}.")
    from tilemm.bench.workloads.suite import Suite

    suite = Suite(name, place, None if gpu else _DEFAULT_SIZES[kind], chosen_rows, peers, profile)
    machine = describe_machine(gpu) | ({"device": place} if kind == "emulator" else {})
    results, console = Results(name, machine, []), _console()
    console.print(f"On {machine['device']}, against {', '.join(suite.peer_names()) or 'no peer'}.")
    for row in suite.run():
        # Each row is shown and saved at once, since a later one may be interrupted.
        console.print(report.contenders(row), soft_wrap=True)
        results.rows.append(row)
        _write(results, json, None)
    _conclude(results, json, plot)


def _console() -> Console:
    return Console(markup=False, highlight=False, width=max(shutil.get_terminal_size().columns, _WIDE_ENOUGH))


def _conclude(results: Results, json: Path | None, plot: Path | None) -> None:
    console = _console()
    console.print(report.table(results.rows))
    console.print(report.summary(results.rows))
    _write(results, json, plot)
    if not all(row.right for row in results.rows):
        raise typer.Exit(1)


def _check_suite(asked: arguments.CaseOptions, suite: str | None, pins_kernels: bool) -> None:
    if suite is None:
        return
    if suite not in _SUITES:
        raise OptionError(f"There is no suite {suite!r}. The suites are {', '.join(_SUITES)}.")
    if any(value not in (None, []) for value in astuple(asked)):
        raise OptionError("A suite has its own functions, shapes, types and layouts. Leave out --suite, or those.")
    if pins_kernels and suite not in suites.SUITES:
        raise OptionError(f"The suite `{suite}` runs the planner's own choices. Leave out --kernel and --tile.")


def _tasks(asked: arguments.CaseOptions, suite: str | None, seed: int | None, kind: str) -> Sequence[Task]:
    size = _DEFAULT_SIZES[kind]
    if suite is None:
        return asked.cases(Case(size, size, size, FLOAT16, function=suites.RELU, peers=()))
    if (suite, kind) == ("programs", "cuda"):
        return programs.LAYERS
    if suite == "programs":
        raise OptionError("The suite `programs` races torch on a GPU, and this has no GPU. See `tilemm info`.")
    if (suite, kind) == ("ladder", "cpu"):
        raise OptionError("The suite `ladder` races GPU kernels. With no GPU, add --device emulator to check them.")
    if (suite, kind) == ("types", "cpu"):
        return suites.TYPES_ON_THE_CPU
    cases = suites.SUITES[suite] if seed is None else suites.sweep(seed)
    return cases if kind == "cuda" else suites.cut_down(cases, size)


def _check_outputs(json: Path | None, plot: Path | None, kind: str) -> None:
    files.check_writable([(option, path) for option, path in (("--json", json), ("--plot", plot)) if path])
    if plot:
        if kind == "emulator":
            raise OptionError("--plot draws speeds, and the emulator has none. Leave it out.")
        if plot.suffix[1:].lower() not in plots.FORMATS:
            raise OptionError(f"--plot names {plot}. End the name in .{', .'.join(plots.FORMATS)}.")
        plots.require_matplotlib()


def _with_progress(tasks: Sequence[Any]) -> Iterable[Any]:
    console = Console(stderr=True)
    return track(tasks, "Checking", console=console, transient=True, disable=not console.is_terminal)


def _run_on_gpu(stream: Stream, task: Task) -> list[Row]:
    return programs.run_layer(stream, task) if isinstance(task, programs.Layer) else run_on_gpu(stream, task)


def _write(results: Results, json: Path | None, plot: Path | None) -> None:
    contents = {json: results.to_json().encode()} if json else {}
    if plot:
        contents[plot] = plots.picture(results, plot.suffix[1:].lower())
    writers: dict[Path, Callable[[BinaryIO], object]] = {
        path: partial(lambda data, file: file.write(data), data) for path, data in contents.items()
    }
    files.write_all(writers)
