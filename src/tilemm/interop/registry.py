"""Finds the adapter for an array's type."""

from __future__ import annotations

import importlib
import sys

from tilemm.interop.base import Adapter, Diverted

# A library's module and array class, and our module and class for it.
_ADAPTED = (
    ("numpy", "ndarray", "numpy_arrays", "NumpyAdapter"),
    ("torch", "Tensor", "torch_tensors", "TorchAdapter"),
    ("cupy", "ndarray", "cupy_arrays", "CupyAdapter"),
)
# Arrays that can stand for values which do not exist yet, and the module of `tilemm.frameworks` that takes them.
_DIVERTED = (
    ("jax", "Array", "jax.calls"),
    ("jax.core", "Tracer", "jax.calls"),
    ("tensorflow", "Tensor", "tensorflow.calls"),
    ("tensorflow", "Variable", "tensorflow.calls"),
    ("torch.distributed.tensor", "DTensor", "torch.calls"),
)
SUPPORTED = "NumPy, torch, CuPy, JAX, TensorFlow or DLPack"

ADAPTERS: dict[type, Adapter] = {}  # by exact type, for the hot path


def _base(kind: type, library: str, name: str) -> type | None:
    """A library that the user has not imported cannot be the source of their array."""
    base = getattr(sys.modules.get(library), name, None)
    return base if base and issubclass(kind, base) else None


def find_adapter(kind: type) -> Adapter | None:
    for library, array_class, module in _DIVERTED:
        if _base(kind, library, array_class):
            raise Diverted(module)
    for library, array_class, module, adapter in _ADAPTED:
        if base := _base(kind, library, array_class):
            made = getattr(importlib.import_module(f"tilemm.interop.{module}"), adapter)()
            made.check_type(kind)
            return ADAPTERS.setdefault(kind, ADAPTERS.setdefault(base, made))
    if hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
        from tilemm.interop.foreign_arrays import ForeignAdapter

        return ADAPTERS.setdefault(kind, ForeignAdapter(kind))
    return None
