"""Imports the extension, or says why it cannot be used."""

from __future__ import annotations

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any

from tilemm.errors import DeviceError
from tilemm.native.build import built_library, is_current

if TYPE_CHECKING:
    from tilemm.native._extension import Launcher, TensorReader

_REMEDY = (
    "With a C compiler and Python's headers installed, run `python -m tilemm.native.build`, or install tilemm again. "
    "The CPU and the emulator work without it."
)


@cache
def _fault() -> str | None:
    if not is_current():
        return "it was built from other sources" if built_library() else "it was not built"
    try:
        importlib.import_module("tilemm.native._extension")
    except ImportError as error:
        return f"it cannot be loaded ({error})"
    return None


def is_usable() -> bool:
    return _fault() is None


def extension_for(purpose: str) -> Any:
    if fault := _fault():
        raise DeviceError(f"{purpose} needs tilemm's compiled launcher, and {fault}. {_REMEDY}")
    return importlib.import_module("tilemm.native._extension")


def launcher_class() -> type[Launcher]:
    return extension_for("A GPU").Launcher  # type: ignore[no-any-return]


def tensor_reader_class() -> type[TensorReader] | None:
    """None without the extension. Only host tensors can run then, and Python reads those."""
    if _fault():
        return None
    from tilemm.native._extension import TensorReader

    return TensorReader
