"""Loads a plan's kernels, and describes its launches to the compiled launcher in `native/`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from tilemm.backends.cuda import nvrtc
from tilemm.backends.cuda.driver import Device, api, check, entry_point, error_from, version
from tilemm.errors import DeviceError
from tilemm.kernels.kernel import Kernel
from tilemm.native.loading import launcher_class
from tilemm.plan.launch import Launch, Plan
from tilemm.plan.parameters import TensorMap

ENTRY_POINTS = (
    *("cuCtxGetCurrent", "cuCtxGetDevice", "cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress", "cuLaunchKernelEx"),
)
_GRAPHS_HOLD_DEPENDENT_LAUNCHES = 12, 3  # the edge that stands for one came with this CUDA

# Never unloaded, since a CUDA graph can hold a kernel for as long as the process lives.
_functions: dict[tuple[int, Kernel], int] = {}


def load(device: Device, kernels: Iterable[Kernel]) -> None:
    """Compiles what the disk cache lacks, in parallel: NVRTC releases the GIL."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if (device.index, kernel) not in _functions]
    if not missing:
        return
    nvrtc.version()  # so that this thread loads it, and not several at once
    with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
        cubins = list(pool.map(lambda kernel: nvrtc.cached_cubin(kernel.source(), device.arch), missing))
    with device.current() as driver:
        for kernel, cubin in zip(missing, cubins, strict=True):
            library = check(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0), "loading a kernel")
            handle = check(driver.cuLibraryGetKernel(library, kernel.name.encode()), "loading a kernel")
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(
                driver.cuKernelSetAttribute(limit, device.target.shared_bytes, handle, device.handle),
                "loading a kernel",
            )
            # This loads it now, and not in the middle of a capture. A launch takes the handle, which suits any context.
            check(driver.cuKernelGetFunction(handle), "loading a kernel")
            _functions[device.index, kernel] = int(handle)


class CudaExecutable:
    def __init__(self, device: Device, plan: Plan) -> None:
        make_launcher = launcher_class()  # first, so that nothing is compiled in vain
        load(device, (launch.kernel for launch in plan.launches))
        self.workspace_bytes = plan.workspace_bytes
        cuda = version()
        self.launcher = make_launcher(
            {name: entry_point(name) for name in ENTRY_POINTS},
            int(device.handle),
            int(device.context),
            tuple(_described(launch, _functions[device.index, launch.kernel], cuda) for launch in plan.launches),
            partial(_error, [launch.parameters.maps for launch in plan.launches]),
        )
        self.run: Any = self.launcher.run  # with no Python between it and its caller


def _described(launch: Launch, function: int, cuda: tuple[int, int]) -> tuple[Any, ...]:
    """As native/plan_parser.c reads it."""
    parameters = launch.parameters
    return (
        function,
        launch.blocks,
        launch.kernel.config.threads,
        launch.shared_bytes,
        _attributes(launch.kernel.generation, launch.starts_early, launch.cluster, cuda),
        parameters.data,
        parameters.pointers,
        tuple((place, number, dtype.size) for place, number, dtype in parameters.scalars),
        tuple(_described_map(place, spec) for place, spec in parameters.maps),
    )


@cache
def _attributes(
    generation: int, starts_early: bool, cluster: int, cuda: tuple[int, int]
) -> tuple[tuple[int, ...], ...]:
    """Each is its id, and then the numbers of its value."""
    ids = api().CUlaunchAttributeID
    attributes: list[tuple[int, ...]] = []
    # Only those kernels wait for their predecessor themselves.
    if starts_early and generation >= 90 and cuda >= _GRAPHS_HOLD_DEPENDENT_LAUNCHES:
        attributes.append((int(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), 1))
    if cluster > 1:
        attributes.append((int(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), cluster, 1, 1))
    return tuple(attributes)


def _described_map(place: int, spec: TensorMap) -> tuple[Any, ...]:
    element = "TFLOAT32" if spec.rounds_to_tf32 else f"UINT{8 * spec.element_bytes}"  # which TMA only moves
    choices = _map_choices(element, spec.swizzle_bytes)
    return (place, spec.buffer, spec.offset), spec.sizes, spec.strides, (*spec.box, 1, 1), *choices


@cache
def _map_choices(element: str, swizzle_bytes: int) -> tuple[int, ...]:
    driver = api()
    choices = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # 256 gains nothing
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return tuple(map(int, choices))


def _error(
    maps: list[tuple[tuple[int, TensorMap], ...]], fault: str, status: int, launch: int, number: int
) -> DeviceError:
    if fault == "address":
        return DeviceError("An array that a kernel needs has no memory. Pass one whose memory has not been freed.")
    if fault == "map":
        return error_from(status, f"describing an array to TMA as {maps[launch][number][1]}")
    return error_from(status, "entering its context" if fault == "context" else "launching a kernel")
