"""The hardware and the versions that a benchmark ran on."""

from __future__ import annotations

import os
import platform
from importlib import metadata
from typing import Any

import tilemm
from tilemm.backends.cuda import driver, nvrtc
from tilemm.bench import cublaslt

# Other names under which they are distributed.
_DISTRIBUTIONS = {"cupy": ("cupy-cuda13x", "cupy-cuda12x"), "tensorflow": ("tensorflow-cpu",)}


def package_version(module: str) -> str | None:
    """Without importing it."""
    for name in (module, *_DISTRIBUTIONS.get(module, ())):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def describe_machine(gpu: driver.Device | None) -> dict[str, Any]:
    found = {
        "device": gpu.target.name if gpu else f"{os.cpu_count()} {platform.machine()} CPU cores",
        "tilemm": tilemm.__version__,
        "python": platform.python_version(),
        **{name: package_version(name) for name in ("numpy", "torch", "cupy")},
    }
    if gpu:
        versions = {"cuda": driver.version(), "nvrtc": nvrtc.version()}
        found |= {name: ".".join(map(str, version)) for name, version in versions.items()}
        found["cublaslt"] = cublaslt.version()
    return found
