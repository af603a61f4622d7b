"""Runs a function as it is written, on NumPy arrays in float64 and exact integers. It knows nothing of the tracer.

`FUNCTIONS` has a twin of each of tilemm's that `tilemm bench` can check, written from its definition. They
share no code with the op table.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_erf, _erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


class Plain(np.ndarray[Any, Any]):
    """An array under the number rules of docs/numerics.md, but whose floats are never rounded."""

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __pow__(self, other: Any) -> Any:  # type: ignore[override]
        if np.result_type(self, other).kind == "f":
            return np.power(self, other)
        whole = np.power(self, np.abs(other))
        return plain(np.where((np.asarray(other) < 0) & (np.abs(self) != 1), 0, whole).astype(whole.dtype))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(Plain)  # a scalar would lose these methods

    def astype(self, dtype: Any) -> Any:  # type: ignore[override]
        wanted, values = np.dtype(getattr(ml_dtypes, str(dtype), dtype)), np.asarray(self)
        if wanted.kind not in "biu":
            largest = float(ml_dtypes.finfo(wanted).max) if wanted.itemsize == 1 else math.inf
            return plain(np.clip(values.astype(np.float64), -largest, largest))
        if wanted.kind != "b" and values.dtype.kind == "f":
            limits = np.iinfo(wanted)
            inside = np.clip(np.nan_to_num(values), limits.min, np.nextafter(float(limits.max), 0)).astype(wanted)
            return plain(np.where(values >= float(limits.max), wanted.type(limits.max), inside))
        return plain(values.astype(wanted))

    def logsumexp(self, axis: Any = None, keepdims: bool = False) -> Any:
        return logsumexp(self, axis, keepdims)


def plain(values: Any) -> Any:
    array = np.asarray(values)
    return (array if array.dtype.kind in "biu" else array.astype(np.float64)).view(Plain)


def matmul(a: Any, b: Any, out_dtype: Any = None, **options: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind in "iu":
        accumulator = np.int64 if a.itemsize == 8 or str(out_dtype) == "int64" else np.int32
        a, b = a.astype(accumulator), b.astype(accumulator)
    return plain(a @ b) if out_dtype is None else plain(a @ b).astype(out_dtype)


def gemm(a: Any, b: Any, c: Any = None, alpha: Any = 1, beta: Any = 1, out_dtype: Any = None, **options: Any) -> Any:
    total = alpha * matmul(a, b, "int64" if str(out_dtype) == "int64" and a.dtype.kind in "iu" else None)
    total = total if c is None else total + beta * np.where(beta == 0, 0, c)
    return total if out_dtype is None else total.astype(out_dtype)


def einsum(spec: str, *arrays: Any, **options: Any) -> Any:
    wide = (x.view(np.ndarray).astype(np.int32) if x.dtype.kind in "iu" and x.itemsize < 8 else x for x in arrays)
    return np.einsum(spec, *wide, optimize=True)


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))  # (1 + tanh u) / 2, which would cancel
    return x * _erfc(-x / math.sqrt(2)) / 2


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    largest = np.max(x, axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    total = shift + np.log(np.exp(x - shift).sum(axis, keepdims=True))
    return plain(total if keepdims else np.asarray(total).squeeze(axis))


def log_softmax(x: Any, axis: Any = -1) -> Any:
    shifted = x - np.max(x, axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-6) -> Any:
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * (1 if weight is None else weight)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    return rms_norm(x - np.mean(x, -1, keepdims=True), weight, eps) + (0 if bias is None else bias)


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy would give float16 for int8."""
    return lambda x, *args, **kwargs: function(np.asarray(x, np.float64), *args, **kwargs)


def _positions(axis: int) -> Callable[[NDArray[Any]], Any]:
    return lambda z: np.broadcast_to(np.indices(z.shape, sparse=True)[axis], z.shape)


_OF_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("tanh", "exp", "exp2", "log", "log1p", "sqrt", "sin", "cos")},
    "erf": _erf,
    "gelu": gelu,
    "layer_norm": layer_norm,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x < 0, x * negative_slope, x),
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "rms_norm": rms_norm,
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "softplus": lambda x: np.logaddexp(0, x),
    "std": lambda x, axis=None, keepdims=False, ddof=0: np.std(x, axis, ddof=ddof, keepdims=keepdims),
    "var": lambda x, axis=None, keepdims=False, ddof=0: np.var(x, axis, ddof=ddof, keepdims=keepdims),
}
_REDUCTIONS = "sum", "mean", "max", "min", "argmax", "argmin"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "square", "floor", "round", "maximum", "minimum", "where")},
    **{name: getattr(np, name) for name in ("concatenate", "stack", "real", "imag", "conj")},
    **{name: _on_floats(function) for name, function in _OF_FLOATS.items()},
    **{
        name: lambda x, axis=None, keepdims=False, name=name: getattr(np, name)(x, axis, keepdims=keepdims)
        for name in _REDUCTIONS
    },
    "clip": lambda x, min=None, max=None: np.clip(x, min, max),
    "col_index": _positions(-1),
    "einsum": einsum,
    "gemm": gemm,
    "matmul": matmul,
    "relu": lambda x: np.maximum(x, 0),
    "row_index": _positions(-2),
    "take_along_axis": np.take_along_axis,
}


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """One of `FUNCTIONS`. Of numbers alone it gives a number."""
    result = FUNCTIONS[name](*args, **kwargs)
    return plain(result) if any(isinstance(arg, np.ndarray | tuple) for arg in args) else np.asarray(result).item()
