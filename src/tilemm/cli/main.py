"""The commands, and the one place where an error becomes a line and an exit code."""

from __future__ import annotations

import re
import sys
from typing import Annotated

import typer

from tilemm import __version__
from tilemm.backends import cache as disk_cache
from tilemm.cli.bench import bench
from tilemm.cli.explain import explain
from tilemm.cli.info import info
from tilemm.cli.run import run
from tilemm.errors import Error, counted

app = typer.Typer(
    help="Fused matrix multiplication on NVIDIA GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tilemm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


for command in (bench, run, explain, info):
    app.command()(command)
cache = typer.Typer(help="The disk cache of compiled kernels and tuned choices.", no_args_is_help=True)
app.add_typer(cache, name="cache")


@cache.command()
def clear() -> None:
    """Removes every entry."""
    entries, _ = disk_cache.usage()
    disk_cache.clear()
    print(f"Removed {counted(entries, 'entry', 'entries')} from {disk_cache.directory()}")


def main() -> None:
    try:
        app(prog_name="tilemm")
    except (Error, OSError) as error:
        # An error of tracing starts with the caller's line, and here that is one of our own.
        sys.exit("tilemm: " + re.sub(r"^\S+:\d+: ", "", " ".join(str(error).splitlines())))
    except MemoryError:
        sys.exit("tilemm: The problem does not fit this machine's memory. Make it smaller.")
