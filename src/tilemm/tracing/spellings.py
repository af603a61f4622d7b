"""The NumPy and torch spellings of what a fused function can do, as functions and as methods.

The two libraries mostly agree, so one table serves both. `_AS_IN_TORCH` and `_BY_LIBRARY` hold the names on which
they differ. What is not here goes to the arrays' dialect, which for torch has the table of ATen ops.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilemm.errors import TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT64, Kind, resolve
from tilemm.ir.ops import OPS
from tilemm.ir.primitives import Broadcast, Convert
from tilemm.ir.values import ArrayValue, Value, apply, multiply_matrices, nodes_of
from tilemm.tracing import arranging, functions, joining, reducing
from tilemm.tracing.dialect import Library, library_of
from tilemm.tracing.pytree import leaves

Spelling = Callable[..., Any]
# torch's and NumPy's names for our parameters, and keywords that are dropped while they have these values.
_KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "a_min": "min", "a_max": "max", "input": "x", "a": "x"}
_DEFAULTS = {
    "inplace": False,
    "out": None,
    "dtype": None,
    "rounding_mode": None,
    "alpha": 1,
    "beta": 1,
    "threshold": 20,
}
# No library has these.
_OWN_OPS = {
    "gelu_tanh",
    "normal_cdf",
    "binade",
    "e4m3_code",
    "quotient",
    "mix",
    "draw",
    "silu_slope",
    "gelu_slope",
    "gelu_tanh_slope",
    "beside",
}
_VIEWING_OPS = {"real", "imag", "conj"}  # in some libraries, so each has its own entries


def call(library: str, name: str, args: Sequence[Any], kwargs: dict[str, Any], real: object = None) -> Any:
    """`library` is "np", "torch", or "" for a method. `real` is torch's own function, for the dialect to lower."""
    shown = f"{library}.{name}"
    follows_torch = library == "torch" or (not library and ("dim" in kwargs or library_of(args[0]) is Library.TORCH))
    spelling = (_AS_IN_TORCH.get(name) if follows_torch else None) or _BY_LIBRARY.get(shown)
    spelling = spelling or _SHARED.get(name.strip("_") if name.startswith("__") else name)
    problem = ""
    if spelling is not None:
        signature = inspect.signature(spelling)
        given = _renamed(kwargs, signature)
        try:
            signature.bind(*args, **given)
        except TypeError as error:
            problem = f"({error}). It takes ({', '.join(signature.parameters)})"
        else:
            return spelling(*args, **given)
    return _by_dialect(shown, real, args, kwargs, problem)


