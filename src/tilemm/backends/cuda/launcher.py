"""Loads a plan's kernels and launches them. `run` is the hot path: it only fills in addresses and launches."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tilemm.backends.cuda import nvrtc
from tilemm.backends.cuda.driver import Device, api, check, function_of_cuda_12, version
from tilemm.kernels.kernel import Kernel
from tilemm.plan.launch import Launch, Plan
from tilemm.plan.parameters import TENSOR_MAP_BYTES, TensorMap

_put_address = struct.Struct("Q").pack_into
_UNSIGNED, _TFLOAT32 = {1: 0, 2: 1, 4: 2, 8: 4}, 11  # a tensor map's types. It only moves the first.
_GRAPHS_HOLD_DEPENDENT_LAUNCHES = 12, 3  # the edge that stands for one came with this CUDA

# Never unloaded, since a CUDA graph can hold a kernel for as long as the process lives.
_functions: dict[tuple[int, Kernel], Any] = {}


def load(device: Device, kernels: Iterable[Kernel]) -> None:
    """Compiles what the disk cache lacks, in parallel: NVRTC releases the GIL."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if (device.index, kernel) not in _functions]
    if not missing:
        return
    nvrtc.version()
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
            _functions[device.index, kernel] = driver.CUfunction(int(handle))


class CudaExecutable:
    def __init__(self, device: Device, plan: Plan) -> None:
        load(device, (launch.kernel for launch in plan.launches))
        self.workspace_bytes = plan.workspace_bytes
        self._device = device
        self._context = int(device.context)
        self._current_context = api().cuCtxGetCurrent
        self._launches = [_ReadyLaunch(_functions[device.index, launch.kernel], launch) for launch in plan.launches]
        self._lock = threading.Lock()  # the parameter blocks are reused

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        status, context = self._current_context()
        if status or int(context) != self._context:  # a worker thread can have none, or another one
            with self._device.current():
                self._launch(addresses, scalars, stream)
        else:
            self._launch(addresses, scalars, stream)

    def _launch(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        with self._lock:
            for launch in self._launches:
                launch.start(addresses, scalars, stream)


class _ReadyMap:
    """A tensor map inside a parameter block. It is encoded once; after that only its address changes."""

    __slots__ = ("address", "buffer", "handle", "offset", "spec")

    def __init__(self, spec: TensorMap, place: int) -> None:
        self.spec, self.buffer, self.offset = spec, spec.buffer, spec.offset
        self.handle = api().CUtensorMap(place)
        self.address = 0

    def encode(self, address: int) -> tuple[Any]:
        """In place. The bindings would encode it in memory of their own, which is not on 64 bytes."""
        driver, spec, word, pointer = api(), self.spec, ctypes.c_uint32, ctypes.c_void_p
        encode = function_of_cuda_12("cuTensorMapEncodeTiled", pointer, word, word, *[pointer] * 5, *[word] * 4)
        return encode(
            self.handle.getPtr(),
            _TFLOAT32 if spec.rounds_to_tf32 else _UNSIGNED[spec.element_bytes],
            len(spec.sizes),
            address,
            (ctypes.c_uint64 * 4)(*spec.sizes),
            (ctypes.c_uint64 * 3)(*spec.strides),
            (word * 4)(*spec.box, 1, 1),
            (word * 4)(1, 1, 1, 1),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{spec.swizzle_bytes}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # 256 gains nothing
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )


class _ReadyLaunch:
    def __init__(self, function: Any, launch: Launch) -> None:
        driver, parameters = api(), launch.parameters
        memory = bytearray(len(parameters.data) + TENSOR_MAP_BYTES)
        unaligned = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skip = -unaligned % TENSOR_MAP_BYTES
        self._block = memoryview(memory)[skip : skip + len(parameters.data)]
        self._block[:] = parameters.data
        self._parameter_list = ctypes.c_void_p(unaligned + skip)
        self._parameters = ctypes.addressof(self._parameter_list)
        self._pointers = parameters.pointers
        self._maps = [_ReadyMap(spec, unaligned + skip + place) for place, spec in parameters.maps]
        self._scalars = [(slice(place, place + dtype.size), number) for place, number, dtype in parameters.scalars]
        self._function, self._config, self._stream = function, _launch_config(launch), 0
        self._launch_kernel, self._replace_address = driver.cuLaunchKernelEx, driver.cuTensorMapReplaceAddress

    def start(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        block = self._block
        for place, buffer, offset in self._pointers:
            _put_address(block, place, addresses[buffer] + offset)
        for place_of_scalar, number in self._scalars:
            block[place_of_scalar] = scalars[number].tobytes()
        for ready in self._maps:
            address = addresses[ready.buffer] + ready.offset
            if address != ready.address:
                returned = self._replace_address(ready.handle, address) if ready.address else ready.encode(address)
                if returned[0]:
                    check(returned, f"describing an array to TMA as {ready.spec}")
                ready.address = address
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        returned = self._launch_kernel(self._config, self._function, self._parameters, 0)
        if returned[0]:
            check(returned, "launching a kernel")


def _launch_config(launch: Launch) -> Any:
    driver = api()
    attributes = []
    # Only those kernels wait for their predecessor themselves.
    if launch.kernel.generation >= 90 and version() >= _GRAPHS_HOLD_DEPENDENT_LAUNCHES:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if launch.cluster > 1:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attributes[-1].value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.config.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
