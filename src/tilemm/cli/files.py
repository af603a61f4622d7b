"""Writes the commands' results whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from tilemm.errors import OptionError


def check_writable(outputs: Sequence[tuple[str, Path]]) -> None:
    """Each option's file. It is checked before the work, so that the work is not wasted."""
    for option, path in outputs:
        _check_writable(option, path)
    if len({path.resolve() for _, path in outputs}) < len(outputs):
        raise OptionError("Two outputs would go to the same file. Give each its own.")


def _check_writable(option: str, path: Path) -> None:
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise OptionError(f"{option} names {path}, which is a loop of links. Name a file.")
    if target.is_dir():
        raise OptionError(f"{option} names {path}, which is a folder. Name a file.")
    if not target.parent.is_dir():
        raise OptionError(f"{option} names a file in {path.parent}, and there is no such folder.")
    if not os.access(path if path.exists() else target.parent, os.W_OK):
        raise OptionError(f"{option} names {path}, which cannot be written. Name another place.")


def write_all(writers: Mapping[Path, Callable[[BinaryIO], object]]) -> None:
    """Each file is written beside its place, and takes that place when all of them are complete."""
    finished: dict[Path, Path] = {}
    try:
        for path, write in writers.items():
            if path.exists() and not path.is_file():  # a device or a pipe
                with path.open("wb") as file:
                    write(file)
                continue
            target = path.resolve()
            finished[target] = target.with_name(f".tilemm-{secrets.token_hex(8)}.partial")
            with finished[target].open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, finished[target])
        for path, partial in finished.items():
            partial.replace(path)
    except OSError as error:
        raise OptionError(f"{path} could not be written, and is as it was: {error.strerror or error}.") from None
    finally:
        for partial in finished.values():
            partial.unlink(missing_ok=True)
