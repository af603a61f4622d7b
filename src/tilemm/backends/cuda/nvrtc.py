"""Compiles CUDA source to machine code. It needs no GPU and no toolkit."""

from __future__ import annotations

import ctypes
import importlib.util
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tilemm.backends import cache as disk_cache
from tilemm.backends.cuda import driver
from tilemm.errors import DeviceError

_OLDEST = 12, 4
_NEWEST_MAJOR = 13
_starting = threading.Lock()


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # registers, spills, and the assembler's notes


def wheel_libraries(pattern: str) -> list[Path]:
    """The libraries of this name in NVIDIA's installed wheels."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return sorted(path for root in roots for path in Path(root).glob(f"*/lib/{pattern}"))


@cache
def _library() -> tuple[Any, tuple[int, int]]:
    major = min(_NEWEST_MAJOR, driver.version()[0]) if driver.device_count() else _NEWEST_MAJOR
    package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    remedy = f"Install tilemm with its extra `cu{major}`, or run `pip install {package}`."
    if major < 12:
        raise DeviceError(f"This driver runs CUDA {major}, and tilemm needs 12. Install driver 525 or later.")
    # The bindings take the newest NVRTC, even one whose output the driver cannot load, unless one is loaded first.
    for pattern in (f"libnvrtc-builtins.so.{major}*", f"libnvrtc.so.{major}"):
        for path in wheel_libraries(pattern)[:1]:
            with suppress(OSError):
                ctypes.CDLL(str(path))
    nvrtc = driver.bindings("nvrtc")
    try:
        _, *found = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise DeviceError(f"NVRTC, which compiles the kernels, was not found. {remedy}") from None
    if not 12 <= found[0] <= major:
        raise DeviceError(f"NVRTC {found[0]}.{found[1]} does not suit this driver, which runs CUDA {major}. {remedy}")
    if tuple(found) < _OLDEST:
        raise DeviceError(f"NVRTC {found[0]}.{found[1]} is too old for some kernels: they need 12.4 or later. {remedy}")
    _start_front_end(nvrtc)
    return nvrtc, (found[0], found[1])


def _start_front_end(nvrtc: Any) -> None:
    """During a process's first compile, NVRTC 13.0 answers Ctrl-C by ending the process. So the first is made to
    fail at once, on a bad macro name."""
    with _starting:  # two at a time could leave its signal handlers in place
        _, program = nvrtc.nvrtcCreateProgram(b"", b"empty.cu", 0, [], [])
        nvrtc.nvrtcCompileProgram(program, 1, [b"-D1"])
        nvrtc.nvrtcDestroyProgram(program)


def version() -> tuple[int, int]:
    return _library()[1]


def _options(arch: str) -> list[str]:
    return [
        f"--gpu-architecture={arch}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",  # so that an epilogue gives the same bits in every kernel
        "--ptxas-options=-v",
        # NVRTC's own cache returns an empty log.
        *(["--no-cache"] if version() >= (12, 9) else []),
    ]


def compile_source(source: str, arch: str) -> Compiled:
    nvrtc, (major, minor) = _library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"tilemm.cu", 0, [], [])
    try:
        options = [option.encode() for option in _options(arch)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        output = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = output.rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(
                f"NVRTC {major}.{minor} could not compile a kernel for {arch} ({status.name}). If the GPU is newer "
                f"than that NVRTC, upgrade it. Otherwise this is a fault in tilemm: please report it.\n{log}"
            )
        return Compiled(_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, arch: str) -> bytes:
    return disk_cache.built(f"nvrtc {version()} {_options(arch)}\n{source}", lambda: compile_source(source, arch).cubin)


def _output(program: Any, size_of: Any, fill: Any) -> bytes:
    data = bytearray(size_of(program)[1])
    fill(program, data)
    return bytes(data)
