"""Fused matrix multiplication on NVIDIA GPUs: write the maths, get one kernel."""

from typing import Any as _Any

import numpy as _np

from tilemm.api import Fused, fuse, gemm, matmul
from tilemm.built_ins import (
    concatenate,
    conj,
    cross_entropy,
    dropout,
    einsum,
    grouped_matmul,
    imag,
    layer_norm,
    mixture,
    real,
    rms_norm,
    stack,
    std,
    take_along_axis,
    topk,
    var,
)
from tilemm.errors import DeviceError, DTypeError, Error, OptionError, ShapeError, TraceError
from tilemm.ir import dtypes as _dtypes
from tilemm.options import Config
from tilemm.quant.quantized import Quantized, quantize
from tilemm.tracing.functions import (
    abs,
    clip,
    col_index,
    cos,
    erf,
    exp,
    exp2,
    floor,
    gelu,
    leaky_relu,
    log,
    log1p,
    maximum,
    minimum,
    relu,
    round,
    row_index,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    sqrt,
    square,
    tanh,
    where,
)
from tilemm.tracing.reducing import argmax, argmin, log_softmax, logsumexp, max, mean, min, softmax, sum
from tilemm.tracing.trace import exported as _exported

# These take stand-ins. As exported they also take JAX's tracers, while JAX traces a fused function.
for _name, _function in list(globals().items()):
    if getattr(_function, "__module__", None) in ("tilemm.tracing.functions", "tilemm.tracing.reducing"):
        globals()[_name] = _exported(_function)

__version__ = "0.2.0"

float16 = _dtypes.FLOAT16.numpy
float32 = _dtypes.FLOAT32.numpy
float64 = _dtypes.FLOAT64.numpy
complex64 = _dtypes.COMPLEX64.numpy
complex128 = _dtypes.COMPLEX128.numpy
int8 = _dtypes.INT8.numpy
int16 = _dtypes.INT16.numpy
int32 = _dtypes.INT32.numpy
int64 = _dtypes.INT64.numpy
uint8 = _dtypes.UINT8.numpy
# These come from ml_dtypes, which is slow to import, so `__getattr__` makes them when they are asked for.
bfloat16: _np.dtype[_Any]
float8_e4m3fn: _np.dtype[_Any]
float8_e5m2: _np.dtype[_Any]


def __getattr__(name: str) -> _np.dtype[_Any]:
    if name not in __all__:
        raise AttributeError(f"module 'tilemm' has no attribute {name!r}")
    return globals().setdefault(name, _dtypes.ARRAY_TYPES[name].numpy)  # type: ignore[no-any-return]


__all__ = [
    "Config",
    "DTypeError",
    "DeviceError",
    "Error",
    "Fused",
    "OptionError",
    "Quantized",
    "ShapeError",
    "TraceError",
    "abs",
    "argmax",
    "argmin",
    "bfloat16",
    "clip",
    "col_index",
    "complex64",
    "complex128",
    "concatenate",
    "conj",
    "cos",
    "cross_entropy",
    "dropout",
    "einsum",
    "erf",
    "exp",
    "exp2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "floor",
    "fuse",
    "gelu",
    "gemm",
    "grouped_matmul",
    "imag",
    "int8",
    "int16",
    "int32",
    "int64",
    "layer_norm",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mixture",
    "quantize",
    "real",
    "relu",
    "rms_norm",
    "round",
    "row_index",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "stack",
    "std",
    "sum",
    "take_along_axis",
    "tanh",
    "topk",
    "uint8",
    "var",
    "where",
]
