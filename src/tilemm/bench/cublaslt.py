"""cuBLASLt as a peer, through ctypes, so that a benchmark needs no framework."""

from __future__ import annotations

import ctypes
import re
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
from tilemm.ir.dtypes import INT32, PRODUCT_TYPES, DType, Kind

_WORKSPACE_BYTES = 32 << 20  # what its guide asks for on Hopper
_CANDIDATES = 6

# From cublasLt.h and library_types.h.
_DATA_TYPES = {
    "float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14,
    "float8_e4m3fn": 28, "float8_e5m2": 29,
}  # fmt: skip
_SUMS: dict[str, tuple[Any, int]] = {"float32": (c_float, 68), "float64": (c_double, 70), "int32": (c_int, 72)}
_COMPUTE_TF32 = 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE = 1
_NO_EPILOGUE = 1
_EPILOGUE_BITS = {"relu": 2, "bias": 4, "gelu": 32, "residual": 0}

# Its epilogues, as expressions in which an input is named by its axes.
_FUSES = {
    "a@b": (), "relu(a@b)": ("relu",), "a@b+n": ("bias",), "relu(a@b+n)": ("bias", "relu"),
    "gelu(a@b+n,approximate='tanh')": ("bias", "gelu"), "a@b+mn": ("residual",), "a@b+n+mn": ("bias", "residual"),
}  # fmt: skip

Call = Callable[[Sequence[DeviceArray]], object]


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


def _features_of(case: Case) -> tuple[str, ...] | None:
    """Those with which it does all of the case's function, or None if it cannot."""
    inputs = dict(case.function.inputs)
    text = re.sub(r"\w+", lambda word: str(inputs.get(word[0], word[0])), case.function.expression.text)
    features = _FUSES.get(text.replace(" ", "").replace('"', "'"))
    return None if features and (case.result_order == "T" or case.dtype.kind is Kind.INTEGER) else features


def candidates(stream: Stream, case: Case, inputs: Sequence[DeviceArray], out: DeviceArray) -> list[Call]:
    """A call for each algorithm that its heuristics suggest."""
    features = _features_of(case)
    if features is None or case.dtype.name not in _DATA_TYPES or case.dtype is INT32 or not (loaded := library()):
        return []
    handle, workspace = _handle_and_workspace(stream)
    m, batch = (case.m, case.batch) if case.batched_b else (case.m * case.batch, 1)
    result_type = PRODUCT_TYPES[case.dtype]
    number, compute = _SUMS[result_type.compute.name]
    if case.precision == "tf32" and case.dtype.name == "float32":
        compute = _COMPUTE_TF32

    def layout(dtype: DType, rows: int, columns: int, transposed: bool = False) -> c_void_p:
        rows, columns = (columns, rows) if transposed else (rows, columns)
        batching = {_BATCH_COUNT: c_int(batch), _BATCH_STRIDE: c_int64(rows * columns)} if batch > 1 else {}
        sizes = c_uint64(rows), c_uint64(columns), c_int64(rows)
        return _create("MatrixLayout", _DATA_TYPES[dtype.name], *sizes, attributes=batching)

    # It is column-major, so for a row-major result it computes the transpose, with B first.
    result_order = case.result_order
    order = (1, 0) if result_order == "N" else (0, 1)
    rows, columns = ((m, case.n)[side] for side in order)
    turned = [case.layout[side] != result_order for side in order]
    first, second = layout(case.dtype, rows, case.k, turned[0]), layout(case.dtype, case.k, columns, turned[1])
    result = layout(result_type, rows, columns)
    settings: dict[int, Any] = {_TRANSPOSE_A: c_int(turned[0]), _TRANSPOSE_B: c_int(turned[1])}
    settings[_EPILOGUE] = c_int(sum(_EPILOGUE_BITS[feature] for feature in features) or _NO_EPILOGUE)
    if "bias" in features:
        settings[_BIAS_POINTER] = c_void_p(inputs[2].address)  # the heuristics read its alignment
    operation = _create("MatmulDesc", compute, _DATA_TYPES[result_type.compute.name], attributes=settings)
    preference = _create("MatmulPreference", attributes={_MAX_WORKSPACE: c_size_t(_WORKSPACE_BYTES)})
    found, count = (_Heuristic * _CANDIDATES)(), c_int()
    search = handle, operation, first, second, result, result, preference, _CANDIDATES, found, byref(count)
    if loaded.cublasLtMatmulAlgoGetHeuristic(*search):  # it has no such kernel
        return []
    alpha, beta = number(1), number("residual" in features)

    def run(heuristic: _Heuristic, arrays: Sequence[DeviceArray]) -> None:
        if "bias" in features:
            bias = c_void_p(arrays[2].address)
            _call("MatmulDescSetAttribute", operation, _BIAS_POINTER, byref(bias), c_size_t(ctypes.sizeof(bias)))
        given = arrays[order[0]], arrays[order[1]], arrays[-1] if beta.value else out
        x, y, added = (c_void_p(array.address) for array in given)
        _call(
            "Matmul", handle, operation, byref(alpha), x, first, y, second, byref(beta), added, result,
            c_void_p(out.address), result, byref(heuristic), c_void_p(workspace.address), c_size_t(workspace.size),
            c_void_p(stream.handle),
        )  # fmt: skip

    return [partial(run, heuristic) for heuristic in found[: count.value]]
