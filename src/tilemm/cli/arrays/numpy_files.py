""".npy files, and .npz archives of them."""

from __future__ import annotations

import shutil
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tilemm.errors import OptionError


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise OptionError(f"{path} is damaged, or too large for this machine's memory.") from None
    except Exception as error:  # a header is Python text, and reading a damaged one can raise nearly anything
        if "allow_pickle" in str(error) and "Object" in str(error):
            raise OptionError(f"{path} holds pickled objects, which could run code. Save only numbers.") from None
        if isinstance(error, OSError) and error.strerror:
            raise
        raise OptionError(f"{path} is cut off or damaged. Save or copy it again.") from None


def read_npy(path: Path, file: IO[bytes]) -> NDArray[Any]:
    with _damage_reported(path):
        return np.lib.format.read_array(file, allow_pickle=False)


def write_npy(file: IO[bytes], array: NDArray[Any]) -> None:
    # Given the file itself, NumPy would ask for its position, which a pipe does not have.
    np.lib.format.write_array(SimpleNamespace(write=file.write), array)


def names_in(path: Path, file: IO[bytes]) -> list[str]:
    with _damage_reported(path), zipfile.ZipFile(file) as archive:
        return [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]


def read_member(path: Path, file: IO[bytes], name: str) -> NDArray[Any]:
    with _damage_reported(path), zipfile.ZipFile(file) as archive, archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def write_npz(file: BinaryIO, arrays: Mapping[str, NDArray[Any]], beside_those_of: Path | None) -> None:
    """What is kept is copied unread, since it may be pickled."""
    members = {f"{name}.npy": array for name, array in arrays.items()}
    with zipfile.ZipFile(file, "w") as archive:
        if path := beside_those_of:
            with _damage_reported(path), zipfile.ZipFile(path) as old:
                for kept in (member for member in old.infolist() if member.filename not in members):
                    with old.open(kept) as source, archive.open(kept, "w", force_zip64=True) as copy:
                        shutil.copyfileobj(source, copy)
        for name, array in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                write_npy(member, array)
