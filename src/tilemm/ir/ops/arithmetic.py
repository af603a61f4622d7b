"""Arithmetic, comparisons, bits and choices."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemm.ir.dtypes import Kind
from tilemm.ir.ops.op import Derivative, Op, Rule


def _operator(
    name: str, symbol: str, *, rule: Rule, numpy: Callable[..., Any], gradients: tuple[Derivative, ...] = ()
) -> Op:
    is_arithmetic = bool(gradients)  # which can overflow, and C defines that only for unsigned integers
    wrapping = f"T(Unsigned<T>(x) {symbol} Unsigned<T>(y))" if is_arithmetic else None
    return Op(name, arity=2, rule=rule, numpy=numpy, cuda=f"x {symbol} y", cuda_integer=wrapping, gradients=gradients)


def _unchanged(f: Any, g: Any, *_: Any) -> Any:
    return g


def _extreme_gradients(loses: Callable[[Any, Any], Any]) -> tuple[Derivative, Derivative]:
    """Two arrays share a tie, as in torch.maximum. Against a number the array has it all."""

    def share(f: Any, g: Any, own: Any, other: Any) -> Any:
        return f.where(loses(own, other), 0, f.where(own == other, g * 0.5, g) if hasattr(other, "shape") else g)

    return lambda f, g, out, x, y: share(f, g, x, y), lambda f, g, out, x, y: share(f, g, y, x)


def _power(x: Any, y: Any) -> Any:
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _log_argument(x: Any, out: Any) -> Any:
    """A negative base has a logarithm if the power is complex."""
    return x + 0j if out.type_.kind is Kind.COMPLEX and x.type_.kind is not Kind.COMPLEX else x


def _sign_gradient(f: Any, g: Any, out: Any, x: Any) -> Any:
    """A complex sign moves along the unit circle. A real one is flat."""
    return f.where(x == 0, 0, f.complex(0, f.imag(g * out)) / x) if x.type_.kind is Kind.COMPLEX else None


def _round(x: Any) -> Any:
    return np.rint(x) if x.dtype.kind in "fc" else x


def _floor(x: Any) -> Any:
    return np.floor(x) if x.dtype.kind == "f" else x


def _trunc(x: Any) -> Any:
    return np.trunc(x) if x.dtype.kind == "f" else x


QUOTIENT_GRADIENTS = (lambda f, g, out, x, y, *_: g / y, lambda f, g, out, x, y, *_: -g * (x / y / y))

TABLE = (
    _operator("add", "+", rule=Rule.COMMON, numpy=operator.add, gradients=(_unchanged, _unchanged)),
    _operator(
        "subtract", "-", rule=Rule.SIGNED, numpy=operator.sub, gradients=(_unchanged, lambda f, g, out, x, y: -g)
    ),
    _operator(
        "multiply",
        "*",
        rule=Rule.COMMON,
        numpy=operator.mul,
        gradients=(lambda f, g, out, x, y: g * y, lambda f, g, out, x, y: g * x),
    ),
    Op(
        "divide",
        arity=2,
        rule=Rule.FLOAT,
        numpy=operator.truediv,
        cuda="x / y",
        gradients=QUOTIENT_GRADIENTS,
        cost=10,
    ),
    Op(
        "floor_divide",
        arity=2,
        rule=Rule.NUMERIC,
        numpy=operator.floordiv,
        cuda="""if (y == 0) return x / y;
  T rest = fmod(x, y), quotient = (x - rest) / y;
  if (rest != 0 && (rest < 0) != (y < 0)) quotient -= 1;
  if (quotient == 0) return copysign(T(0), x / y);
  T whole = floor(quotient);
  return quotient - whole > T(0.5) ? whole + 1 : whole;""",
        cuda_integer="""if (y == 0) return 0;
  if (y < 0 && y == T(-1)) return T(0 - Unsigned<T>(x));
  return T(x / y - (x % y != 0 && (x < 0) != (y < 0)));""",
        cost=80,
    ),
    Op(
        "remainder",
        arity=2,
        rule=Rule.NUMERIC,
        numpy=operator.mod,
        cuda="""T rest = fmod(x, y);
  if (rest == 0) return copysign(T(0), y);
  return (rest < 0) != (y < 0) ? rest + y : rest;""",
        cuda_integer="""if (y == 0 || (y < 0 && y == T(-1))) return 0;
  T rest = x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? T(rest + y) : rest;""",
        gradients=(_unchanged, lambda f, g, out, x, y: -g * (x // y)),
        cost=60,
    ),
    Op(
        "fmod",
        arity=2,
        rule=Rule.NUMERIC,
        numpy=np.fmod,
        cuda="fmod(x, y)",
        cuda_integer="y == 0 || (y < 0 && y == T(-1)) ? T(0) : T(x % y)",
        gradients=(_unchanged, lambda f, g, out, x, y: -g * f.round((x - out) / y)),
        cost=55,
    ),
    Op(
        "power",
        arity=2,
        rule=Rule.NUMERIC,
        numpy=_power,
        python=operator.pow,
        cuda="pow(x, y)",
        cuda_integer="""if (y < 0) return x == 1 || x == T(-1) ? (y & 1 ? x : T(1)) : T(0);
  Unsigned<T> result = 1, base = x;
  for (; y != 0; y >>= 1, base *= base) result *= y & 1 ? base : 1;
  return T(result);""",
        gradients=(
            lambda f, g, out, x, y: f.where(y == 0, 0, g * y * x ** (y - 1.0)),
            lambda f, g, out, x, y: f.where((x == 0) & (f.real(y) >= 0), 0, g * out * f.log(_log_argument(x, out))),
        ),
        cost=80,
    ),
    Op(
        "negative",
        rule=Rule.SIGNED,
        numpy=operator.neg,
        cuda="-x",
        cuda_integer="T(0 - Unsigned<T>(x))",
        gradients=(lambda f, g, out, x: -g,),
    ),
    Op(
        "abs",
        rule=Rule.PART,
        numpy=abs,
        cuda="fabs(x)",
        cuda_integer="x < 0 ? T(0 - Unsigned<T>(x)) : x",
        gradients=(lambda f, g, out, x: g * f.conj(f.sign(x)),),
    ),
    Op(
        "square",
        rule=Rule.NUMERIC,
        numpy=lambda x: x * x,
        cuda="x * x",
        cuda_integer="T(Unsigned<T>(x) * Unsigned<T>(x))",
        gradients=(lambda f, g, out, x: g * (x + x),),
    ),
    Op(
        "sign",
        rule=Rule.NUMERIC,
        numpy=np.sign,
        cuda="x != x ? x : T((x > 0) - (x < 0))",
        gradients=(_sign_gradient,),
        cost=4,
    ),
    Op("floor", rule=Rule.COMMON, numpy=_floor, cuda="floor(x)", cuda_integer="x"),
    Op("round", rule=Rule.COMMON, numpy=_round, cuda="rint(x)", cuda_integer="x"),
    Op("trunc", rule=Rule.COMMON, numpy=_trunc, cuda="trunc(x)", cuda_integer="x"),
    _operator("less", "<", rule=Rule.COMPARE, numpy=operator.lt),
    _operator("less_equal", "<=", rule=Rule.COMPARE, numpy=operator.le),
    _operator("greater", ">", rule=Rule.COMPARE, numpy=operator.gt),
    _operator("greater_equal", ">=", rule=Rule.COMPARE, numpy=operator.ge),
    _operator("equal", "==", rule=Rule.COMPARE, numpy=operator.eq),
    _operator("not_equal", "!=", rule=Rule.COMPARE, numpy=operator.ne),
    _operator("bitwise_and", "&", rule=Rule.BITS, numpy=operator.and_),
    _operator("bitwise_or", "|", rule=Rule.BITS, numpy=operator.or_),
    _operator("bitwise_xor", "^", rule=Rule.BITS, numpy=operator.xor),
    Op("invert", rule=Rule.BITS, numpy=operator.invert, cuda="is_same<T, bool> ? T(!x) : T(~Unsigned<T>(x))"),
    Op(
        "left_shift",
        arity=2,
        rule=Rule.SHIFT,
        numpy=operator.lshift,
        cuda="u64(y) < 8 * sizeof(T) ? T(Unsigned<T>(x) << y) : T(0)",
    ),
    Op(
        "right_shift",
        arity=2,
        rule=Rule.SHIFT,
        numpy=operator.rshift,
        cuda="u64(y) < 8 * sizeof(T) ? T(x >> y) : T(x < 0 ? -1 : 0)",
    ),
    Op(
        "maximum",
        arity=2,
        rule=Rule.COMMON,
        numpy=np.maximum,
        cuda="max_or_nan(x, y)",
        gradients=_extreme_gradients(operator.lt),
    ),
    Op(
        "minimum",
        arity=2,
        rule=Rule.COMMON,
        numpy=np.minimum,
        cuda="min_or_nan(x, y)",
        gradients=_extreme_gradients(operator.gt),
    ),
    # torch's. The argument has the whole gradient at a bound, and none where it is NaN.
    Op(
        "clamp_min",
        arity=2,
        rule=Rule.COMMON,
        numpy=np.maximum,
        cuda="max_or_nan(x, y)",
        gradients=(lambda f, g, out, x, y: f.where(x >= y, g, 0), lambda f, g, out, x, y: f.where(x < y, g, 0)),
    ),
    Op(
        "clamp_max",
        arity=2,
        rule=Rule.COMMON,
        numpy=np.minimum,
        cuda="min_or_nan(x, y)",
        gradients=(lambda f, g, out, x, y: f.where(x <= y, g, 0), lambda f, g, out, x, y: f.where(x > y, g, 0)),
    ),
    Op(
        "clamp",
        arity=3,
        rule=Rule.COMMON,
        numpy=lambda x, y, z: np.minimum(np.maximum(x, y), z),
        cuda="min_or_nan(max_or_nan(x, y), z)",
        gradients=(
            lambda f, g, out, x, y, z: f.where((x >= y) & (x <= z), g, 0),
            lambda f, g, out, x, y, z: f.where((x < y) & (y < z), g, 0),
            lambda f, g, out, x, y, z: f.where((x > z) | (z < y), g, 0),
        ),
        cost=2,
    ),
    Op(
        "where",
        arity=3,
        rule=Rule.SELECT,
        numpy=np.where,
        cuda="x ? y : z",
        gradients=(None, lambda f, g, out, x, y, z: f.where(x, g, 0), lambda f, g, out, x, y, z: f.where(x, 0, g)),
    ),
    Op(
        "copysign",
        arity=2,
        rule=Rule.FLOAT,
        numpy=np.copysign,
        cuda="copysign(x, y)",
        gradients=(lambda f, g, out, x, y: g * f.sign(x) * f.sign(out), None),
    ),
)
