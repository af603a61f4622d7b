"""GPU arrays that need no framework. Fused functions take them through the same path as any other array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.backends.cuda.graphs import Stream
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.bench.cases import with_layout
from tilemm.interop.base import Adapter, Description
from tilemm.interop.numpy_arrays import layout_from_bytes
from tilemm.interop.registry import ADAPTERS
from tilemm.ir.dtypes import DType
from tilemm.ir.shapes import Shape
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.plan.tensors import Layout


@dataclass(frozen=True)
class DeviceArray:
    buffer: DeviceBuffer
    offset: int  # in bytes
    layout: Layout

    @staticmethod
    def empty(stream: Stream, layout: Layout) -> DeviceArray:
        return DeviceArray(DeviceBuffer(stream.device, layout.span[1]), 0, layout)

    @staticmethod
    def copy_of(stream: Stream, dense: NDArray[Any]) -> DeviceArray:
        """The array must be dense, in any order of its axes."""
        buffer = DeviceBuffer(stream.device, dense.nbytes)
        buffer.upload(dense.ctypes.data, dense.nbytes)
        return DeviceArray(buffer, 0, layout_from_bytes(dense, 0, "an input"))

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    def on_host(self) -> NDArray[Any]:
        """The array must be dense."""
        memory = np.empty(self.layout.span[1], np.uint8)
        self.buffer.download(memory, self.offset)
        return with_layout(memory, self.layout)


class DeviceArrayAdapter(Adapter):
    """All work is on one stream, so a call can have the same workspace every time, as under a caching allocator."""

    library = "tilemm"

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def read(self, array: DeviceArray) -> tuple[Any, int, tuple[Any, ...]]:
        return array, array.address, (self, array.layout, array.address % VECTOR_BYTES)

    def describe(self, array: DeviceArray, name: str) -> Description:
        return Description(array.layout._replace(misalignment=array.address % VECTOR_BYTES), array.buffer.device.index)

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        made: list[DeviceArray] = []

        def allocate() -> tuple[Any, int]:
            if not made:
                made.append(DeviceArray.empty(self.stream, Layout.contiguous(shape, dtype)))
            return made[0], made[0].address

        return allocate

    def stream_getter(self, device: int) -> Callable[[], int]:
        return lambda: self.stream.handle


def use_stream(stream: Stream) -> None:
    """Calls on DeviceArrays run on this stream from now on. A result is valid until the next call of its kind."""
    ADAPTERS[DeviceArray] = DeviceArrayAdapter(stream)
