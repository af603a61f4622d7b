"""Finds the adapter for an array's type."""

from __future__ import annotations

import importlib
import sys

from tilemm.interop.base import Adapter

# The library, its array class, and our module and class for it.
_LIBRARIES = (
    ("numpy", "ndarray", "numpy_arrays", "NumpyAdapter"),
    ("torch", "Tensor", "torch_tensors", "TorchAdapter"),
    ("cupy", "ndarray", "cupy_arrays", "CupyAdapter"),
)
SUPPORTED = "NumPy, torch or CuPy"

ADAPTERS: dict[type, Adapter] = {}  # by exact type, for the hot path


def find_adapter(kind: type) -> Adapter | None:
    """A library that the user has not imported cannot be the source of their array."""
    for library, array_class, module, adapter in _LIBRARIES:
        base = getattr(sys.modules.get(library), array_class, None)
        if base and issubclass(kind, base):
            made = getattr(importlib.import_module(f"tilemm.interop.{module}"), adapter)()
            return ADAPTERS.setdefault(kind, ADAPTERS.setdefault(base, made))
    return None
