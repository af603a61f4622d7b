"""Exponentials, logarithms, roots, and the circular and hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemm.ir import special
from tilemm.ir.dtypes import Kind
from tilemm.ir.ops.op import LOG2_E, Derivative, Op, Rule


def _from_c(name: str, numpy: Callable[..., Any], *gradients: Derivative, cost: int) -> Op:
    """A function of floats that C's library has by the same name."""
    cuda = f"{name}({', '.join('xy'[: len(gradients)])})"
    return Op(name, arity=len(gradients), rule=Rule.FLOAT, numpy=numpy, cuda=cuda, gradients=gradients, cost=cost)


def _over_squared_length(f: Any, side: Any, x: Any, y: Any) -> Any:
    length = f.hypot(x, y)  # its square could overflow
    return f.where(length == 0, 0, side / length / length)


def _asinh_slope(f: Any, g: Any, out: Any, x: Any) -> Any:
    return g / (f.cosh(out) if x.type_.kind is Kind.COMPLEX else f.hypot(x, 1))


TABLE = (
    Op(
        "exp",
        rule=Rule.FLOAT,
        numpy=np.exp,
        cuda="exp(x)",
        # The instruction flushes subnormal results, which bfloat16 can hold. Squaring keeps them.
        cuda_fast=f"T root = ptx::exp2_approx(x * {LOG2_E / 2}f);\n  return root * root;",
        gradients=(lambda f, g, out, x: g * out,),
        cost=8,
        fast_cost=4,
    ),
    _from_c("exp2", np.exp2, lambda f, g, out, x: g * out * math.log(2), cost=5),
    _from_c("log", np.log, lambda f, g, out, x: g / x, cost=25),
    Op(
        "log2",
        rule=Rule.FLOAT,
        numpy=np.log2,
        # CUDA's own is below 3 for a float64 8. With the exponent apart, every power of two is exact.
        cuda="int exponent = 0;\n  T fraction = frexp(x, &exponent);\n"
        "  return T(exponent - (fraction < T(0.75))) + log2(fraction < T(0.75) ? fraction + fraction : fraction);",
        gradients=(lambda f, g, out, x: g / (x * math.log(2)),),
        cost=25,
    ),
    Op(
        "log10",
        rule=Rule.FLOAT,
        # NumPy's float32 one misses whole answers.
        numpy=lambda x: np.log10(x, dtype=np.result_type(x, np.float64)).astype(np.result_type(x)),
        # Near a power of ten only the distance from it is computed, so that the power itself gives a whole number.
        cuda="T rough = log10(x), whole = rint(rough);\n"
        "  return fabs(rough - whole) < T(1e-4) ? whole + log10(x / exp10(whole)) : rough;",
        gradients=(lambda f, g, out, x: g / (x * math.log(10)),),
        cost=30,
    ),
    _from_c("log1p", np.log1p, lambda f, g, out, x: g / (1 + x), cost=30),
    Op(
        "sqrt",
        rule=Rule.FLOAT,
        numpy=np.sqrt,
        cuda="sqrt(x)",
        cuda_fast="ptx::sqrt_approx(x)",
        gradients=(lambda f, g, out, x: g / (out + out),),
        cost=10,
        fast_cost=5,
    ),
    _from_c("rsqrt", lambda x: 1 / np.sqrt(x), lambda f, g, out, x: g * -0.5 * out * out * out, cost=5),
    _from_c("sin", np.sin, lambda f, g, out, x: g * f.cos(x), cost=100),
    _from_c("cos", np.cos, lambda f, g, out, x: -g * f.sin(x), cost=100),
    Op(
        "tanh",
        rule=Rule.FLOAT,
        numpy=np.tanh,
        cuda="tanh(x)",
        # Near 0 the formula would cancel, and x itself is within 2^-15.
        cuda_fast=f"fabs(x) < 0x1p-7f ? x : fma(logistic_base2_approx(x * {2 * LOG2_E}f), -2.0f, 1.0f)",
        gradients=(lambda f, g, out, x: g * (1 - out * out),),
        cost=18,
        fast_cost=8,
    ),
    _from_c("erf", special.erf, lambda f, g, out, x: g * f.exp(-(x * x)) * (2 / math.sqrt(math.pi)), cost=28),
    _from_c("erfc", special.erfc, lambda f, g, out, x: g * f.exp(-(x * x)) * (-2 / math.sqrt(math.pi)), cost=46),
    _from_c("expm1", np.expm1, lambda f, g, out, x: g * f.exp(x), cost=22),
    _from_c("cbrt", np.cbrt, lambda f, g, out, x: g / (3 * out * out), cost=18),
    _from_c("tan", np.tan, lambda f, g, out, x: g * (1 + out * out), cost=100),
    _from_c("asin", np.arcsin, lambda f, g, out, x: g * f.rsqrt((1 - x) * (1 + x)), cost=26),
    _from_c("acos", np.arccos, lambda f, g, out, x: -g * f.rsqrt((1 - x) * (1 + x)), cost=28),
    _from_c("atan", np.arctan, lambda f, g, out, x: g / (1 + x * x), cost=22),
    _from_c("sinh", np.sinh, lambda f, g, out, x: g * f.cosh(x), cost=26),
    _from_c("cosh", np.cosh, lambda f, g, out, x: g * f.sinh(x), cost=16),
    _from_c("asinh", np.arcsinh, _asinh_slope, cost=48),
    _from_c("acosh", np.arccosh, lambda f, g, out, x: g * f.rsqrt(x - 1) * f.rsqrt(x + 1), cost=48),
    _from_c("atanh", np.arctanh, lambda f, g, out, x: g / ((1 - x) * (1 + x)), cost=40),
    _from_c(
        "atan2",
        np.arctan2,
        lambda f, g, out, x, y: g * _over_squared_length(f, y, x, y),
        lambda f, g, out, x, y: -g * _over_squared_length(f, x, x, y),
        cost=50,
    ),
    _from_c("hypot", np.hypot, lambda f, g, out, x, y: g * (x / out), lambda f, g, out, x, y: g * (y / out), cost=28),
)
