"""Device memory of our own, for calls that have no framework to allocate it."""

from __future__ import annotations

import weakref
from typing import Any

from numpy.typing import NDArray

from tilemm.backends.cuda.driver import Device, check


class DeviceBuffer:
    """Freed by `free`, or when it is no longer referenced. Copies are synchronous."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, size
        with device.current() as driver:
            self.address = int(check(driver.cuMemAlloc(max(size, 1)), f"allocating {size} bytes"))
        self.free = weakref.finalize(self, _free, device, self.address)
        self.free.atexit = False

    def upload(self, address: int, size: int, offset: int = 0) -> None:
        if size:
            with self.device.current() as driver:
                check(driver.cuMemcpyHtoD(self.address + offset, address, size), "copying to the GPU")
                # The copy can still be on its way, and only the legacy stream would wait for it.
                check(driver.cuStreamSynchronize(0), "copying to the GPU")

    def fill(self, byte: int) -> None:
        with self.device.current() as driver:
            check(driver.cuMemsetD8(self.address, byte, self.size), "filling memory")
            check(driver.cuStreamSynchronize(0), "filling memory")

    def download(self, into: NDArray[Any], offset: int = 0) -> None:
        """`into` must be dense."""
        if into.nbytes:
            with self.device.current() as driver:
                check(driver.cuMemcpyDtoH(into.ctypes.data, self.address + offset, into.nbytes), "copying from the GPU")


def _free(device: Device, address: int) -> None:
    """The garbage collector can call this in the middle of a graph capture, which a plain free would spoil."""
    with device.current() as driver:
        _, mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        driver.cuMemFree(address)
        driver.cuThreadExchangeStreamCaptureMode(mode)
