"""Writes results. One with a name joins the other arrays of its file."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tilemm.cli import files
from tilemm.cli.arrays import numpy_files, safetensors_files
from tilemm.cli.arrays.places import Place, listed
from tilemm.errors import OptionError

_UNNAMED = "result"
_WITH_NAMES = {".npz": numpy_files.write_npz, ".safetensors": safetensors_files.write}
_OTHER_FORMATS = re.compile(
    r"\.(arrow|bmp|bz2|ckpt|csv|feather|fits|gguf|gif|gz|h5|hdf5?|html|jpe?g|jsonl?|keras|mat|md|msgpack|mtx|nc|ods"
    r"|onnx|parquet|pb|pdf|pickle|pkl|png|pth?|svg|tar|tiff?|toml|tsv|txt|xlsx?|xml|xz|ya?ml|zarr|zip|zst)"
)


class Destinations:
    """Checked before the work, so that the work is not wasted."""

    def __init__(self, places: Sequence[Place]) -> None:
        for place in places:
            if _OTHER_FORMATS.fullmatch(place.extension):
                raise OptionError(f"-o names {place}, but tilemm writes only .npy, .npz and .safetensors. Use one.")
            if ".npy:" in place.path.name.lower():
                raise OptionError(f"-o names {place}, but a .npy file has no names. Use .npz or .safetensors.")
        shared = {place.path for place in places if place.name}
        files.check_writable([("-o", path) for path in (*shared, *(one.path for one in places if not one.name))])
        if len(set(places)) < len(places):
            raise OptionError("Two outputs would have the same name in one file. Give each its own.")
        self._places = [_with_its_name(place) for place in places]
        self._joined = {path for path in shared if path.is_file() and path.stat().st_size}

    def write(self, results: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns them as they were stored."""
        stored = [_storable(place, result) for place, result in zip(self._places, results, strict=True)]
        contents: dict[Path, dict[str, NDArray[Any]]] = {}
        for place, array in zip(self._places, stored, strict=True):
            contents.setdefault(place.path, {})[place.name or _UNNAMED] = array
        files.write_all({path: self._writer(path, arrays) for path, arrays in contents.items()})
        return stored

    def _writer(self, path: Path, arrays: Mapping[str, NDArray[Any]]) -> Callable[[BinaryIO], None]:
        if write := _WITH_NAMES.get(Place(path).extension):
            return partial(write, arrays=arrays, beside_those_of=path if path in self._joined else None)
        return partial(numpy_files.write_npy, array=arrays[_UNNAMED])


def _with_its_name(place: Place) -> Place:
    """A result with no name replaces its file, which must then hold no more than one array."""
    if place.name or place.extension not in _WITH_NAMES or not place.path.is_file():
        return place
    names: list[str] = []
    with suppress(OptionError), place.path.open("rb") as file:
        is_npz = place.extension == ".npz"
        names = numpy_files.names_in(place.path, file) if is_npz else safetensors_files.names_in(place.path)
    if len(names) > 1:
        raise OptionError(f"{place} holds {listed(names)}, which would be lost. Write -o {place}:NAME to keep them.")
    return Place(place.path, *names)


def _storable(place: Place, result: NDArray[Any]) -> NDArray[Any]:
    if place.extension != ".safetensors":  # NumPy's files have no name for bfloat16 or float8, but float32 holds them
        return result if hasattr(np, result.dtype.name) else result.astype(np.float32)
    if not safetensors_files.can_hold(result.dtype):
        raise OptionError(f"{place} cannot hold {result.dtype}. Write the result to a .npy or .npz file.")
    return result
