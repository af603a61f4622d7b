"""`tilemm info`."""

from __future__ import annotations

import platform
from collections.abc import Callable

from tilemm import __version__
from tilemm.backends import cache
from tilemm.backends.cuda import driver, nvrtc
from tilemm.backends.emulator import build
from tilemm.bench import cublaslt
from tilemm.bench.machine import package_version
from tilemm.errors import DeviceError, counted
from tilemm.native.loading import launcher_class

NO_CUBLASLT = "cuBLASLt was not found. It is only a peer for `tilemm bench`: `pip install nvidia-cublas` brings it."


def _gpus() -> str:
    major, minor = driver.version()
    targets = [driver.device(index).target for index in range(driver.device_count())]
    cards = [
        f"cuda:{i} {t.name} ({t.arch}, {t.sms} SMs, {t.shared_bytes} bytes of shared memory)"
        for i, t in enumerate(targets)
    ]
    return f"{'; '.join(cards)}; the driver runs CUDA {major}.{minor}"


def _launcher() -> str:
    launcher_class()
    return "built"


def _cache() -> str:
    entries, size = cache.usage()
    usage = f"{counted(entries, 'entry', 'entries')}, {size / 1e6:.1f} MB"
    return f"{cache.directory()} ({usage}). `tilemm cache clear` empties it."


def info() -> None:
    """Shows the devices, compilers, frameworks and cache. It tells how to get what is missing."""
    parts: dict[str, Callable[[], str]] = {
        "tilemm": lambda: f"{__version__} on Python {platform.python_version()}",
        "GPU": _gpus,
        "launcher": _launcher,
        "NVRTC": lambda: ".".join(map(str, nvrtc.version())),
        "cuBLASLt": lambda: (
            (cublaslt.version() or NO_CUBLASLT) if driver.device_count() else "not needed without a GPU"
        ),
        "emulator": lambda: build.compiler()[1],
        "frameworks": lambda: ", ".join(
            f"{name} {package_version(name) or 'not installed'}"
            for name in ("numpy", "torch", "jax", "cupy", "tensorflow")
        ),
        "cache": _cache,
    }
    for name, describe in parts.items():
        try:
            text = describe()
        except DeviceError as error:
            text = f"missing. {error}"
        print(f"{name:<11} {text}")
