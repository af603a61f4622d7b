"""Arrays of any other library, through DLPack or `__cuda_array_interface__`.

Neither tells which stream the library will use next. So a call runs on the legacy default stream, after the
producer's work, and ends before it returns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilemm.backends.cuda import driver
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.interop import dlpack
from tilemm.interop.base import HOST, Adapter, Description
from tilemm.interop.dlpack import Memory
from tilemm.interop.numpy_arrays import NumpyAdapter
from tilemm.ir.dtypes import DType, resolve
from tilemm.ir.shapes import Shape
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.plan.tensors import Layout


class _Address(int):
    """It keeps its memory alive for the length of a call. A producer may have made that for this export alone."""

    owner: Any


def read_capsule(capsule: Any) -> Memory:
    """Some libraries number their devices in their own way, so the driver is asked."""
    memory = dlpack.read(capsule)
    return memory if memory.device == HOST or not memory.address else memory._replace(device=_device_of(memory.address))


def _device_of(address: int) -> int:
    index = driver.device_of(address)
    driver.check_context_of(address, driver.device(index))
    return index


def _memory_of(array: Any) -> Memory:
    if hasattr(array, "__dlpack__"):
        return read_capsule(dlpack.export(array))
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise DTypeError(f"A {type(array).__name__} has a mask, which would be lost. Fill it first.")
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    # The type string of a short float that NumPy lacks is ambiguous.
    dtype = resolve(getattr(array, "dtype", None) or interface["typestr"], "An array")
    if not np.dtype(interface["typestr"]).isnative or any(s % dtype.size for s in interface.get("strides") or ()):
        raise DTypeError(f"The elements of a {type(array).__name__} are byte-swapped or misaligned. Copy it first.")
    layout = Layout.contiguous(shape, dtype)._replace(misalignment=address % VECTOR_BYTES)
    if interface.get("strides"):
        layout = layout._replace(strides=tuple(stride // dtype.size for stride in interface["strides"]))
    device = _device_of(address) if address else driver.current_device_index()
    driver.device(device).synchronize(interface.get("stream"))  # with no stream named, all of them
    return Memory(address, layout, device, not read_only)


class ForeignAdapter(Adapter):
    waits = True

    def __init__(self, kind: type) -> None:
        self.library = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        self._homes: dict[int, tuple[Any, Any]] = {}  # for each device, the library's namespace and its name for it

    def memory_of(self, array: Any) -> Memory:
        return _memory_of(array)

    def read(self, array: Any) -> tuple[Any, int, tuple[Any, ...]]:
        memory = self.memory_of(array)
        if not memory.address and 0 not in memory.layout.shape:
            raise DTypeError(f"A {self.library} has elements but no memory. Convert it to a NumPy or CuPy array.")
        address = _Address(memory.address)
        address.owner = memory.owner
        return array, address, (self, memory.layout, memory.device, self.class_of(array))

    def describe(self, array: Any, name: str) -> Description:
        address, layout, device, *_ = self.memory_of(array)
        if address % layout.dtype.real.size:
            raise DTypeError(f"The elements of {name} are not aligned to their size. Copy it first.")
        if hasattr(array, "__array_namespace__"):
            self._homes[device] = array.__array_namespace__(), getattr(array, "device", None)
        return Description(layout, device)

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        expected = Layout.contiguous(shape, dtype)

        def allocate() -> tuple[Any, int]:
            namespace, place = self._homes.get(device, (None, None))
            if not hasattr(namespace, dtype.name):
                raise TraceError(
                    f"A {self.library} offers no __array_namespace__ with {dtype}, so tilemm cannot make one. "
                    "Pass the result's array as out=, and let it overlap no input."
                )
            array = namespace.empty(shape, dtype=getattr(namespace, dtype.name), device=place)
            address, layout, _, writable, _ = memory = self.memory_of(array)
            writable = writable and self._is_its_own(array, memory)
            dense = all(s == e or size == 1 for s, e, size in zip(layout.strides, expected.strides, shape, strict=True))
            if 0 not in shape and not (dense and writable and layout.misalignment == 0):
                raise TraceError(f"A new {self.library} is not writable, row-major and on 16 bytes. Pass one as out=.")
            return array, address

        return allocate

    def workspace_allocator(self, size: int, device: int) -> Callable[[], tuple[Any, int]]:
        if device == HOST:
            return NumpyAdapter().workspace_allocator(size, device)

        def allocate() -> tuple[Any, int]:
            buffer = DeviceBuffer(driver.device(device), size)
            return buffer, buffer.address

        return allocate

    def check_writable(self, out: Any) -> None:
        if not (memory := self.memory_of(out)).writable or not self._is_its_own(out, memory):
            raise ShapeError("out is read-only, or shares only a copy of itself. Pass a writable array, or omit out=.")

    def _is_its_own(self, array: Any, memory: Memory) -> bool:
        """While one export is alive, a copy for a second cannot be at the same address."""
        return 0 in memory.layout.shape or self.memory_of(array).address == memory.address
