"""Decides where a call runs."""

from __future__ import annotations

from collections.abc import Sequence

from tilemm.backends.base import Backend
from tilemm.backends.cpu.backend import CpuBackend
from tilemm.backends.cuda import driver
from tilemm.errors import DeviceError
from tilemm.interop.base import HOST


def device_name(device: int) -> str:
    return "the CPU" if device == HOST else f"cuda:{device}"


def common_device(names: Sequence[str], devices: Sequence[int]) -> int:
    for name, device in zip(names, devices, strict=True):
        if device != devices[0]:
            raise DeviceError(
                f"{names[0]} is on {device_name(devices[0])} and {name} is on {device_name(device)}. "
                "Move them to one device: tilemm does not copy between devices."
            )
    return devices[0]


def backend_for(asked: str | None, home: int) -> Backend:
    """`home` is where the arrays are. The GPU and emulator backends are imported only when they are used."""
    kind, _, detail = (asked or ("cpu" if home == HOST else "cuda")).partition(":")
    if home != HOST and (kind != "cuda" or int(detail or home) != home):
        raise DeviceError(
            f"device={asked!r} was asked for, but the arrays are on {device_name(home)}. "
            "Move them, or leave device out: only host arrays are ever copied."
        )
    if kind == "cpu":
        return CpuBackend()
    if kind == "emulator":
        from tilemm.backends.emulator.backend import EmulatorBackend

        return EmulatorBackend(emulated_generation(detail))
    from tilemm.backends.cuda import backend

    return backend.CopyingBackend(cuda_device(detail)) if home == HOST else backend.CudaBackend(driver.device(home))


def cuda_device(number: str) -> driver.Device:
    """From what follows "cuda:" in a device's name."""
    return driver.device(int(number) if number else driver.current_device_index())


def emulated_generation(detail: str) -> int:
    """From what follows "emulator:" in a device's name. By default it is Hopper."""
    return int(detail.removeprefix("sm_") or 90)
