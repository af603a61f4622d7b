"""The tests' side of the stand-in driver, in a process that was started with it."""

import ctypes
import itertools
import struct
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from cuda.bindings import driver as cuda

from tilemm.backends.cuda import launcher

LIBRARY = ctypes.CDLL("libcuda.so.1")
TENSOR_MAP = struct.Struct("8Q14I8x")  # as driver.c encodes one
_Hook = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
_hook = ctypes.c_void_p.in_dll(LIBRARY, "launch_hook")


class Seen(NamedTuple):
    """What the driver was handed for one launch."""

    function: int
    grid: tuple
    threads: tuple
    shared_bytes: int
    stream: int
    attributes: dict
    context: int
    block: bytes


def variable(name):
    return ctypes.c_int.in_dll(LIBRARY, name)


@contextmanager
def setting(name, value):
    before, variable(name).value = variable(name).value, value
    try:
        yield
    finally:
        variable(name).value = before


def current_context():
    return int(cuda.cuCtxGetCurrent()[1])


@contextmanager
def in_context(context):
    cuda.cuCtxPushCurrent(cuda.CUcontext(context))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def function_of(launch, device=0):
    return int(launcher._functions[device, launch.kernel])


@cache
def _layout_of_attributes():
    """Where a config points to them, and the size of one. The bindings read only the lists that they have written."""
    config, first, second = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
    second.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    config.attrs = [first, second]  # all else is zeros
    place = _first_word_set(config.getPtr())
    return place, _first_word_set(_pointer_at(config.getPtr() + place))


def _first_word_set(address):
    return next(at for at in itertools.count(0, 8) if _pointer_at(address + at))


def _pointer_at(address):
    return ctypes.c_void_p.from_address(address).value


def _attributes(config):
    ids, found, (place, size) = cuda.CUlaunchAttributeID, {}, _layout_of_attributes()
    for number in range(config.numAttrs):
        attribute = cuda.CUlaunchAttribute(_pointer_at(config.getPtr() + place) + number * size)
        if attribute.id == ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            size = attribute.value.clusterDim
            found["cluster"] = size.x, size.y, size.z
        else:
            assert attribute.id == ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            found["programmatic"] = attribute.value.programmaticStreamSerializationAllowed
    assert len(found) == config.numAttrs
    return found


@contextmanager
def recording(block_bytes, react=lambda seen: 0):
    """Gives a list of the launches. `block_bytes` tells a function's size of parameters, and `react` the status."""
    launches, errors = [], []

    def hook(config_address, function, parameters, extra):
        try:
            assert extra is None
            config, block = cuda.CUlaunchConfig(config_address), _pointer_at(parameters)
            seen = Seen(
                function,
                (config.gridDimX, config.gridDimY, config.gridDimZ),
                (config.blockDimX, config.blockDimY, config.blockDimZ),
                config.sharedMemBytes,
                int(config.hStream),
                _attributes(config),
                current_context(),
                ctypes.string_at(block, block_bytes(function)),
            )
            launches.append(seen)
            return react(seen)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)
            return 0

    callback = _Hook(hook)
    _hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        _hook.value = None
    if errors:
        raise errors[0]


def recording_of(plan, react=lambda seen: 0, device=0):
    sizes = {function_of(launch, device): len(launch.parameters.data) for launch in plan.launches}
    return recording(sizes.__getitem__, react)
