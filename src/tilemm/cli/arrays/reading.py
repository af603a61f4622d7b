"""Reads one array, or says why it cannot."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tilemm.cli.arrays import numpy_files, safetensors_files
from tilemm.cli.arrays.places import Place, listed
from tilemm.errors import OptionError
from tilemm.ir.dtypes import ARRAY_TYPES

_ZIP, _PICKLE = b"PK", b"\x80"


def read_array(place: Place) -> NDArray[Any]:
    try:
        with place.path.open("rb") as file:
            array = _read(place, file if file.seekable() else io.BytesIO(file.read()))
    except OSError as error:
        raise OptionError(f"{place.path} cannot be read: {error.strerror or error}. Check the path.") from None
    if array.dtype.name in ARRAY_TYPES:
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind == "V" and not array.dtype.names:
        raise OptionError(
            f"{place} holds bytes with no type, which is how NumPy saves bfloat16 and float8. Save it as .safetensors."
        )
    raise OptionError(f"{place} holds {array.dtype}, which is not one of tilemm's number types. Save it as float32.")


def _read(place: Place, file: IO[bytes]) -> NDArray[Any]:
    path, start = place.path, file.read(len(np.lib.format.MAGIC_PREFIX))
    file.seek(0)
    if start == np.lib.format.MAGIC_PREFIX:  # 0.1.0 wrote that under any extension
        if place.name:
            raise OptionError(f"{path} is really a .npy file, whose array has no name. Leave out ':{place.name}'.")
        return numpy_files.read_npy(path, file)
    if place.extension == ".safetensors":
        return safetensors_files.read(path, _chosen(place, safetensors_files.names_in(path)))
    if start.startswith(_ZIP):
        return numpy_files.read_member(path, file, _chosen(place, numpy_files.names_in(path, file)))
    fault = (
        "is a pickle, which could run code" if start.startswith(_PICKLE) else "is not a .npy, .npz or .safetensors file"
    )
    raise OptionError(f"{path} {fault}. Save the array with numpy.save, numpy.savez or safetensors.")


def _chosen(place: Place, names: Sequence[str]) -> str:
    if not names:
        raise OptionError(f"{place.path} holds no arrays that tilemm can read. Save them as .npz or .safetensors.")
    if place.name is None and len(names) > 1:
        raise OptionError(f"{place} holds {listed(names)}. Name one, as in {Place(place.path, names[0])}.")
    if place.name is not None and place.name not in names:
        raise OptionError(f"{place.path} has no array {place.name!r}. Name one of {listed(names)}.")
    return place.name or names[0]
