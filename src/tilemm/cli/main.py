"""The commands, and the one place where an error becomes a line and an exit code."""

from __future__ import annotations

import sys

import typer

from tilemm.backends import cache as disk_cache
from tilemm.cli.bench import bench
from tilemm.cli.info import info
from tilemm.errors import Error

app = typer.Typer(
    help="Fused matrix multiplication on NVIDIA GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(bench)
app.command()(info)
cache = typer.Typer(help="The disk cache of compiled kernels and tuned choices.", no_args_is_help=True)
app.add_typer(cache, name="cache")


@cache.command()
def clear() -> None:
    """Removes every entry."""
    entries, _ = disk_cache.usage()
    disk_cache.clear()
    print(f"Removed {entries} entries from {disk_cache.directory()}")


def main() -> None:
    try:
        app(prog_name="tilemm")
    except (Error, OSError) as error:
        sys.exit(f"tilemm: {error}")
