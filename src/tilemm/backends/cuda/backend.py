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
    """An input keeps its strides, unless most of the memory that it spans is not its own."""

    def on_device(number: int, layout: Layout) -> Layout:
        start, end = layout.span
        if number < chain.arrays and start == 0 and end <= 2 * math.prod(layout.shape) * layout.dtype.size:
            return layout._replace(misalignment=0)
        return Layout.contiguous(layout.shape, layout.dtype)

    return [on_device(number, layout) for number, layout in enumerate(layouts)]


class _CopyingExecutable:
    workspace_bytes = 0

    def __init__(self, device: Device, inner: Executable, layouts: list[tuple[Layout, Layout]], inputs: int) -> None:
        """`layouts` has each array's on the host and on the device."""
        self._device, self._inner, self._layouts, self._inputs = device, inner, layouts, inputs

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        with ExitStack() as cleanup:
            buffers = []
            for size in (*(on_device.span[1] for _, on_device in self._layouts), self._inner.workspace_bytes):
                buffers.append(DeviceBuffer(self._device, size))
                cleanup.callback(buffers[-1].free)
            arrays = list(zip(addresses, self._layouts, buffers, strict=False))[: len(self._layouts)]
            for address, (layout, on_device), buffer in arrays[: self._inputs]:
                if address:  # a backward pass gets no memory for the arrays that it does not read
                    view = host_view(address, layout)
                    source = view if on_device.strides == layout.strides else np.ascontiguousarray(view)
                    buffer.upload(source.ctypes.data, buffer.size)
            self._inner.run([buffer.address for buffer in buffers], scalars, 0)
            for address, (layout, _), buffer in arrays[self._inputs :]:
                result = host_view(address, layout)
                dense = result if result.flags.c_contiguous else np.empty(result.shape, result.dtype)
                buffer.download(dense)
                if dense is not result:
                    result[...] = dense
