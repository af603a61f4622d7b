"""Reads the commands' .npy files, and writes their results whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tilemm.errors import OptionError
from tilemm.ir.dtypes import ARRAY_TYPES

_OTHER_FORMATS = {
    b"PK": "is an archive, such as .npz. Save each array by itself with numpy.save",
    b"\x80": "is a pickle, which could run code when it is read. Save the array with numpy.save",
}


def read_array(path: Path) -> NDArray[Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if not (start := file.peek(6)).startswith(np.lib.format.MAGIC_PREFIX):
                faults = (fault for magic, fault in _OTHER_FORMATS.items() if start.startswith(magic))
                raise OptionError(f"{path} {next(faults, 'is not a .npy file. Save the array with numpy.save')}.")
            array = _read_npy(path, file)
    except OSError as error:
        raise OptionError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if array.dtype.name not in ARRAY_TYPES:
        raise OptionError(
            f"{path} holds {array.dtype}, which is not a number type that tilemm has. Save it as float32."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_npy(path: Path, file: BinaryIO) -> NDArray[Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.lib.format.read_array(file, allow_pickle=False)
    except MemoryError:
        raise OptionError(f"{path} is damaged, or too large for this machine's memory.") from None
    except OSError:
        raise
    except Exception as error:  # its header is Python text, and reading a damaged one can raise nearly anything
        if "allow_pickle" in str(error) and "Object" in str(error):
            raise OptionError(
                f"{path} holds pickled objects, which could run code. Save an array of numbers."
            ) from None
        raise OptionError(f"{path} is cut off or damaged. Save or copy it again.") from None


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
