"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy

from tilemm.errors import DTypeError
from tilemm.interop.base import Adapter, Description
from tilemm.interop.numpy_arrays import layout_from_bytes
from tilemm.interop.numpy_dialect import LikeNumpy
from tilemm.ir.dtypes import DType
from tilemm.ir.shapes import Shape
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.tracing.dialect import Dialect, Library


class CupyAdapter(Adapter):
    library = "CuPy"
    truncates_into_out = False

    def read(self, array: Any) -> tuple[Any, int, tuple[Any, ...]]:
        memory = array.data
        address = memory.ptr
        return array, address, (self, array.shape, array.strides, array.dtype, memory.device_id, address % VECTOR_BYTES)

    def describe(self, array: Any, name: str) -> Description:
        layout = layout_from_bytes(array, array.data.ptr, name)
        if any(count % layout.dtype.size for count in (array.data.ptr, *array.strides)):
            raise DTypeError(
                f"The elements of {name} are not aligned to their size, so a GPU cannot read them. Copy it first."
            )
        return Description(layout, array.data.device_id)

    def dialect(self, array: Any) -> Dialect:
        return LikeNumpy(Library.OTHER, type(array))

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        def allocate() -> tuple[Any, int]:
            if cupy.cuda.runtime.getDevice() != device:
                with cupy.cuda.Device(device):
                    return allocate()
            array = cupy.empty(shape, dtype.numpy)
            return array, array.data.ptr

        return allocate

    def stream_getter(self, device: int) -> Callable[[], int]:
        return lambda: cupy.cuda.get_current_stream(device).ptr
