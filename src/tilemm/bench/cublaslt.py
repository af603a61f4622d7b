"""cuBLASLt as a peer, through ctypes, so that a benchmark needs no framework."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

from tilemm.backends.cuda import driver
from tilemm.backends.cuda.graphs import Stream
from tilemm.backends.cuda.memory import DeviceBuffer
from tilemm.backends.cuda.nvrtc import wheel_libraries
from tilemm.bench.cases import Case
from tilemm.bench.device_arrays import DeviceArray
from tilemm.errors import DeviceError

_WORKSPACE_BYTES = 32 << 20  # what its guide asks for on Hopper
_CANDIDATES = 6

# From cublasLt.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE = 1
_EPILOGUE_BITS = {"relu": 2, "bias": 4, "gelu": 32, "residual": 0}

Call = Callable[[Sequence[DeviceArray]], None]


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@cache
def library() -> ctypes.CDLL | None:
    name = f"libcublasLt.so.{min(13, driver.version()[0])}"
    for path in (*wheel_libraries(name), name, *wheel_libraries("libcublasLt.so.12")):
        try:
            loaded = ctypes.CDLL(str(path))
        except OSError:
            continue
        loaded.cublasLtGetVersion.restype = c_size_t
        return loaded
    return None


def version() -> str | None:
    number = (loaded := library()) and loaded.cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}" if number else None


def _call(name: str, *args: Any) -> None:
    if status := getattr(library(), f"cublasLt{name}")(*args):
        raise DeviceError(f"The peer cuBLASLt failed in cublasLt{name}, with status {status}.")


def _create(kind: str, *args: Any, attributes: dict[int, Any] | None = None) -> c_void_p:
    made = c_void_p()
    _call(f"{kind}Create", byref(made), *args)
    for attribute, value in (attributes or {}).items():
        _call(f"{kind}SetAttribute", made, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
    return made


@cache
def _handle_and_workspace(stream: Stream) -> tuple[c_void_p, DeviceBuffer]:
    return _create(""), DeviceBuffer(stream.device, _WORKSPACE_BYTES)


def candidates(stream: Stream, case: Case, inputs: Sequence[DeviceArray], out: DeviceArray) -> list[Call]:
    """A call for each algorithm that its heuristics suggest. None if it cannot do the case's function."""
    features = case.function.cublaslt
    if features is None or case.dtype.name not in _DATA_TYPES or not library():
        return []
    handle, workspace = _handle_and_workspace(stream)
    m, batch = (case.m, case.batch) if case.batched_b else (case.m * case.batch, 1)
    number, compute, scale = (c_double, _COMPUTE_64F, 1) if case.dtype.size == 8 else (c_float, _COMPUTE_32F, 0)

    def layout(rows: int, columns: int, transposed: bool = False) -> c_void_p:
        rows, columns = (columns, rows) if transposed else (rows, columns)
        batching = {_BATCH_COUNT: c_int(batch), _BATCH_STRIDE: c_int64(rows * columns)} if batch > 1 else {}
        return _create(
            "MatrixLayout",
            _DATA_TYPES[case.dtype.name],
            c_uint64(rows),
            c_uint64(columns),
            c_int64(rows),
            attributes=batching,
        )

    # It is column-major, so it computes the transposed result, with B first.
    a_transposed, b_transposed = (letter == "T" for letter in case.layout)
    first, second, result = layout(case.n, case.k, b_transposed), layout(case.k, m, a_transposed), layout(case.n, m)
    settings: dict[int, Any] = {_TRANSPOSE_A: c_int(b_transposed), _TRANSPOSE_B: c_int(a_transposed)}
    settings[_EPILOGUE] = c_int(sum(_EPILOGUE_BITS[feature] for feature in features) or 1)
    if "bias" in features:
        settings[_BIAS_POINTER] = c_void_p(inputs[2].address)
    operation = _create("MatmulDesc", compute, scale, attributes=settings)
    preference = _create("MatmulPreference", attributes={_MAX_WORKSPACE: c_size_t(_WORKSPACE_BYTES)})
    found, count = (_Heuristic * _CANDIDATES)(), c_int()
    _call(
        "MatmulAlgoGetHeuristic",
        handle,
        operation,
        first,
        second,
        result,
        result,
        preference,
        _CANDIDATES,
        found,
        byref(count),
    )
    alpha, beta = number(1), number("residual" in features)

    def run(heuristic: _Heuristic, arrays: Sequence[DeviceArray]) -> None:
        a, b, added = (c_void_p(array.address) for array in (*arrays[:2], arrays[-1] if beta.value else out))
        _call(
            "Matmul", handle, operation, byref(alpha), b, first, a, second, byref(beta), added, result,
            c_void_p(out.address), result, byref(heuristic), c_void_p(workspace.address), c_size_t(workspace.size),
            c_void_p(stream.handle),
        )  # fmt: skip

    return [partial(run, heuristic) for heuristic in found[: count.value]]
