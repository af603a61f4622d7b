"""The CUDA driver: finding it, its devices and their contexts, and its errors."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tilemm.errors import DeviceError, counted
from tilemm.plan.target import OLDEST_GENERATION, Target

_ON_THE_CPU = "Host arrays run on the CPU by default, and device='emulator' runs the kernels without a GPU."
_FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child. "
    "Start workers with multiprocessing.get_context('spawn')."
)
_OUT_OF_MEMORY, _NOT_INITIALISED = 2, 3  # values of CUresult
_OLDEST_CUDA = 12000
_started_in: int | None = None  # the process


def bindings(name: str) -> Any:
    try:
        return getattr(__import__("cuda.bindings", fromlist=[name]), name)
    except ImportError as error:
        raise DeviceError(
            f"cuda-bindings cannot be imported ({error}). On Linux or Windows, run `pip install cuda-bindings`. "
            f"{_ON_THE_CPU}"
        ) from None


def api() -> Any:
    """The initialised driver's functions. Each returns its status first: see `check`."""
    global _started_in
    driver = bindings("driver")
    if _started_in is None:
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError):  # with no driver at all, the bindings raise
            raise DeviceError(f"No NVIDIA driver was found. Install one, version 525 or later. {_ON_THE_CPU}") from None
        if status == _NOT_INITIALISED:
            raise DeviceError(_FORKED)
        if status:
            raise DeviceError(
                f"CUDA found no usable GPU ({status.name}). Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. {_ON_THE_CPU}"
            )
        _started_in = os.getpid()
    elif _started_in != os.getpid():
        raise DeviceError(_FORKED)
    return driver


def check(returned: tuple[Any, ...], doing: str) -> Any:
    """The value of a driver call that succeeded."""
    status, *values = returned
    if not status:
        return values[0] if len(values) == 1 else values
    raise error_from(status, doing)


def error_from(status: int, doing: str) -> DeviceError:
    if _started_in != os.getpid():
        return DeviceError(_FORKED)
    if status == _OUT_OF_MEMORY:
        return DeviceError(f"The GPU ran out of memory while {doing}. Free some, or split the call.")
    try:
        name = api().CUresult(status).name
    except ValueError:  # the driver is newer than the bindings
        name = f"error {status}"
    return DeviceError(
        f"CUDA reported {name} while {doing}. Errors are asynchronous, so an earlier kernel can be the "
        "cause: CUDA_LAUNCH_BLOCKING=1 shows which."
    )


def version() -> tuple[int, int]:
    """The newest CUDA that the driver can run."""
    number = check(api().cuDriverGetVersion(), "asking for its version")
    return number // 1000, number % 1000 // 10


def device_count() -> int:
    """0 where there is no driver."""
    try:
        return int(check(api().cuDeviceGetCount(), "counting devices"))
    except DeviceError:
        return 0


def current_device_index() -> int:
    status, handle = api().cuCtxGetDevice()
    return 0 if status else int(handle)


@cache
def entry_point(name: str) -> int:
    """The address of a driver function as CUDA 12.0 has it."""
    address, _ = check(api().cuGetProcAddress(name.encode(), _OLDEST_CUDA, 0), f"looking up {name}")
    if not address:
        raise DeviceError(f"This driver has no {name}. Install driver 525 or later.")
    return int(address)


@cache
def function_of_cuda_12(name: str, *argument_types: Any) -> Callable[..., tuple[int]]:
    """An entry point, on plain addresses. It returns its status in a tuple, as the bindings do."""
    function = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(entry_point(name))
    return lambda *args: (function(*args),)


def check_context_of(address: int, owner: Device) -> None:
    """For another library's memory. Work in a context of its own is not ordered with that in ours."""
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    status, context = api().cuPointerGetAttribute(attribute, address)
    if not status and int(context) not in (0, int(owner.context), int(api().cuCtxGetCurrent()[1])):
        raise DeviceError(
            "An array belongs to a CUDA context that is neither the current one nor its device's primary one. "
            "Make its context current during the call."
        )


def device_of(address: int) -> int:
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(api().cuPointerGetAttribute(attribute, address), "finding an array's device"))


class Device:
    """A GPU and its primary context, which is the one that every framework uses."""

    def __init__(self, index: int) -> None:
        driver = api()
        if index >= (count := device_count()):
            raise DeviceError(f"There is no cuda:{index}: this machine has {counted(count, 'GPU')}, numbered from 0.")
        self.index = index
        self.handle = check(driver.cuDeviceGet(index), "opening the device")
        name = check(driver.cuDeviceGetName(128, self.handle), "reading its name").split(b"\0")[0].decode()
        generation = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        if generation < OLDEST_GENERATION:
            raise DeviceError(
                f"{name} is sm_{generation}, and tilemm needs sm_{OLDEST_GENERATION} or later. {_ON_THE_CPU}"
            )
        sms, shared_bytes = map(self._attribute, ("MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        # Its clocks count kilohertz, and memory moves a bit on each wire twice in a cycle.
        bandwidth = 2 * self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8_000_000
        l2_bytes, megahertz = self._attribute("L2_CACHE_SIZE"), self._attribute("CLOCK_RATE") // 1000
        self.target = Target(name, generation, sms, shared_bytes, l2_bytes, megahertz, bandwidth)
        self.arch = self.target.arch
        self.context = check(driver.cuDevicePrimaryCtxRetain(self.handle), "opening its context")

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(api().cuDeviceGetAttribute(attribute, self.handle), "reading its limits"))

    def synchronize(self, stream: int | None) -> None:
        """Waits for one stream, or for all."""
        with self.current() as driver:
            check(driver.cuCtxSynchronize() if stream is None else driver.cuStreamSynchronize(stream), "waiting for it")

    @contextmanager
    def current(self) -> Iterator[Any]:
        """Gives the driver's functions, with this device current. The caller's own device is restored.

        A context of the same device stays, since the caller's streams may belong to it, as under a green context.
        """
        driver = api()
        status, handle = driver.cuCtxGetDevice()
        if not status and int(handle) == int(self.handle):
            yield driver
            return
        check(driver.cuCtxPushCurrent(self.context), "entering its context")
        try:
            yield driver
        finally:
            driver.cuCtxPopCurrent()


@cache
def device(index: int) -> Device:
    return Device(index)
