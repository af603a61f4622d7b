"""The emulator as a backend."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tilemm.backends.emulator import build
from tilemm.errors import DeviceError
from tilemm.fusion.chain import Chain
from tilemm.kernels.kernel import Kernel
from tilemm.options import Options
from tilemm.plan.launch import Launch, Plan
from tilemm.plan.parameters import TENSOR_MAP_BYTES
from tilemm.plan.planner import plan
from tilemm.plan.target import TYPICAL, Target
from tilemm.plan.tensors import Layout

_SMS = 4  # so few that small problems go round the persistent loops
_POISON = 0xFF  # NaN in every float type
_lock = threading.Lock()  # a library holds the state of one launch


def emulated_target(generation: int) -> Target:
    return replace(TYPICAL[generation], name="the emulator", sms=_SMS)


class EmulatorBackend:
    def __init__(self, generation: int) -> None:
        self._target = emulated_target(generation)

    def prepare(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> EmulatedExecutable:
        return EmulatedExecutable(plan(chain, layouts, self._target, options), layouts, chain.arrays)

    def explain(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> str:
        return str(plan(chain, layouts, self._target, options))


@cache
def entry_point(kernel: Kernel) -> Any:
    function = build.load(kernel).tilemm_emulate
    function.restype = ctypes.c_char_p
    function.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 4, ctypes.c_char_p, ctypes.c_uint]
    return function


class EmulatedExecutable:
    workspace_bytes = 0  # it brings its own, poisoned

    def __init__(self, plan: Plan, layouts: Sequence[Layout], first_writable: int) -> None:
        self._plan, self._first_writable = plan, first_writable
        self._entries = [entry_point(launch.kernel) for launch in plan.launches]
        self._spans = [*(layout.span for layout in layouts), (0, plan.workspace_bytes)]

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        workspace = _aligned(self._plan.workspace_bytes)
        workspace[:] = _POISON
        addresses = [*addresses[: len(self._spans) - 1], workspace.ctypes.data]
        regions = b"".join(
            struct.pack("3Q", address + start, address + end, number >= self._first_writable)
            for number, (address, (start, end)) in enumerate(zip(addresses, self._spans, strict=True))
        )
        for launch, entry in zip(self._plan.launches, self._entries, strict=True):
            block = _parameter_block(launch, addresses, scalars)
            with _lock:
                fault = entry(
                    block.ctypes.data,
                    block.size,
                    launch.blocks,
                    launch.cluster,
                    launch.shared_bytes,
                    regions,
                    len(addresses),
                )
            if fault:
                raise DeviceError(f"The emulator stopped {launch.kernel.name}: {fault.decode()}")


def _aligned(size: int) -> Any:
    memory = np.empty(size + TENSOR_MAP_BYTES, np.uint8)
    return memory[-memory.ctypes.data % TENSOR_MAP_BYTES :][:size]


def _parameter_block(launch: Launch, addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
    parameters = launch.parameters
    block = _aligned(len(parameters.data))
    block[:] = np.frombuffer(parameters.data, np.uint8)
    for place, buffer, offset in parameters.pointers:
        struct.pack_into("Q", block, place, addresses[buffer] + offset)
    for place, number, dtype in parameters.scalars:
        struct.pack_into(f"{dtype.size}s", block, place, scalars[number].tobytes())
    for place, spec in parameters.maps:  # as host/tma.cpp reads it
        fields = (addresses[spec.buffer] + spec.offset, spec.element_bytes, *spec.sizes, *spec.strides, *spec.box)
        struct.pack_into("12Q", block, place, *fields, spec.rounds_to_tf32)
    return block
