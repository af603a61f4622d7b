"""What the launcher hands to the driver. test_native.py runs these in a process that has the stand-in."""

import ctypes
import math
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda.bindings import driver as cuda
from harness import blank, plan_of
from recording import (
    TENSOR_MAP,
    Seen,
    current_context,
    function_of,
    in_context,
    recording,
    recording_of,
    setting,
    variable,
)

import tilemm as tm
from tilemm.backends.cuda import driver, launcher, nvrtc
from tilemm.backends.cuda.backend import CudaBackend
from tilemm.backends.cuda.launcher import CudaExecutable
from tilemm.interop.torch_tensors import TorchAdapter
from tilemm.ir.dtypes import FLOAT32
from tilemm.native.loading import launcher_class
from tilemm.plan.target import TYPICAL
from tilemm.runtime import runner

PRIMARY, GREEN, SECOND_DEVICE = 0x100, 0x101, 0x200  # contexts
ILLEGAL_ADDRESS = 700
BUFFERS = 12


def dense(x, w, bias, alpha):
    return tm.gelu(alpha * (x @ w.T) + bias)


def layer(m, n, k, dtype=tm.bfloat16, **options):
    return plan_of(dense, (blank(m, k, dtype=dtype), blank(n, k, dtype=dtype), blank(n, dtype=dtype), 0.5), **options)


def product(m, n, k, dtype, **options):
    return plan_of(lambda a, b: a @ b.T, (blank(m, k, dtype=dtype), blank(n, k, dtype=dtype)), **options)


PLANS = {
    "small": lambda: layer(64, 64, 64),
    "large": lambda: layer(8192, 8192, 4096),
    "skinny": lambda: layer(16, 4096, 4096),
    "in zones": lambda: product(728, 4096, 3712, tm.bfloat16),
    "deep": lambda: layer(128, 128, 65536),
    "odd pitches": lambda: layer(1001, 1003, 1005),
    "tf32": lambda: layer(512, 512, 512, np.float32, precision="tf32"),
    "split": lambda: layer(512, 512, 512, np.float32, precision="split"),
    "float64": lambda: layer(100, 100, 100, np.float64),
    "int8": lambda: product(512, 512, 512, np.int8),
    "float8": lambda: product(512, 512, 512, tm.float8_e4m3fn),
    "int64 scalar": lambda: plan_of(lambda a, n: a @ a + n, (blank(8, 8, dtype=np.int64), 3)),
    "no depth": lambda: layer(64, 64, 0),
    "no rows": lambda: layer(0, 64, 64),
    "Ampere": lambda: layer(512, 512, 512, target=TYPICAL[80]),
    "reversed": lambda: plan_of(lambda a, b: a[8:] @ b, (blank(72, 64)[::-1], blank(64, 64))),
    "chain": lambda: plan_of(
        lambda x, w, v: tm.logsumexp(tm.relu(x @ w.T) @ v, -1),
        (blank(4, 512, 256), blank(1024, 256), blank(1024, 4000)),
    ),
}


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(nvrtc, "cached_cubin", lambda source, arch: b"not run")


def addresses(seed):
    return [0x7F00_0000_0000 + (seed << 36) + (number << 30) for number in range(BUFFERS)]


def scalars(plan, seed):
    types = {number: dtype for launch in plan.launches for _, number, dtype in launch.parameters.scalars}
    return [types.get(number, FLOAT32).numpy.type(seed + number) for number in range(max(types, default=-1) + 1)]


