"""What a quantised array needs of its parts' library: copies to the host and back, and the library's own types."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.errors import DTypeError
from tilemm.ir.dtypes import ARRAY_TYPES
from tilemm.ir.values import ArrayValue

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array", "cupy": "ndarray", "tensorflow": "Tensor"}


def _library_of(array: Any) -> str | None:
    """One that the user has not imported cannot be the source of their array."""
    classes = ((name, getattr(sys.modules.get(name), kind, ())) for name, kind in _ARRAY_CLASSES.items())
    return next((name for name, kind in classes if isinstance(array, kind)), None)


def own_dtype(array: Any, name: str) -> Any:
    library = None if isinstance(array, ArrayValue) else _library_of(array)
    return getattr(sys.modules[library], name) if library in ("torch", "tensorflow") else ARRAY_TYPES[name].numpy


def on_host(array: Any, name: str) -> NDArray[Any]:
    """It may share the array's memory."""
    match _library_of(array):
        case "torch":
            return _from_torch(array.detach().cpu(), name)
        case "cupy":
            return np.asarray(array.get())
        case None if not isinstance(array, np.generic):
            raise DTypeError(f"{name} is a {type(array).__name__}. Pass a NumPy, torch, JAX, CuPy or TensorFlow array.")
    host = np.asarray(array)
    return host.astype(host.dtype.newbyteorder("="), copy=False)


def _from_torch(tensor: Any, name: str) -> NDArray[Any]:
    import ml_dtypes  # only now, since that alone takes longer than importing tilemm may

    type_name = str(tensor.dtype).removeprefix("torch.")
    dtype = getattr(np, type_name, None) or getattr(ml_dtypes, type_name, None)
    if dtype is None:
        raise DTypeError(f"{name} is {type_name}, which is not supported. Pass its bytes, with .view(torch.uint8).")
    as_bytes = tensor.contiguous().reshape(-1).view(sys.modules["torch"].uint8)
    return np.asarray(as_bytes.numpy().view(dtype).reshape(tensor.shape))


def copy_beside(host: NDArray[Any], other: Any) -> Any:
    """In the other array's library, and on its device."""
    copy, library = np.array(host, order="C"), _library_of(other)
    module = sys.modules[library or "numpy"]
    match library:
        case "torch":
            as_integers = module.from_numpy(copy.view(f"i{copy.itemsize}"))
            return as_integers.view(getattr(module, copy.dtype.name)).to(other.device)
        case "jax":
            return module.device_put(copy, min(other.devices(), key=lambda device: device.id))
        case "cupy":
            with other.device:
                return module.asarray(copy)
        case "tensorflow":
            with module.device(other.device):
                return module.identity(copy)
    return copy


def row_major(array: Any) -> Any:
    """safetensors refuses a torch tensor with other strides, and writes such a NumPy array wrongly."""
    library = _library_of(array)
    if library in ("numpy", "cupy"):
        return sys.modules[library].ascontiguousarray(array)
    return array.contiguous() if library == "torch" else array
