"""The GPU backend, for arrays that are on the device and for host arrays that are copied there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilemm.backends.base import Executable, host_view
from tilemm.backends.cuda import tuning
from tilemm.backends.cuda.driver import Device
from tilemm.backends.cuda.launcher import CudaExecutable
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.fusion.chain import Chain
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.options import Options
from tilemm.plan.planner import plan
from tilemm.plan.tensors import Layout


class CudaBackend:
    def __init__(self, device: Device) -> None:
        self._device = device

    def prepare(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> Executable:
        if options.tune:
            return tuning.TunedExecutable(self._device, chain, layouts, options)
        return CudaExecutable(self._device, plan(chain, layouts, self._device.target, options))

    def explain(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> str:
        if options.tune:
            return str(tuning.remembered_plan(self._device, chain, layouts, options))
        return str(plan(chain, layouts, self._device.target, options))


class CopyingBackend:
    """Runs host arrays on a GPU. A call returns when the result is back."""

    def __init__(self, device: Device) -> None:
        self._device, self._inner = device, CudaBackend(device)

    def prepare(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> Executable:
        on_device = _device_layouts(chain, layouts)
        inner = self._inner.prepare(chain, on_device, options)
        return _CopyingExecutable(self._device, inner, list(zip(layouts, on_device, strict=True)), chain.arrays)

    def explain(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> str:
        inner = self._inner.explain(chain, _device_layouts(chain, layouts), options)
        return f"{inner}\nThe arrays are copied to the GPU, and the results back."


def _device_layouts(chain: Chain, layouts: Sequence[Layout]) -> list[Layout]:
    """An array is packed if it has gaps or runs backwards, unless the chain relies on its strides."""

    def on_device(number: int, layout: Layout) -> Layout:
        start, end = layout.span
        is_compact = start == 0 and end <= 2 * math.prod(layout.shape) * layout.dtype.size
        if number in chain.merged or (number < chain.arrays and is_compact):
            return layout._replace(misalignment=-start % VECTOR_BYTES)
        return Layout.contiguous(layout.shape, layout.dtype)

    return [on_device(number, layout) for number, layout in enumerate(layouts)]


class _Copy:
    """An array on the host, and its memory on the device."""

    def __init__(self, device: Device, address: int, on_host: Layout, on_device: Layout) -> None:
        self._host_address, self._on_host, self._on_device = address, on_host, on_device
        self._start, end = on_device.span
        self.buffer = DeviceBuffer(device, end - self._start)
        self.address = self.buffer.address - self._start

    def upload(self) -> None:
        if self._on_device.strides == self._on_host.strides:
            self.buffer.upload(self._host_address + self._start, self.buffer.size)
        else:
            packed = np.ascontiguousarray(host_view(self._host_address, self._on_host))
            self.buffer.upload(packed.ctypes.data, self.buffer.size)

    def download(self) -> None:
        result = host_view(self._host_address, self._on_host)
        if result.flags.c_contiguous:
            self.buffer.download(result)
        else:  # what lies between its elements is not ours to write
            self.buffer.download(memory := np.empty(self.buffer.size, np.uint8))
            result[...] = host_view(memory.ctypes.data - self._start, self._on_device)


class _CopyingExecutable:
    workspace_bytes = 0

    def __init__(self, device: Device, inner: Executable, layouts: list[tuple[Layout, Layout]], inputs: int) -> None:
        """`layouts` has each array's on the host and on the device."""
        self._device, self._inner, self._layouts, self._inputs = device, inner, layouts, inputs

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        with ExitStack() as cleanup:
            copies = []
            for address, layouts in zip(addresses, self._layouts, strict=False):
                copies.append(_Copy(self._device, address, *layouts))
                cleanup.callback(copies[-1].buffer.free)
            workspace = DeviceBuffer(self._device, self._inner.workspace_bytes)
            cleanup.callback(workspace.free)
            for address, copy in zip(addresses[: self._inputs], copies, strict=False):
                if address:  # a backward pass gets no memory for the arrays that it does not read
                    copy.upload()
            self._inner.run([*(copy.address for copy in copies), workspace.address], scalars, 0)
            for copy in copies[self._inputs :]:
                copy.download()
