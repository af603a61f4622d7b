"""Products, reductions and scans."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tilemm.interop.jaxpr.table import Equation, entry, in_type
from tilemm.ir.dtypes import BOOL, INT32, Kind, promote
from tilemm.tracing import contracting, functions, reducing, scanning

_REDUCTIONS = {"sum": reducing.sum, "max": reducing.max, "min": reducing.min, "prod": scanning.product}
_SCANS: dict[str, Any] = {
    "cumsum": operator.add,
    "cumprod": operator.mul,
    "cummax": functions.maximum,
    "cummin": functions.minimum,
}
# Those of JAX's that say what a product does here anyway.
_ALGORITHMS = {
    "float16": "F16_F16_F32",
    "bfloat16": "BF16_BF16_F32",
    "float32": "F32_F32_F32",
    "float64": "F64_F64_F64",
}


@entry("dot_general")
def _product(equation: Equation, a: Any, b: Any, dimension_numbers: Any, precision: Any) -> Any:
    is_usual = a.type_ is b.type_ and getattr(precision, "name", None) == _ALGORITHMS.get(a.type_.name, "")
    if not (precision is None or isinstance(precision, tuple) or is_usual):
        raise equation.refusal(f"the algorithm {precision}", "Convert the operands, or give tm.fuse its `precision`.")
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    left, right = [*range(a.ndim)], [*range(a.ndim, a.ndim + b.ndim)]
    for one, other in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
        right[other] = left[one]
    output = [*map(int, a_batch), *(letter for letter in left + right if (letter in left) != (letter in right))]

    # Operands are widened only if the sum that they would have is too narrow for the result.
    common, wanted = promote([(a.type_, 1), (b.type_, 1)]), equation.dtype
    sum_type = INT32 if common.kind is Kind.INTEGER and common.size < INT32.size else common.compute
    if wanted.kind > sum_type.kind or wanted.size > sum_type.size or (wanted is not common and not a_summed):
        a, b = in_type(a, wanted), in_type(b, wanted)
    elif a.type_ is not b.type_ and not a.type_.size == b.type_.size == 1:
        a, b = in_type(a, common), in_type(b, common)
    return contracting.contract((a, b), (left, right), output)


@entry(*(f"reduce_{kind}" for kind in _REDUCTIONS))
def _reduce(equation: Equation, x: Any, axes: Sequence[int]) -> Any:
    reduce: Any = _REDUCTIONS[equation.own.primitive.name.removeprefix("reduce_")]
    return reduce(x, tuple(axes)) if axes else x


@entry("reduce_or", "reduce_and")
def _any_or_all(equation: Equation, x: Any, axes: Sequence[int]) -> Any:
    if x.type_ is not BOOL:
        raise equation.refusal("a bitwise reduction of integers")
    if equation.own.primitive.name == "reduce_or":
        return reducing.sum(x, tuple(axes)) > 0
    return reducing.sum(~x, tuple(axes)) == 0


@entry("argmax", "argmin")
def _position(equation: Equation, x: Any, axes: Sequence[int]) -> Any:
    return (reducing.argmax if equation.own.primitive.name == "argmax" else reducing.argmin)(x, axes[0])


@entry(*_SCANS)
def _scan(equation: Equation, x: Any, axis: int, reverse: bool) -> Any:
    combine = _SCANS[equation.own.primitive.name]
    if not reverse:
        return scanning.scan(combine, x, axis)
    backwards = (*[slice(None)] * axis, slice(None, None, -1))
    return scanning.scan(combine, x[backwards], axis)[backwards]
