"""NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemm.errors import DTypeError, ShapeError
from tilemm.interop.base import HOST, Adapter, Description
from tilemm.interop.numpy_dialect import NumpyDialect
from tilemm.ir.dtypes import DType, resolve
from tilemm.ir.shapes import Shape
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.plan.tensors import Layout
from tilemm.tracing.dialect import Dialect


def layout_from_bytes(array: Any, address: int, name: str) -> Layout:
    """For libraries whose strides count bytes."""
    dtype = resolve(array.dtype.name, name)
    strides = tuple(stride // dtype.size for stride in array.strides)
    return Layout(tuple(array.shape), strides, dtype, address % VECTOR_BYTES)


class NumpyAdapter(Adapter):
    library = "NumPy"
    truncates_into_out = False

    def read(self, array: Any) -> tuple[Any, int, tuple[Any, ...]]:
        dtype = array.dtype
        # NumPy aligns a complex array only to its parts, so a stride can end between two of them.
        if not (dtype.isnative and array.flags.aligned) or (
            dtype.kind == "c" and math.gcd(*array.strides) % dtype.itemsize
        ):
            array = array.astype(dtype := dtype.newbyteorder("="))
        address = array.ctypes.data
        return array, address, (type(array), array.shape, array.strides, dtype, address % VECTOR_BYTES)

    def describe(self, array: Any, name: str) -> Description:
        if hasattr(array, "mask"):
            raise DTypeError(f"{name} is a masked array, and its mask would be lost. Pass {name}.filled(0).")
        return Description(layout_from_bytes(array, array.ctypes.data, name), HOST)

    def dialect(self, array: Any) -> Dialect:
        return NumpyDialect()

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        def allocate() -> tuple[Any, int]:
            array = np.empty(shape, dtype.numpy)
            if array.ctypes.data % VECTOR_BYTES:  # malloc aligns this far on common systems only
                spare = np.empty(math.prod(shape) * dtype.size + VECTOR_BYTES, np.uint8)
                array = np.ndarray(shape, dtype.numpy, spare, -spare.ctypes.data % VECTOR_BYTES)
            return array, array.ctypes.data

        return allocate

    def check_writable(self, out: Any) -> None:
        if not out.flags.writeable:
            raise ShapeError("out is read-only. Pass a writable array, or omit out= to get a new one.")