def _renamed(kwargs: dict[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    given = {}
    for key, value in kwargs.items():
        if key not in signature.parameters:
            is_default = key in _DEFAULTS and not isinstance(value, Value) and not hasattr(value, "shape")
            if (is_default and value == _DEFAULTS[key]) or key == "_stacklevel":
                continue
            key = _KEYWORDS.get(key, key)
        given[key] = value
    return given


def _by_dialect(shown: str, real: Any, args: Sequence[Any], kwargs: dict[str, Any], problem: str = "") -> Any:
    scope: Any = next((value.scope for value in leaves((args, kwargs)) if isinstance(value, Value)), None)
    if real and scope and (result := scope.dialect.lower(scope, shown, real, args, kwargs)) is not NotImplemented:
        return result
    if problem:
        raise TraceError(
            f"{user_place()}: {shown} is not supported with these arguments in a fused function {problem}."
        )
    raise TraceError(_unsupported(shown))


def method(x: ArrayValue, name: str, real: Any) -> Any:
    """`real` is what the array's own class has by that name. `hasattr` must not deny it."""
    if name in _SHARED or f".{name}" in _BY_LIBRARY or callable(real):
        return lambda *args, **kwargs: call("", name, (x, *args), kwargs, real)
    if real is None:
        raise _UnknownAttribute(_unsupported(f".{name}"))
    return _by_dialect(f".{name}", getattr(real, "__get__", None), (x,), {})


class _UnknownAttribute(TraceError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


def _unsupported(shown: str) -> str:
    if shown.startswith("torch."):
        return (
            f"{user_place()}: {shown} is supported only in a call with torch tensors. Pass those, or use tilemm's own."
        )
    return f"{user_place()}: {shown} is not supported in a fused function. Instead, do it before or after the call."


def _pointwise(name: str) -> Spelling:
    if OPS[name].arity == 1:
        return lambda x: apply(name, x)
    return lambda x, other: apply(name, x, other)


def converted(x: Any, dtype: Any) -> Any:
    """torch gives the tensor itself if it has that type already."""
    if isinstance(dtype, ArrayValue):
        nodes_of("to", x, dtype)
        wanted = dtype.type_
    else:
        nodes_of("to", x)
        wanted = resolve(dtype, f"{user_place()}: the type")
    if wanted is not x.type_:
        return x.converted(wanted)
    return x.derived(Convert()) if x.scope.needs_rounding(x.node, wanted) else x


def _cast(dtype: str) -> Spelling:
    return lambda x: converted(x, dtype)


def _over_all_if_empty(reduce: Spelling) -> Spelling:
    """An empty tuple of axes is none of them in NumPy, and all in torch."""

    def over_all(x: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None) -> Any:
        return reduce(x, None if isinstance(axis, tuple | list) and not axis else axis, keepdims, dtype=dtype)

    return over_all


def _reduction(function: Spelling) -> Spelling:
    def reduce(x: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None) -> Any:
        if not isinstance(keepdims, int | np.bool_):  # NumPy has the type in third place
            keepdims, dtype = False, keepdims
        result = function(x, axis, keepdims)
        return result if dtype is None else function(x.astype(dtype), axis, keepdims).astype(dtype)

    return reduce


def _softmax(function: Spelling) -> Spelling:
    def normalise(x: Any, axis: Any, dtype: Any = None) -> Any:
        if axis is None:
            raise TraceError(f"{user_place()}: {function.__name__} needs its axis. Give dim=-1 for the last.")
        return function(x if dtype is None else x.astype(dtype), axis)

    return normalise


def _torch_extreme(kind: str, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if axis is None:
        return getattr(reducing, kind)(x)
    return apply(f"{kind}imum", x, axis) if isinstance(axis, ArrayValue) else reducing.extreme(kind, x, axis, keepdims)


def _extreme_method(
    kind: str, x: Any, which: Any = None, /, keepdims: bool = False, *, axis: Any = None, dim: Any = None
) -> Any:
    if dim is not None or isinstance(which, ArrayValue):
        return _torch_extreme(kind, x, which if dim is None else dim, keepdims)
    values = getattr(reducing, kind)(x, axis if which is None else which, keepdims)
    if which is None or isinstance(which, tuple):
        return values
    values.pair = TorchPair(kind, *reducing.extreme(kind, x, which, keepdims))
    return values


class TorchPair(NamedTuple):
    """What `z.max(-1)` would be in torch."""

    kind: str
    values: Any
    indices: Any

    def as_in_torch(self) -> tuple[Any, Any]:
        if library_of(self.values) is Library.TORCH:
            return self.values, self.indices
        raise TraceError(
            f"{user_place()}: .{self.kind}(n) is an array in NumPy and a pair in torch. "
            f"Write .{self.kind}(axis=n) for the array, or .{self.kind}(dim=n) for the pair."
        )


def _transpose_method(x: ArrayValue, *axes: Any) -> Any:
    """Two ints are torch's, and swap those axes, unless the array's own library takes them for the new order."""
    as_in_numpy = x.ndim == 2 and library_of(x) not in (Library.TORCH, Library.TENSORFLOW)
    return arranging.swapped(x, *axes) if len(axes) == 2 and not as_in_numpy else arranging.transposed(x, *axes)


def _addmm(x: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = multiply_matrices(mat1, mat2)
    return functions.scaled_sum(product, x, *as_factors_of(product, alpha, beta))


def as_factors_of(product: Any, *factors: Any) -> list[Any]:
    """For integers, torch truncates alpha and beta."""
    return [int(x) if isinstance(x, float) and not product.type_.is_inexact else x for x in factors]


def _dot(x: Any, other: Any) -> Any:
    if getattr(other, "ndim", 0) > 2:
        raise TraceError(f"{user_place()}: dot is supported with a second argument of 1 or 2 axes. Use @ for batches.")
    return multiply_matrices(x, other)


def _softplus(x: Any, beta: Any = 1) -> Any:
    smooth = functions.softplus(x) if beta == 1 else functions.softplus(x * beta) / beta
    # Beyond its threshold torch gives x, which differs only in float64.
    return functions.where(x * beta > _DEFAULTS["threshold"], x, smooth) if x.type_ is FLOAT64 else smooth


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    """Unlike `where`, it keeps x's type."""
    filled = functions.where(mask, value, x)
    if filled.type_ is x.type_:
        return filled
    return functions.where(mask, arranging.fitted(value, getattr(value, "shape", ()), x.type_, x.scope), x)


def _filled(value: int) -> Spelling:
    return lambda x: x.sibling(Broadcast(), x.scope.wrap(x.scope.literal(value)), x)


_ALIASES = {
    "sub": "subtract", "mul": "multiply", "div": "divide", "true_divide": "divide", "mod": "remainder", "pow": "power",
    "neg": "negative", "absolute": "abs", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal", "bitwise_not": "invert",
    "expit": "sigmoid", "special_expit": "sigmoid", "special_erf": "erf",
}  # fmt: skip
_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "int": "int32",
    "long": "int64",
    "bool": "bool",
    "cfloat": "complex64",
    "cdouble": "complex128",
}
_REDUCTIONS = ("sum", "mean", "max", "min", "argmax", "argmin", "logsumexp")

_SHARED: dict[str, Spelling] = {
    **{name: _pointwise(name) for name in OPS if name not in _OWN_OPS | _VIEWING_OPS},
    **{alias: _pointwise(name) for alias, name in _ALIASES.items()},
    **{name: _cast(dtype) for name, dtype in _CASTS.items()},
    **{name: _reduction(getattr(reducing, name)) for name in _REDUCTIONS},
    **{name: getattr(functions, name) for name in ("gelu", "leaky_relu", "clip", "detach")},
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), lambda x, other: multiply_matrices(x, other)),
    **dict.fromkeys(("clone", "copy"), arranging.copied),
    **dict.fromkeys(("to", "type"), converted),
    "astype": lambda x, dtype: x.astype(dtype),
    "positive": lambda x: +x,
    "contiguous": arranging.contiguous,
    **dict.fromkeys(("unsqueeze", "expand_dims"), arranging.unsqueeze),
    "amax": _reduction(reducing.max),
    "amin": _reduction(reducing.min),
    "softmax": _softmax(reducing.softmax),
    "log_softmax": _softmax(reducing.log_softmax),
    "where": lambda condition, x, other: functions.where(condition, x, other),
    "masked_fill": _masked_fill,
    "clamp": functions.clamp,
    "clamp_min": lambda x, min: functions.clamp(x, min=min),
    "clamp_max": lambda x, max: functions.clamp(x, max=max),
    "softplus": _softplus,
    "reciprocal": lambda x: 1 / x,
    "ceil": functions.ceil,
    "fabs": lambda x: functions.abs(functions.as_float(x)),
    "rint": lambda x: functions.round(functions.as_float(x)),
    "is_floating_point": lambda x: x.type_.kind is Kind.FLOAT,
    "isnan": lambda x: x != x,
    "logical_and": lambda x, other: (x != 0) & (other != 0),
    "logical_or": lambda x, other: (x != 0) | (other != 0),
    "logical_not": lambda x: x == 0,
    "zeros_like": _filled(0),
    "ones_like": _filled(1),
    "linear": functions.linear,
    "addmm": _addmm,
    "dot": _dot,
    "type_as": lambda x, other: converted(x, other),
    "transpose": arranging.swapped,
    "swapaxes": arranging.swapped,
    "permute": arranging.transposed,
    "t": lambda x: x.T,
    "squeeze": arranging.squeeze,
    "split": joining.split,
    "chunk": joining.chunk,
}

_AS_IN_TORCH: dict[str, Spelling] = {
    **{name: _over_all_if_empty(_SHARED[name]) for name in ("sum", "mean", "amax", "amin")},
    "clip": functions.clamp,
    "sign": functions.torch_sign,
    "squeeze": arranging.torch_squeeze,
}


def _whole_equal(x: Any, other: Any) -> NoReturn:
    raise TraceError(f"{user_place()}: torch's equal gives a Python bool, which a trace cannot know. Use == or eq.")


_BY_LIBRARY: dict[str, Spelling] = {
    **{f"torch.{kind}": partial(_torch_extreme, kind) for kind in ("max", "min")},
    **{f".{kind}": partial(_extreme_method, kind) for kind in ("max", "min")},
    **dict.fromkeys(("torch.equal", ".equal"), _whole_equal),
    ".transpose": _transpose_method,
    ".where": lambda x, condition, other: functions.where(condition, x, other),
    ".size": lambda x, axis=None: x.shape if axis is None else x.shape[arranging.axis_of(x, axis)],
    ".dim": lambda x: x.ndim,
}