def expected_map(spec, address):
    types = cuda.CUtensorMapDataType
    unsigned = {
        1: types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4: types.CU_TENSOR_MAP_DATA_TYPE_UINT32,
        8: types.CU_TENSOR_MAP_DATA_TYPE_UINT64,
    }
    return TENSOR_MAP.pack(
        *(address, *spec.sizes, *spec.strides, *spec.box, 1, 1, 1, 1, 1, 1),
        types.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if spec.rounds_to_tf32 else unsigned[spec.element_bytes],
        4,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{spec.swizzle_bytes}B"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def expected(plan, addresses, scalars, stream, context=PRIMARY):
    def seen(launch):
        parameters, block = launch.parameters, bytearray(launch.parameters.data)
        for place, buffer, offset in parameters.pointers:
            struct.pack_into("Q", block, place, addresses[buffer] + offset)
        for place, number, dtype in parameters.scalars:
            block[place : place + dtype.size] = scalars[number].tobytes()
        for place, spec in parameters.maps:
            block[place : place + TENSOR_MAP.size] = expected_map(spec, addresses[spec.buffer] + spec.offset)
        attributes = {"programmatic": 1} if launch.kernel.generation >= 90 and launch.starts_early else {}
        if launch.cluster > 1:
            attributes["cluster"] = launch.cluster, 1, 1
        grid, threads = (launch.blocks, 1, 1), (launch.kernel.config.threads, 1, 1)
        return Seen(function_of(launch), grid, threads, launch.shared_bytes, stream, attributes, context, bytes(block))

    return [seen(launch) for launch in plan.launches]


def ready(name):
    plan = PLANS[name]()
    return plan, CudaExecutable(driver.device(0), plan)


def test_the_plans_have_all_that_a_launch_can():
    plans = [make() for make in PLANS.values()]
    launches = [launch for plan in plans for launch in plan.launches]
    maps = [spec for launch in launches for _, spec in launch.parameters.maps]
    assert {launch.cluster > 1 for launch in launches} == {spec.rounds_to_tf32 for spec in maps} == {False, True}
    assert {launch.starts_early for launch in launches} == {False, True}
    assert {spec.element_bytes for spec in maps} >= {1, 2, 4}
    assert {dtype.size for launch in launches for _, _, dtype in launch.parameters.scalars} >= {4, 8}
    assert {len(plan.launches) for plan in plans} >= {0, 1, 2, 3}
    assert any(plan.workspace_bytes for plan in plans)


@pytest.mark.parametrize("name", PLANS)
def test_each_run_hands_over_its_own_addresses_numbers_and_stream(name):
    plan, executable = ready(name)
    for seed, stream in ((0, 0), (0, 0x7FFF_1234_5678), (1, 2), (0, 0)):
        call = addresses(seed), scalars(plan, seed), stream
        with recording_of(plan) as launches:
            executable.run(*call)
        assert launches == expected(plan, *call)


def test_a_map_is_encoded_once_and_then_moved_only_if_its_array_has():
    plan, executable = ready("large")
    maps, counts = len(plan.launches[0].parameters.maps), []
    for seed in (0, 0, 1):
        with setting("encodings", 0), setting("replacements", 0):
            executable.run(addresses(seed), scalars(plan, 0), 0)
            counts.append((variable("encodings").value, variable("replacements").value))
    assert counts == [(maps, 0), (0, 0), (0, maps)]


@pytest.mark.parametrize(("version", "attributes"), [(12020, {}), (12030, {"programmatic": 1})])
def test_programmatic_launch_is_used_only_where_a_graph_can_hold_it(version, attributes):
    with setting("driver_version", version):
        plan, executable = ready("float64")
    with recording_of(plan) as launches:
        executable.run(addresses(0), scalars(plan, 0), 0)
    assert [seen.attributes for seen in launches] == [attributes]


@pytest.mark.parametrize(("current", "used"), [(PRIMARY, PRIMARY), (GREEN, GREEN), (SECOND_DEVICE, PRIMARY)])
@pytest.mark.parametrize("status", [0, ILLEGAL_ADDRESS])
def test_a_context_of_the_device_stays_and_any_other_comes_back(current, used, status):
    plan, executable = ready("small")
    with in_context(current), recording_of(plan, lambda seen: status) as launches:
        try:
            executable.run(addresses(0), scalars(plan, 0), 0)
        except tm.DeviceError:
            assert status
        assert current_context() == current
    assert [seen.context for seen in launches] == [used]
    assert current_context() == 0


def test_a_plan_of_the_second_device_runs_there():
    plan = PLANS["small"]()
    executable = CudaExecutable(driver.device(1), plan)
    with in_context(PRIMARY), recording_of(plan, device=1) as launches:
        executable.run(addresses(0), scalars(plan, 0), 0)
    assert [seen.context for seen in launches] == [SECOND_DEVICE]


def test_threads_never_see_each_others_parameters():
    plan, executable = ready("odd pitches")

    def work(seed):
        for _ in range(20):
            executable.run(addresses(seed), scalars(plan, seed), seed)

    with recording_of(plan, lambda seen: time.sleep(0) or 0) as launches, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for seed in range(4):
        own = [seen for seen in launches if seen.stream == seed]
        assert own == expected(plan, addresses(seed), scalars(plan, seed), seed) * 20


@pytest.mark.parametrize(
    ("status", "message"),
    [(ILLEGAL_ADDRESS, "ILLEGAL_ADDRESS while launching a kernel"), (2, "ran out of memory"), (12345, "error 12345")],
)
def test_a_refused_launch_ends_the_run_and_the_next_one_works(status, message):
    plan, executable = ready("chain")
    call = addresses(0), scalars(plan, 0), 0
    with recording_of(plan, lambda seen: status) as launches, pytest.raises(tm.DeviceError, match=message):
        executable.run(*call)
    assert len(launches) == 1
    with recording_of(plan) as launches:
        executable.run(*call)
    assert launches == expected(plan, *call)


@pytest.mark.parametrize("warm", [False, True])
def test_nothing_is_launched_without_its_maps_or_its_context(warm):
    plan, executable = ready("large")
    call = addresses(1), scalars(plan, 0), 0
    if warm:
        executable.run(addresses(0), *call[1:])
    with recording_of(plan) as launches:
        with setting("map_status", 1), pytest.raises(tm.DeviceError, match=r"INVALID_VALUE.* to TMA as TensorMap\("):
            executable.run(*call)
        with setting("push_status", 201), pytest.raises(tm.DeviceError, match=r"INVALID_CONTEXT.*entering"):
            executable.run(*call)
        with pytest.raises(tm.DeviceError, match="has no memory"):
            executable.run([0] * BUFFERS, *call[1:])
        executable.run(*call)
    assert launches == expected(plan, *call)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn():
    plan, executable = ready("small")
    if not (child := os.fork()):
        try:
            executable.run(addresses(0), scalars(plan, 0), 0)
        except tm.DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_bad_arguments_launch_nothing():
    plan, executable = ready("small")
    good, numbers = addresses(0), scalars(plan, 0)
    with recording_of(plan) as launches:
        for call, error in [
            ((good, numbers), TypeError),
            ((good[:2], numbers, 0), ValueError),
            ((good, [], 0), ValueError),
            ((None, numbers, 0), TypeError),
            (([-1] * BUFFERS, numbers, 0), OverflowError),
            (([None] * BUFFERS, numbers, 0), TypeError),
            ((good, [np.float64(1)] * len(numbers), 0), ValueError),
            ((good, [1.0] * len(numbers), 0), TypeError),
            ((good, numbers, None), TypeError),
        ]:
            with pytest.raises(error):
                executable.run(*call)
    assert not launches


def test_a_plan_that_is_damaged_is_refused():
    plan = PLANS["small"]()
    (launch,) = plan.launches
    parameters, size = launch.parameters, len(launch.parameters.data)
    (_, spec), *_ = parameters.maps
    for change in (
        {"pointers": ((size - 7, 0, 0),)},
        {"pointers": ((-1, 0, 0),)},
        {"pointers": ([0, 0, 0],)},
        {"scalars": ((size - 3, 0, FLOAT32),)},
        {"maps": ((size, spec),)},
        {"maps": ((64, spec),)},
        {"maps": ((0, replace(spec, sizes=(1, 2))),)},
        {"data": "text"},
    ):
        damaged = replace(plan, launches=(launch, replace(launch, parameters=replace(parameters, **change))))
        with pytest.raises((ValueError, TypeError, OverflowError)):
            CudaExecutable(driver.device(0), damaged)
    with pytest.raises(ValueError, match="32 bits"):
        CudaExecutable(driver.device(0), replace(plan, launches=(replace(launch, blocks=1 << 32),)))
    with pytest.raises(ValueError, match="driver function is missing"):
        launcher_class()(dict.fromkeys(launcher.ENTRY_POINTS, 0), 0, PRIMARY, (), print)


def test_hundreds_of_buffers_and_scalars_of_every_type():
    types = [np.bool_, np.int8, tm.float8_e4m3fn, tm.float8_e5m2, np.float16, tm.bfloat16, np.float32, np.int64] * 25
    numbers, places = [np.dtype(kind).type(3) for kind in types], range(200)
    pointers = tuple((16 * i, i, -i) for i in places)
    holes = tuple((16 * i + 8, i, numbers[i].itemsize) for i in places)
    entry_points = {name: driver.entry_point(name) for name in launcher.ENTRY_POINTS}
    made = launcher_class()(entry_points, 0, PRIMARY, ((1, 1, 1, 0, (), bytes(3200), pointers, holes, ()),), print)
    with recording(lambda function: 3200) as launches:
        made.run([1000 * i for i in places], numbers, 0)
    assert launches[0].block == b"".join(struct.pack("Q8s", 999 * i, numbers[i].tobytes()) for i in places)


def test_a_call_on_host_arrays_reaches_the_driver_with_their_copies():
    a, b = np.full((8, 8), 2, np.float32), np.full((8, 8), 3, np.float32)
    (launch,) = plan_of(lambda a, b: a @ b, (a, b), kernel="naive").launches

    def multiply_the_first_elements(seen):
        pointers = sorted(launch.parameters.pointers, key=lambda hole: hole[1])
        x, y, z = (ctypes.c_float.from_address(*struct.unpack_from("Q", seen.block, place)) for place, _, _ in pointers)
        z.value = x.value * y.value
        return 0

    with recording(lambda function: len(launch.parameters.data), multiply_the_first_elements):
        assert tm.matmul(a, b, device="cuda", kernel="naive")[0, 0] == 6


@pytest.mark.parametrize("numbers", [[()] * 3, [(0.5,), (2.0,), (2.0,), (0.25,)]], ids=["fixed", "changing"])
def test_warm_torch_calls_reach_the_driver_with_their_own_tensors_and_numbers(numbers, monkeypatch):
    """Host tensors stand in for a GPU's, since no kernel runs."""
    monkeypatch.setattr(runner, "backend_for", lambda asked, home: CudaBackend(driver.device(0)))
    monkeypatch.setattr(TorchAdapter, "stream_getter", lambda self, device: lambda: 77)

    def function(x, w, *factors):
        return math.prod(factors, start=x @ w.T)

    fused, kept = tm.fuse(function), []
    for factors in numbers:
        x, w = torch.empty(2, 64, 64, dtype=torch.bfloat16).unbind()
        plan = plan_of(function, (x, w, *factors))
        launcher.load(driver.device(0), [launch.kernel for launch in plan.launches])
        with recording_of(plan) as launches:
            result = fused(x, w, *factors)
        assert launches == expected(plan, [x.data_ptr(), w.data_ptr(), result.data_ptr()], np.float32(factors), 77)
        kept += [x, result]  # so that no address comes again
