""".safetensors files as NumPy arrays. The library's own NumPy reader lacks float8."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tilemm.errors import OptionError

_READ_BY_THE_LIBRARY = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}
_TYPES = _READ_BY_THE_LIBRARY | {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}


def can_hold(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _TYPES.values()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise OptionError(f"{path} is cut off or damaged ({error}). Save or copy it again.") from None


def names_in(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.keys())


def read(path: Path, name: str) -> NDArray[Any]:
    with _opened(path) as file:
        if file.get_slice(name).get_dtype() in _READ_BY_THE_LIBRARY:  # and then it reads no other
            return np.asarray(file.get_tensor(name))
        return _array(path, name, dict(safetensors.deserialize(path.read_bytes()))[name])


def write(file: BinaryIO, arrays: Mapping[str, NDArray[Any]], beside_those_of: Path | None) -> None:
    kept, metadata = {}, None
    if path := beside_those_of:
        with _opened(path) as old:
            views, metadata = safetensors.deserialize(path.read_bytes()), old.metadata()
        kept = {name: _array(path, name, view) for name, view in views if name not in arrays}
    # The library writes an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    file.write(safetensors.numpy.save(kept | dense, metadata))


def _array(path: Path, name: str, view: Mapping[str, Any]) -> NDArray[Any]:
    if view["dtype"] not in _TYPES:
        raise OptionError(f"{path} holds {name!r} as {view['dtype']}, which tilemm does not have. Use another file.")
    return np.frombuffer(view["data"], _TYPES[view["dtype"]]).reshape(view["shape"])
