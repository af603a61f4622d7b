"""Lowers a call of any torch function, method or property. torch reads the arguments, and names the ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilemm.errors import COMPILE_BACKEND, Error, TraceError
from tilemm.interop.aten.factories import from_data
from tilemm.interop.aten.lowering import Lowering, apart_from_torchs_modes, store
from tilemm.interop.aten.table import Unsupported
from tilemm.ir.builder import user_place
from tilemm.ir.values import Value, as_number, captured, from_another_trace
from tilemm.tracing.either_dtype import EitherDType
from tilemm.tracing.pytree import leaves, substituted

# Any other call that needs no op asks about strides, memory or autograd, which a trace does not know.
_NEED_NO_OP = {
    *("numel", "nelement", "ndimension", "element_size", "itemsize", "nbytes", "layout", "result_type", "conj"),
    *("is_complex", "is_signed", "is_conj", "is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn"),
}


def call(scope: Any, shown: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`shown` is the function's name for messages, such as "torch.cat" or ".view"."""
    name, out = shown.rpartition(".")[2], kwargs.get("out")
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    args, kwargs = substituted((args, kwargs), lambda value: _for_torch(scope, shown, value))
    if name == "einsum" and isinstance(args[0], str):  # torch would read all sizes, to choose an order
        function, args = torch.ops.aten.einsum, (args[0], leaves(args[1:]))
    try:
        if kwargs.get("requires_grad"):
            raise Unsupported("only its arguments can require a gradient", "Pass the tensor as an argument.")
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            return from_data(scope, name, *args, **kwargs)
        with apart_from_torchs_modes(scope):
            lowering = Lowering(scope)
            result = lowering.run(function, args, kwargs)
        if not lowering.has_met_an_op and name not in _NEED_NO_OP:
            remedy = "Call .contiguous() without asking: it costs nothing." if name == "is_contiguous" else ""
            raise Unsupported("a trace knows no tensor's strides, memory or place in autograd's graph", remedy)
    except Unsupported as error:
        raise TraceError(
            f"{user_place()}: {shown} is not supported in a fused function, since {error.cause}. {error.remedy}"
        ) from None
    except Error:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise TraceError(
            f"{user_place()}: {shown} failed in a fused function: {reason}\n"
            f"If it takes these arguments in plain torch, do it before or after the call, or use {COMPILE_BACKEND}."
        ) from error
    if out is None:
        return result
    for value, target in zip(leaves(result), leaves(out), strict=True):
        store(value, target)
    return out


def _for_torch(scope: Any, shown: str, value: Any) -> Any:
    if isinstance(value, Value):
        if value.scope is not scope or not scope.is_open:
            raise from_another_trace(shown)
        return value
    if isinstance(value, EitherDType):
        return value.own
    if isinstance(value, torch.Tensor | np.ndarray):
        raise captured(shown, value)
    return as_number(value) if isinstance(value, np.generic) else value
