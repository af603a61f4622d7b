"""Pointwise maths and conversions. JAX has already brought the operands to one type."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from tilemm.interop.jaxpr.table import Equation, entry, in_type, is_constant, is_uniform
from tilemm.ir.dtypes import ARRAY_TYPES, BOOL, Kind
from tilemm.ir.values import apply
from tilemm.tracing import arranging, functions

_SAME_NAMES = (
    *("add", "sign", "square", "sqrt", "rsqrt", "cbrt", "floor", "exp", "exp2", "expm1", "log", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("real", "imag", "conj", "complex", "log2"),
)
_OPS = {
    **{name: name for name in _SAME_NAMES},
    **{"add_any": "add", "sub": "subtract", "mul": "multiply", "neg": "negative", "pow": "power"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert", "shift_left": "left_shift"},
    **{"logistic": "sigmoid"},
}


@entry(*_OPS, takes_constants=True)
def _same_meaning(equation: Equation, *operands: Any, out_dtype: Any = None) -> Any:
    if out_dtype is not None:  # it asks for the maths in a wider type
        operands = tuple(in_type(equation.lowering.array(x), equation.dtype) for x in operands)
    return _applied(equation, _OPS[equation.own.primitive.name], *operands)


def _applied(equation: Equation, op: str, *operands: Any) -> Any:
    """Constants are numbers where an array is beside them, since that is how the rewrites know them."""
    lowering, has_array = equation.lowering, not all(is_constant(x) for x in operands)
    args = [
        lowering.number(x.flat[0]) if has_array and is_constant(x) and is_uniform(x) else lowering.array(x)
        for x in operands
    ]
    return arranging.expand(apply(op, *args), equation.shape)


@entry("div", takes_constants=True)
def _divide(equation: Equation, x: Any, y: Any) -> Any:
    if equation.dtype.is_inexact:
        return _applied(equation, "divide", x, y)
    x, y = map(equation.lowering.array, (x, y))
    return functions.where(y == 0, ~(x & 0), (x - apply("fmod", x, y)) // y)  # towards zero


@entry("rem")
def _remainder(equation: Equation, x: Any, y: Any) -> Any:
    rest = apply("fmod", x, y)
    return rest if equation.dtype.kind is Kind.FLOAT else functions.where(y == 0, x, rest)


@entry("integer_pow")
def _integer_power(equation: Equation, x: Any, y: int) -> Any:
    return x ** x.scope.wrap(x.scope.literal(y))


@entry("one_minus_square")
def _one_minus_square(equation: Equation, x: Any) -> Any:
    """Factored, so that the value keeps its digits near 1. The derivative keeps its own near 0 only if it is not."""
    return functions.where(functions.abs(x) < 0.5, 1 - x * x, (1 + x) * (1 - x))


@entry("abs")
def _absolute(equation: Equation, x: Any) -> Any:
    return abs(x)  # a stand-in's has JAX's slope at 0


@entry("max", "min")
def _extreme(equation: Equation, x: Any, y: Any) -> Any:
    """Constants are arrays here, so that they take their half of a tie's gradient."""
    return (functions.maximum if equation.own.primitive.name == "max" else functions.minimum)(x, y)


@entry("clamp")
def _clamp(equation: Equation, low: Any, x: Any, high: Any) -> Any:
    """Nothing has a gradient at a bound."""
    value = functions.minimum(functions.maximum(x, low), high)
    return functions.where((x == low) | (x == high), functions.detach(value), value)


@entry("ceil")
def _ceiling(equation: Equation, x: Any) -> Any:
    return functions.ceil(x)


@entry("round")
def _round(equation: Equation, x: Any, rounding_method: Any) -> Any:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return functions.round(x)
    whole = apply("trunc", x)
    return functions.where(functions.abs(x - whole) >= 0.5, whole + functions.sign(x), whole)


@entry("is_finite")
def _is_finite(equation: Equation, x: Any) -> Any:
    return functions.abs(x) < x.scope.wrap(x.scope.literal(math.inf))


@entry("shift_right_logical", "shift_right_arithmetic")
def _shift_right(equation: Equation, x: Any, count: Any) -> Any:
    signed = equation.dtype.name.removeprefix("u")
    dtype = ARRAY_TYPES[f"u{signed}" if equation.own.primitive.name.endswith("logical") else signed]
    return x.converted(dtype) >> count.converted(dtype)


@entry("select_n")
def _select(equation: Equation, which: Any, *cases: Any) -> Any:
    if which.type_ is BOOL and len(cases) == 2:
        return functions.where(which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = functions.where(which >= number, case, chosen)
    return chosen


@entry("convert_element_type", takes_constants=True)
def _convert(equation: Equation, x: Any) -> Any:
    dtype = equation.dtype
    if is_constant(x) and is_uniform(x) and dtype.is_inexact and (dtype.kind is Kind.COMPLEX or np.isrealobj(x)):
        with np.errstate(over="ignore"):
            return np.broadcast_to(np.asarray(x.flat[0]).astype(dtype.numpy), x.shape)
    x = equation.lowering.array(x)
    return x if x.type_ is dtype else x.converted(dtype)  # with the same type, it only changes the weakness


@entry("stop_gradient")
def _stop_gradient(equation: Equation, x: Any) -> Any:
    return functions.detach(x)


@entry("copy", "copy_p", "name", takes_constants=True)
def _unchanged(equation: Equation, x: Any) -> Any:
    return x
