"""Reads a DLPack capsule. It is never consumed, so its producer stays the owner of the memory."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from tilemm.errors import DeviceError, DTypeError
from tilemm.interop.base import HOST
from tilemm.ir.dtypes import resolve
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.plan.tensors import Layout

_HOST_DEVICES, _GPU_DEVICES = (1, 3), (2, 13)  # plain and pinned; plain and managed
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_TYPE_NAMES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY, _COPIED = 1, 2
LEGACY_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device", ctypes.c_int32)),
        *(("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64))),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set the argument types of the shared ones.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Memory(NamedTuple):
    address: int
    layout: Layout
    device: int
    writable: bool
    owner: Any = None  # the memory lives only as long as this


def export(array: Any) -> Any:
    """The array's capsule. On a GPU, its producer makes the legacy default stream wait for the values."""
    stream = {"stream": LEGACY_STREAM} if array.__dlpack_device__()[0] in _GPU_DEVICES else {}
    try:
        try:
            return array.__dlpack__(**stream, max_version=(1, 0), copy=False)
        except TypeError:  # a producer from before DLPack 1.0
            return array.__dlpack__(**stream)
    except BufferError as error:
        raise DTypeError(f"A {type(array).__name__} refused to share its memory ({error}). Copy it first.") from None


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """Its tensor and flags, which live as long as it does."""
    name = _name_of(capsule)
    if name != b"dltensor_versioned":
        return _Tensor.from_address(_pointer_of(capsule, name)), 0
    managed = _Versioned.from_address(_pointer_of(capsule, name))
    return managed.tensor, managed.flags


def locate(capsule: Any) -> tuple[int, int]:
    """The address and the device, for a caller that knows the rest."""
    return _place_of(_open(capsule)[0])


def _place_of(tensor: _Tensor) -> tuple[int, int]:
    return tensor.data + tensor.byte_offset, HOST if tensor.device_type in _HOST_DEVICES else tensor.device


def read(capsule: Any) -> Memory:
    tensor, flags = _open(capsule)
    if tensor.device_type not in (*_HOST_DEVICES, *_GPU_DEVICES):
        raise DeviceError(f"An array is on DLPack's device type {tensor.device_type}. Move it to the CPU or to CUDA.")
    if flags & _COPIED or tensor.lanes != 1:
        raise DTypeError("An array's memory is not its plain elements. Convert it to a NumPy or CuPy array.")
    dtype = resolve(_TYPE_NAMES.get(tensor.code, f"DLPack's type {tensor.code}").format(tensor.bits), "An array")
    (address, device), shape = _place_of(tensor), tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else Layout.contiguous(shape, dtype).strides
    return Memory(
        address, Layout(shape, strides, dtype, address % VECTOR_BYTES), device, not flags & _READ_ONLY, capsule
    )
