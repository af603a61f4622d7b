"""The table of pointwise operations. One entry gives an op's type rule, NumPy meaning, CUDA text and derivative.

CUDA text is the body of a function of `x`, `y` and `z`, which have the compute type `T`. A single expression
needs no `return`. Every entry must let NaN through.

A derivative is a function `(f, g, out, x, ...)` for each argument. It gets traced values, with `g` the gradient of
the result, and the other ops as attributes of `f`. None stands for a derivative that is zero everywhere.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from tilemm.errors import DTypeError
from tilemm.ir import special
from tilemm.ir.dtypes import BOOL, FLOAT32, INT8, INT64, UINT64, DType, Kind, promote

Derivative = Callable[..., Any]


class Rule(Enum):
    """How an op's types follow from its arguments'."""

    COMMON = auto()  # the arguments' common type
    SIGNED = auto()  # the same, but not for bools
    NUMERIC = auto()  # the same, and bools count as int8
    FLOAT = auto()  # integers become float32
    BITS = auto()  # integers and bools only
    SHIFT = auto()  # integers only
    COMPARE = auto()  # gives bool
    SELECT = auto()  # a condition, then values of a common type


@dataclass(frozen=True)
class Op:
    name: str
    arity: int
    rule: Rule
    numpy: Callable[..., Any]
    cuda: str
    gradients: tuple[Derivative | None, ...] = ()  # none at all if it is flat
    cuda_integer: str | None = None  # where integers need other text than floats
    # For float32 values on their way to a result of 16 bits or fewer; see docs/numerics.md for the errors.
    cuda_fast: str | None = None
    python: Callable[..., Any] | None = None  # its meaning on Python numbers, where `numpy` is not that
    cost: int = 1  # roughly the float32 instructions of `cuda`
    fast_cost: int = 1

    def types(self, args: Sequence[tuple[DType, int]]) -> tuple[tuple[DType, ...], DType]:
        """From each argument's (type, ndim): the types to convert the arguments to, and the result's."""
        if self.rule is Rule.SELECT:
            common = promote(args[1:])
            return (BOOL, common, common), common
        common = promote(args)
        if self.rule is Rule.COMPARE:
            # A Python int need not fit the array that it is compared with.
            if common.kind is Kind.INTEGER and common is not UINT64 and any(t.is_number for t, _ in args):
                common = INT64
            return (common, common), BOOL
        if self.rule in (Rule.BITS, Rule.SHIFT) and common.kind is Kind.FLOAT:
            raise DTypeError(f"{self.name} needs integers or bools, but got {common}. Use .astype() first.")
        if self.rule is Rule.SIGNED and common is BOOL:
            raise DTypeError(f"{self.name} is not defined for bools. Use ~ or ^, or .astype() first.")
        if self.rule is Rule.FLOAT and common.kind is not Kind.FLOAT:
            common = FLOAT32
        if self.rule in (Rule.NUMERIC, Rule.SHIFT) and common is BOOL:
            common = INT8
        return (common,) * self.arity, common


def _operator(name: str, rule: Rule, symbol: str, function: Callable[..., Any], *gradients: Derivative) -> Op:
    wrapping = f"T(Unsigned<T>(x) {symbol} Unsigned<T>(y))" if gradients else None
    return Op(name, 2, rule, function, f"x {symbol} y", gradients, wrapping)


def _unchanged(f: Any, g: Any, *_: Any) -> Any:
    return g


def _choice(loses: Callable[[Any, Any], Any]) -> tuple[Derivative, Derivative]:
    """Two arrays share a tie, as in torch.maximum. Against a number the array has it all, as in torch.clamp."""

    def share(f: Any, g: Any, own: Any, other: Any) -> Any:
        return f.where(loses(own, other), 0, f.where(own == other, g * 0.5, g) if hasattr(other, "shape") else g)

    return lambda f, g, out, x, y: share(f, g, x, y), lambda f, g, out, x, y: share(f, g, y, x)


def _silu_derivative(f: Any, g: Any, out: Any, x: Any) -> Any:
    gate = f.sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _gelu_tanh_derivative(f: Any, g: Any, out: Any, x: Any) -> Any:
    linear, cubic = _TANH_GELU
    gate = f.sigmoid(x * (linear + cubic * (x * x)))
    return g * gate * (1 + x * (1 - gate) * (linear + 3 * cubic * (x * x)))


def _normal_cdf(x: Any) -> Any:
    return special.erfc(x * -math.sqrt(0.5)) / 2


def _normal_density(f: Any, x: Any) -> Any:
    return f.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _sigmoid(x: Any) -> Any:
    decay = np.exp(-np.abs(x))  # this form cannot overflow
    return np.where(x < 0, decay, 1) / (1 + decay)


def _power(x: Any, y: Any) -> Any:
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _round(x: Any) -> Any:
    return np.rint(x) if x.dtype.kind == "f" else x


def _floor(x: Any) -> Any:
    return np.floor(x) if x.dtype.kind == "f" else x


_TANH_GELU = (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)  # x * sigmoid(a x + b x^3)
_LOG2_E = math.log2(math.e)

_NORMAL_CDF = f"erfc(x * T({-math.sqrt(0.5)})) * T(0.5)"

_TABLE = (
    _operator("add", Rule.COMMON, "+", operator.add, _unchanged, _unchanged),
    _operator("subtract", Rule.SIGNED, "-", operator.sub, _unchanged, lambda f, g, out, x, y: -g),
    _operator("multiply", Rule.COMMON, "*", operator.mul, lambda f, g, out, x, y: g * y, lambda f, g, out, x, y: g * x),
    Op(
        "divide", 2, Rule.FLOAT, operator.truediv, "x / y",
        (lambda f, g, out, x, y: g / y, lambda f, g, out, x, y: -g * (x / y / y)), cost=10,
    ),
    Op(
        "floor_divide", 2, Rule.NUMERIC, operator.floordiv,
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
        "remainder", 2, Rule.NUMERIC, operator.mod,
        cuda="""T rest = fmod(x, y);
  if (rest == 0) return copysign(T(0), y);
  return (rest < 0) != (y < 0) ? rest + y : rest;""",
        cuda_integer="""if (y == 0 || (y < 0 && y == T(-1))) return 0;
  T rest = x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? T(rest + y) : rest;""",
        gradients=(_unchanged, lambda f, g, out, x, y: -g * (x // y)), cost=60,
    ),
    Op(
        "power", 2, Rule.NUMERIC, _power, "pow(x, y)",
        (
            lambda f, g, out, x, y: f.where(y == 0, 0, g * y * x ** (y - 1.0)),
            lambda f, g, out, x, y: f.where((x == 0) & (y >= 0), 0, g * out * f.log(x)),
        ),
        cuda_integer="""if (y < 0) return x == 1 || x == T(-1) ? (y & 1 ? x : T(1)) : T(0);
  Unsigned<T> result = 1, base = x;
  for (; y != 0; y >>= 1, base *= base) result *= y & 1 ? base : 1;
  return T(result);""",
        python=operator.pow, cost=80,
    ),
    Op("negative", 1, Rule.SIGNED, operator.neg, "-x", (lambda f, g, out, x: -g,), "T(0 - Unsigned<T>(x))"),
    Op(
        "abs", 1, Rule.COMMON, abs, "fabs(x)", (lambda f, g, out, x: g * f.sign(x),),
        "x < 0 ? T(0 - Unsigned<T>(x)) : x",
    ),
    Op(
        "square", 1, Rule.NUMERIC, lambda x: x * x, "x * x", (lambda f, g, out, x: g * (x + x),),
        "T(Unsigned<T>(x) * Unsigned<T>(x))",
    ),
    Op("sign", 1, Rule.NUMERIC, np.sign, "x != x ? x : T((x > 0) - (x < 0))", cost=4),
    Op("floor", 1, Rule.COMMON, _floor, "floor(x)", cuda_integer="x"),
    Op("round", 1, Rule.COMMON, _round, "rint(x)", cuda_integer="x"),
    _operator("less", Rule.COMPARE, "<", operator.lt),
    _operator("less_equal", Rule.COMPARE, "<=", operator.le),
    _operator("greater", Rule.COMPARE, ">", operator.gt),
    _operator("greater_equal", Rule.COMPARE, ">=", operator.ge),
    _operator("equal", Rule.COMPARE, "==", operator.eq),
    _operator("not_equal", Rule.COMPARE, "!=", operator.ne),
    _operator("bitwise_and", Rule.BITS, "&", operator.and_),
    _operator("bitwise_or", Rule.BITS, "|", operator.or_),
    _operator("bitwise_xor", Rule.BITS, "^", operator.xor),
    Op("invert", 1, Rule.BITS, operator.invert, "is_same<T, bool> ? T(!x) : T(~Unsigned<T>(x))"),
    Op("left_shift", 2, Rule.SHIFT, operator.lshift, "u64(y) < 8 * sizeof(T) ? T(Unsigned<T>(x) << y) : T(0)"),
    Op("right_shift", 2, Rule.SHIFT, operator.rshift, "u64(y) < 8 * sizeof(T) ? T(x >> y) : T(x < 0 ? -1 : 0)"),
    Op("maximum", 2, Rule.COMMON, np.maximum, "max_or_nan(x, y)", _choice(operator.lt)),
    Op("minimum", 2, Rule.COMMON, np.minimum, "min_or_nan(x, y)", _choice(operator.gt)),
    Op(
        "where", 3, Rule.SELECT, np.where, "x ? y : z",
        (None, lambda f, g, out, x, y, z: f.where(x, g, 0), lambda f, g, out, x, y, z: f.where(x, 0, g)),
    ),
    Op(
        "relu", 1, Rule.COMMON, lambda x: np.maximum(x, x.dtype.type(0)), "max_or_nan(x, T(0))",
        (lambda f, g, out, x: f.where(out <= 0, 0, g),),
    ),
    Op(
        "leaky_relu", 2, Rule.FLOAT, lambda x, y: np.where(x < 0, x * y, x), "x < 0 ? x * y : x",
        (lambda f, g, out, x, y: f.where(x > 0, g, g * y), lambda f, g, out, x, y: f.where(x > 0, 0, g * x)), cost=2,
    ),
    Op(
        "exp", 1, Rule.FLOAT, np.exp, "exp(x)", (lambda f, g, out, x: g * out,), cost=8, fast_cost=4,
        # The instruction flushes subnormal results, which bfloat16 can hold. Squaring keeps them.
        cuda_fast=f"T root = ptx::exp2_approx(x * {_LOG2_E / 2}f);\n  return root * root;",
    ),
    Op("exp2", 1, Rule.FLOAT, np.exp2, "exp2(x)", (lambda f, g, out, x: g * out * math.log(2),), cost=5),
    Op("log", 1, Rule.FLOAT, np.log, "log(x)", (lambda f, g, out, x: g / x,), cost=25),
    Op("log1p", 1, Rule.FLOAT, np.log1p, "log1p(x)", (lambda f, g, out, x: g / (1 + x),), cost=30),
    Op(
        "sqrt", 1, Rule.FLOAT, np.sqrt, "sqrt(x)", (lambda f, g, out, x: g / (out + out),),
        cuda_fast="ptx::sqrt_approx(x)", cost=10, fast_cost=5,
    ),
    Op(
        "rsqrt", 1, Rule.FLOAT, lambda x: 1 / np.sqrt(x), "rsqrt(x)",
        (lambda f, g, out, x: g * -0.5 * out * out * out,), cost=5,
    ),
    Op("sin", 1, Rule.FLOAT, np.sin, "sin(x)", (lambda f, g, out, x: g * f.cos(x),), cost=100),
    Op("cos", 1, Rule.FLOAT, np.cos, "cos(x)", (lambda f, g, out, x: -g * f.sin(x),), cost=100),
    Op("tanh", 1, Rule.FLOAT, np.tanh, "tanh(x)", (lambda f, g, out, x: g * (1 - out * out),), cost=18),
    Op(
        "erf", 1, Rule.FLOAT, special.erf, "erf(x)",
        (lambda f, g, out, x: g * f.exp(-(x * x)) * (2 / math.sqrt(math.pi)),), cost=28,
    ),
    Op(
        "softplus", 1, Rule.FLOAT, lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        "max_or_nan(x, T(0)) + log1p(exp(-fabs(x)))", (lambda f, g, out, x: g * f.sigmoid(x),), cost=40,
    ),
    Op(
        "sigmoid", 1, Rule.FLOAT, _sigmoid, "logistic(x)", (lambda f, g, out, x: g * out * (1 - out),),
        cuda_fast=f"logistic_base2_approx(x * {-_LOG2_E}f)", cost=20, fast_cost=6,
    ),
    Op(
        "silu", 1, Rule.FLOAT, lambda x: x * _sigmoid(x), "x * logistic(x)", (_silu_derivative,),
        cuda_fast=f"x * logistic_base2_approx(x * {-_LOG2_E}f)", cost=22, fast_cost=8,
    ),
    Op(
        "gelu_tanh", 1, Rule.FLOAT, lambda x: x * _sigmoid(x * (_TANH_GELU[0] + _TANH_GELU[1] * x * x)),
        f"x * logistic(x * fma(x * x, T({_TANH_GELU[1]}), T({_TANH_GELU[0]})))", (_gelu_tanh_derivative,),
        cuda_fast=f"""T slope = fma(x * x, {-_LOG2_E * _TANH_GELU[1]}f, {-_LOG2_E * _TANH_GELU[0]}f);
  return x * logistic_base2_approx(x * slope);""",
        cost=25, fast_cost=10,
    ),
    Op(
        "gelu", 1, Rule.FLOAT, lambda x: x * _normal_cdf(x), f"x * ({_NORMAL_CDF})",
        (lambda f, g, out, x: g * (f.normal_cdf(x) + x * _normal_density(f, x)),),
        # gelu(x) = relu(x) - t Phi(-t) with t = |x|.
        cuda_fast="""T t = fabs(min_or_nan(x, 13.5f));
  return fma(-t, normal_tail_approx(t), max_or_nan(x, 0.0f));""",
        cost=50, fast_cost=14,
    ),
    Op(
        "normal_cdf", 1, Rule.FLOAT, _normal_cdf, _NORMAL_CDF, (lambda f, g, out, x: g * _normal_density(f, x),),
        cuda_fast="T tail = normal_tail_approx(fabs(x));\n  return x < 0 ? tail : 1 - tail;", cost=48, fast_cost=14,
    ),
)  # fmt: skip

OPS = {op.name: op for op in _TABLE}
