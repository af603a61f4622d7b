"""The Python half of native/xla_handler.c. It sees each GPU call once, and runs the others itself."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilemm.backends.base import Executable
from tilemm.backends.cuda import driver
from tilemm.errors import DeviceError, DTypeError
from tilemm.frameworks.xla.custom_call import PORTABLE_TARGET, RESERVING_TARGET, CustomCall
from tilemm.frameworks.xla.executables import Buffer, bound_to
from tilemm.interop.base import HOST
from tilemm.ir import dtypes
from tilemm.ir.shapes import Shape
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.native.loading import extension_for
from tilemm.runtime.placement import device_name

Described = tuple[int, Shape, int]  # a buffer's type, shape and address

# By their numbers in XLA's PrimitiveType.
TYPES = {
    **{1: dtypes.BOOL, 2: dtypes.INT8, 3: dtypes.INT16, 4: dtypes.INT32, 5: dtypes.INT64},
    **{6: dtypes.UINT8, 7: dtypes.UINT16, 8: dtypes.UINT32, 9: dtypes.UINT64},
    **{10: dtypes.FLOAT16, 11: dtypes.FLOAT32, 12: dtypes.FLOAT64, 16: dtypes.BFLOAT16},
    **{15: dtypes.COMPLEX64, 18: dtypes.COMPLEX128, 19: dtypes.E5M2, 20: dtypes.E4M3},
}


class Prepared(NamedTuple):
    """With a launcher, the handler keeps it and the scalars, and does not ask again. With none, it calls `run`."""

    workspace_bytes: int  # that it must take from XLA's allocator
    launcher: Any
    scalars: Sequence[Any]
    run: Callable[[int, int], None]  # of that workspace's address, and the stream


@cache
def entry_points() -> dict[tuple[str, bool], int]:
    """The handler's address for each target, on the host (False) and on a GPU (True)."""
    extension = extension_for("A stored call")
    addresses = extension.connect_xla(prepare)
    atexit.register(extension.disconnect_xla)
    return {
        (RESERVING_TARGET if reserves else PORTABLE_TARGET, on_gpu): address
        for (on_gpu, reserves), address in addresses.items()
    }


def launcher_of(executable: Executable) -> Any:
    """None for one that needs Python: on the host, or until it has been tuned."""
    return getattr(executable, "launcher", None)


_loaded = lru_cache(maxsize=1024)(CustomCall.from_text)


def prepare(
    text: bytes, operands: Sequence[Described], results: Sequence[Described], on_gpu: bool, reserves: bool
) -> Prepared:
    call, addresses = _loaded(text), [address for _, _, address in (*operands, *results)]
    # XLA's own number for a device is not always CUDA's.
    device = _device_of(addresses) if on_gpu else HOST
    outputs = tuple(map(_buffer, results))
    executable, scalars = bound_to(call, tuple(map(_buffer, operands)), outputs[:-1] if reserves else outputs, device)
    missing_bytes = 0 if reserves else executable.workspace_bytes
    if reserves:
        _check_workspace(outputs[-1], executable.workspace_bytes, device)

    def run(workspace: int, stream: int) -> None:
        if missing_bytes and not on_gpu:  # XLA lends its allocator only on a GPU
            memory = np.empty(missing_bytes + VECTOR_BYTES, np.uint8)
            workspace = memory.ctypes.data + -memory.ctypes.data % VECTOR_BYTES
        executable.run(addresses if reserves else [*addresses, workspace], scalars, stream)

    return Prepared(missing_bytes if on_gpu else 0, launcher_of(executable), scalars, run)


def _device_of(addresses: Sequence[int]) -> int:
    address = next(filter(None, reversed(addresses)), None)  # a result's if it can be: a constant can lie elsewhere
    return driver.device_of(address) if address else driver.current_device_index()


def _buffer(described: Described) -> Buffer:
    code, shape, address = described
    if code not in TYPES:
        raise DTypeError(f"A buffer has XLA's type {code}, which is not supported. Export the call again.")
    return Buffer(TYPES[code], shape, address % VECTOR_BYTES)


def _check_workspace(reserved: Buffer, needed_bytes: int, device: int) -> None:
    if reserved != Buffer(dtypes.UINT8, reserved.shape[:1]) or sum(reserved.shape) < needed_bytes:
        raise DeviceError(
            f"This call needs {needed_bytes} bytes of workspace on {device_name(device)}, and has {reserved}, since it "
            "was compiled for another device or tilemm. Trace it under jax.default_device, or use tilemm.jax.export."
        )
