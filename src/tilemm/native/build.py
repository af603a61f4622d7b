"""Builds the extension beside its sources: `python -m tilemm.native.build`. CC and CFLAGS are honoured.

Packaging runs this file by its path, where tilemm cannot be imported.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
_STABLE_ABI = "0x030B0000"  # Python 3.11 and later
_FLAGS = [] if sys.platform == "win32" else ["-O2", "-g0", "-fvisibility=hidden", "-Wextra"]


class BuildError(Exception):
    """The compiler's own messages have been printed."""


def _source_digest() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]"))))


def built_library() -> Path | None:
    return next((path for path in FOLDER.glob("_extension.*") if path.suffix in (".so", ".pyd")), None)


def is_current() -> bool:
    """Whether there is a library that was built from these sources. It is not loaded."""
    library = built_library()
    return library is not None and f"sources {_source_digest()}\0".encode() in library.read_bytes()


def build(folder: Path = FOLDER) -> Path:
    """Returns the library, which it puts in `folder`."""
    try:
        from setuptools import Distribution, Extension, errors
    except ImportError:
        raise BuildError("setuptools is missing. Run `pip install setuptools`.") from None
    extension = Extension(
        "_extension",
        sorted(map(str, FOLDER.glob("*.c"))),
        define_macros=[("Py_LIMITED_API", _STABLE_ABI), ("SOURCE_DIGEST", str(_source_digest()))],
        extra_compile_args=_FLAGS,
        py_limited_api=True,
    )
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    with tempfile.TemporaryDirectory(prefix="tilemm-") as scratch:
        command.build_lib = command.build_temp = scratch
        try:
            command.ensure_finalized()
            command.run()
            built = Path(command.get_ext_fullpath(extension.name))
            # By a rename, since writing over a library would crash the processes that have it loaded.
            staged = Path(shutil.copy(built, folder / f"{built.name}.{os.getpid()}"))
            return staged.replace(folder / built.name)
        except (errors.CCompilerError, errors.BaseError, OSError) as error:
            raise BuildError(f"{error}. It needs a C compiler and Python's headers, as in python3-dev.") from None


if __name__ == "__main__":
    try:
        print(build())
    except BuildError as error:
        sys.exit(f"tilemm's compiled launcher could not be built: {error}")
