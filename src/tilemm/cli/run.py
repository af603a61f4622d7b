"""`tilemm run`."""

import sys
from typing import Annotated

import typer
from rich.console import Console

from tilemm.api import fuse
from tilemm.cli import arguments
from tilemm.cli.arrays import Destinations, Place, read_array
from tilemm.errors import OptionError, counted
from tilemm.expression import Expression
from tilemm.tracing.pytree import leaves

_FILES = "FILE.npy, FILE.npz:NAME or FILE.safetensors:NAME"


def run(
    expression: Annotated[str, typer.Argument(metavar="EXPR", help="Such as 'relu(a @ b + bias)'.")],
    values: Annotated[
        list[str], typer.Argument(metavar="NAME=FILE|NUMBER...", help=f"Each name's number, or its array: {_FILES}.")
    ],
    outputs: Annotated[
        list[str], typer.Option("--output", "-o", metavar="FILE", help=f"One for each result: {_FILES}.")
    ],
    kernel: Annotated[str | None, typer.Option(metavar="NAME|NUMBER", help="auto, or a rung from 1 to 5.")] = None,
    tile: arguments.Tile = None,
    precision: arguments.Precision = None,
    device: arguments.DeviceName = None,
) -> None:
    """Evaluates an expression on arrays in files."""
    parsed = Expression(expression)
    given = arguments.named_values(values, parsed, "a=A.npy")
    if missing := [name for name in parsed.names if name not in given]:
        raise OptionError(f"{missing[0]} has no value. Add {missing[0]}=FILE.npy, or {missing[0]}=NUMBER.")
    numbers = {name: number for name, value in given.items() if (number := arguments.number_of(value)) is not None}
    sources = {name: Place.of(value) for name, value in given.items() if name not in numbers}
    if not sources:
        raise OptionError("Every name is a number. Give at least one a file, as in a=A.npy.")
    if folders := [name for name in outputs if name.endswith("/")]:
        raise OptionError(f"-o names {folders[0]}, which is a folder. Name a file.")
    destinations = Destinations(list(map(Place.of, outputs)))
    (config,) = arguments.our_kernels(arguments.kernels_of([kernel or "auto"], tile))
    chosen_device = arguments.device_of(device)
    arguments.check_kernels_can_run([config], chosen_device)

    function = fuse(parsed.function(list(sources), numbers), kernel=config, precision=precision, device=chosen_device)
    with Console(stderr=True).status("Working"):
        results = list(leaves(function(*map(read_array, sources.values()))))
    if len(results) != len(outputs):
        raise OptionError(
            f"The expression has {counted(len(results), 'result')} and -o names {len(outputs)}. Give one -o for each."
        )
    written = destinations.write(results)
    where = chosen_device if device or chosen_device != "cpu" else "the CPU, since no GPU was found"
    for output, result, stored in zip(outputs, results, written, strict=True):
        widened = "" if stored.dtype == result.dtype else f" Only .safetensors can keep {result.dtype}."
        print(f"Wrote {output}: {stored.dtype} {stored.shape}, computed on {where}.{widened}", file=sys.stderr)
