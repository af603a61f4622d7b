"""`tilemm run`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from rich.console import Console

from tilemm.api import fuse
from tilemm.cli import arguments, files
from tilemm.errors import OptionError
from tilemm.expression import Expression
from tilemm.tracing.pytree import leaves


def run(
    expression: Annotated[str, typer.Argument(metavar="EXPR", help="Such as 'relu(a @ b + bias)'.")],
    values: Annotated[
        list[str], typer.Argument(metavar="NAME=FILE|NUMBER...", help="Each name's .npy file, or its number.")
    ],
    outputs: Annotated[
        list[str], typer.Option("--output", "-o", metavar="FILE", help="The result's .npy file: one for each result.")
    ],
    kernel: Annotated[str | None, typer.Option(metavar="NAME|NUMBER", help="auto, or a rung from 1 to 5.")] = None,
    tile: arguments.Tile = None,
    precision: arguments.Precision = None,
    device: arguments.DeviceName = None,
) -> None:
    """Evaluates an expression on .npy files."""
    parsed = Expression(expression)
    given = arguments.named_values(values, parsed, "a=A.npy")
    if missing := [name for name in parsed.names if name not in given]:
        raise OptionError(f"{missing[0]} has no value. Add {missing[0]}=FILE.npy, or {missing[0]}=NUMBER.")
    numbers = {name: number for name, value in given.items() if (number := arguments.number_of(value)) is not None}
    paths = {name: Path(value) for name, value in given.items() if name not in numbers}
    if not paths:
        raise OptionError("Every name is a number. Give at least one a .npy file, as in a=A.npy.")
    if folders := [name for name in outputs if name.endswith("/")]:
        raise OptionError(f"-o names {folders[0]}, which is a folder. Name a file.")
    output = list(map(Path, outputs))
    files.check_writable([("-o", path) for path in output])
    (config,) = arguments.our_kernels(arguments.kernels_of([kernel or "auto"], tile))
    place = arguments.device_of(device)
    arguments.check_kernels_can_run([config], place)

    function = fuse(parsed.function(list(paths), numbers), kernel=config, precision=precision, device=place)
    with Console(stderr=True).status("Working"):
        results = list(map(_storable, leaves(function(*map(files.read_array, paths.values())))))
    if len(results) != len(output):
        raise OptionError(
            f"The expression has {len(results)} results and -o names {len(output)}. Give one -o for each."
        )
    files.write_all({path: partial(np.save, arr=result) for path, result in zip(output, results, strict=True)})
    where = place if device or place != "cpu" else "the CPU, since no GPU was found"
    for path, result in zip(output, results, strict=True):
        print(f"Wrote {path}: {result.dtype} {result.shape}, computed on {where}.", file=sys.stderr)


def _storable(result: NDArray[Any]) -> NDArray[Any]:
    """A .npy file has no name for bfloat16 or float8, and float32 holds them exactly."""
    return result if hasattr(np, result.dtype.name) else result.astype(np.float32)
