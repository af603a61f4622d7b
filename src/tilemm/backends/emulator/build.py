"""Builds a kernel into a shared library with the host's C++ compiler."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tilemm.backends import cache as disk_cache
from tilemm.errors import DeviceError
from tilemm.kernels.kernel import KERNEL_HEADERS, Kernel, with_headers

HOST_WRAPPERS = Path(__file__).parent / "host"
_FLAGS = (
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-w"),
    "-fno-strict-aliasing",  # kernels view shared memory as many types
    "-ffp-contract=off",  # as under NVRTC
    "-U_FORTIFY_SOURCE",  # its longjmp refuses to change stacks
)


@cache
def compiler() -> tuple[list[str], str]:
    """The compiler's command, and its version."""
    named = shlex.split(os.environ.get("CXX", ""))
    command = named or [next((name for name in ("g++", "clang++", "c++") if shutil.which(name)), "g++")]
    try:
        version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise DeviceError(
            f"The emulator needs a C++ compiler, and `{command[0]}` does not run. "
            "Install g++, or name a compiler in CXX."
        ) from None
    return command, version.partition("\n")[0]


def load(kernel: Kernel) -> ctypes.CDLL:
    try:
        binary = _built(kernel.source(HOST_WRAPPERS), ("-O1", "-shared"), _machine())
        with tempfile.TemporaryDirectory(prefix="tilemm-") as folder:
            path = Path(folder) / "kernel.so"
            path.write_bytes(binary)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(
            f"The emulator could not build or load a kernel in the temporary folder ({error}). "
            "Free some space there, or set TMPDIR to another."
        ) from None


@cache
def _machine() -> bytes:
    """The object file of the model of the hardware, which every kernel is linked with."""
    return _built(with_headers("machine.cpp", (HOST_WRAPPERS, KERNEL_HEADERS)), ("-O2", "-c"), b"")


def _built(source: str, flags: tuple[str, ...], linked: bytes) -> bytes:
    command, version = compiler()

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="tilemm-") as folder:
            (Path(folder) / "unit.cpp").write_text(source, encoding="utf-8")
            (Path(folder) / "linked.o").write_bytes(linked)
            arguments = [*command, *_FLAGS, *flags, "unit.cpp", *(["linked.o"] if linked else []), "-o", "built"]
            done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise DeviceError(
                    f"{version} could not build a kernel for the emulator. It needs C++17.\n{done.stderr[:4000]}"
                )
            return (Path(folder) / "built").read_bytes()

    return disk_cache.built(
        f"{version} {platform.machine()} {command} {_FLAGS} {flags} {linked.hex()}\n{source}", build
    )
