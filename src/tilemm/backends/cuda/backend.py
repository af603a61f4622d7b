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
from tilemm.plan.options import Options
from tilemm.plan.planner import plan
from tilemm.plan.problem import Layout
from tilemm.program.stages import Stage


class CudaBackend:
    def __init__(self, device: Device) -> None:
        self._device = device

    def prepare(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> Executable:
        if options.tune:
            return tuning.TunedExecutable(self._device, stage, arrays, result, options)
        return CudaExecutable(self._device, plan(stage, arrays, result, self._device.target, options))

    def explain(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> str:
        if options.tune:
            return str(tuning.remembered_plan(self._device, stage, arrays, result, options))
        return str(plan(stage, arrays, result, self._device.target, options))


class CopyingBackend:
    """Runs host arrays on a GPU. A call returns when the result is back."""

    def __init__(self, device: Device) -> None:
        self._device, self._inner = device, CudaBackend(device)

    def prepare(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> Executable:
        inner = self._inner.prepare(stage, *_device_layouts(arrays, result), options)
        return _CopyingExecutable(self._device, inner, arrays, result)

    def explain(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> str:
        inner = self._inner.explain(stage, *_device_layouts(arrays, result), options)
        return f"{inner}\nThe arrays are copied to the GPU, and the result back."


def _device_layouts(arrays: Sequence[Layout], result: Layout) -> tuple[list[Layout], Layout]:
    """An array keeps its strides, unless most of the memory that it spans is not its own."""

    def on_device(layout: Layout) -> Layout:
        start, end = layout.span
        if start == 0 and end <= 2 * math.prod(layout.shape) * layout.dtype.size:
            return layout._replace(misalignment=0)
        return Layout.contiguous(layout.shape, layout.dtype)

    return [on_device(layout) for layout in arrays], Layout.contiguous(result.shape, result.dtype)


class _CopyingExecutable:
    workspace_bytes = 0

    def __init__(self, device: Device, inner: Executable, arrays: Sequence[Layout], result: Layout) -> None:
        self._device, self._inner, self._arrays, self._result = device, inner, arrays, result
        self._device_arrays, self._device_result = _device_layouts(arrays, result)

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        with ExitStack() as cleanup:
            buffers = []
            for size in (*(layout.span[1] for layout in (*self._device_arrays, self._device_result)), self._inner.workspace_bytes):
                buffers.append(DeviceBuffer(self._device, size))
                cleanup.callback(buffers[-1].free)
            for address, layout, on_device, buffer in zip(addresses, self._arrays, self._device_arrays, buffers, strict=False):
                view = host_view(address, layout)
                source = view if on_device.strides == layout.strides else np.ascontiguousarray(view)
                buffer.upload(source.ctypes.data, buffer.size)
            self._inner.run([buffer.address for buffer in buffers], scalars, 0)
            result = host_view(addresses[len(self._arrays)], self._result)
            dense = result if result.flags.c_contiguous else np.empty(result.shape, result.dtype)
            buffers[-2].download(dense)
            if dense is not result:
                result[...] = dense
