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
from dataclasses import KW_ONLY, dataclass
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
    _: KW_ONLY
    arity: int = 1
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


def _operator(
    name: str, symbol: str, *, rule: Rule, numpy: Callable[..., Any], gradients: tuple[Derivative, ...] = ()
) -> Op:
    wrapping = f"T(Unsigned<T>(x) {symbol} Unsigned<T>(y))" if gradients else None
    return Op(name, arity=2, rule=rule, numpy=numpy, cuda=f"x {symbol} y", cuda_integer=wrapping, gradients=gradients)


def _unchanged(f: Any, g: Any, *_: Any) -> Any:
    return g


def _choice(loses: Callable[[Any, Any], Any]) -> tuple[Derivative, Derivative]:
    """Two arrays share a tie, as in torch.maximum. Against a number the array has it all."""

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


def _binade(x: Any) -> Any:
    size = np.maximum(np.abs(np.where(np.isfinite(x), x, 1)), np.finfo(x.dtype).smallest_normal)
    return np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1)


def _mix(x: Any) -> Any:
    bits = x.astype(np.uint64)
    for shift, factor in zip((30, 27), _MIXERS, strict=True):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits ^ bits >> np.uint64(31)).astype(x.dtype)


def _round(x: Any) -> Any:
    return np.rint(x) if x.dtype.kind == "f" else x


def _floor(x: Any) -> Any:
    return np.floor(x) if x.dtype.kind == "f" else x


def _trunc(x: Any) -> Any:
    return np.trunc(x) if x.dtype.kind == "f" else x


def _from_c(name: str, numpy: Callable[..., Any], *gradients: Derivative, cost: int) -> Op:
    """A function of floats that C's library has by the same name."""
    cuda = f"{name}({', '.join('xy'[: len(gradients)])})"
    return Op(name, arity=len(gradients), rule=Rule.FLOAT, numpy=numpy, cuda=cuda, gradients=gradients, cost=cost)


def _over_squared_length(f: Any, side: Any, x: Any, y: Any) -> Any:
    length = f.hypot(x, y)  # its square could overflow
    return f.where(length == 0, 0, side / length / length)


_TANH_GELU = (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)  # x * sigmoid(a x + b x^3)
_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_LOG2_E = math.log2(math.e)

_NORMAL_CDF = f"erfc(x * T({-math.sqrt(0.5)})) * T(0.5)"

_TABLE = (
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
        gradients=(lambda f, g, out, x, y: g / y, lambda f, g, out, x, y: -g * (x / y / y)),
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
            lambda f, g, out, x, y: f.where((x == 0) & (y >= 0), 0, g * out * f.log(x)),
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
        rule=Rule.COMMON,
        numpy=abs,
        cuda="fabs(x)",
        cuda_integer="x < 0 ? T(0 - Unsigned<T>(x)) : x",
        gradients=(lambda f, g, out, x: g * f.sign(x),),
    ),
    Op(
        "square",
        rule=Rule.NUMERIC,
        numpy=lambda x: x * x,
        cuda="x * x",
        cuda_integer="T(Unsigned<T>(x) * Unsigned<T>(x))",
        gradients=(lambda f, g, out, x: g * (x + x),),
    ),
    Op("sign", rule=Rule.NUMERIC, numpy=np.sign, cuda="x != x ? x : T((x > 0) - (x < 0))", cost=4),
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
    Op("maximum", arity=2, rule=Rule.COMMON, numpy=np.maximum, cuda="max_or_nan(x, y)", gradients=_choice(operator.lt)),
    Op("minimum", arity=2, rule=Rule.COMMON, numpy=np.minimum, cuda="min_or_nan(x, y)", gradients=_choice(operator.gt)),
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
    # SplitMix64's finaliser, for int64: each bit of the result depends on every bit of x.
    Op(
        "mix",
        rule=Rule.SHIFT,
        numpy=_mix,
        cuda=f"""u64 bits = u64(x);
  bits = (bits ^ bits >> 30) * {_MIXERS[0]:#x}ull;
  bits = (bits ^ bits >> 27) * {_MIXERS[1]:#x}ull;
  return T(bits ^ bits >> 31);""",
        cost=6,
    ),
    Op("binade", rule=Rule.FLOAT, numpy=_binade, cuda="binade(x)", cost=4),
    Op(
        "where",
        arity=3,
        rule=Rule.SELECT,
        numpy=np.where,
        cuda="x ? y : z",
        gradients=(None, lambda f, g, out, x, y, z: f.where(x, g, 0), lambda f, g, out, x, y, z: f.where(x, 0, g)),
    ),
    Op(
        "relu",
        rule=Rule.COMMON,
        numpy=lambda x: np.maximum(x, x.dtype.type(0)),
        cuda="max_or_nan(x, T(0))",
        gradients=(lambda f, g, out, x: f.where(out <= 0, 0, g),),
    ),
    Op(
        "leaky_relu",
        arity=2,
        rule=Rule.FLOAT,
        numpy=lambda x, y: np.where(x < 0, x * y, x),
        cuda="x < 0 ? x * y : x",
        gradients=(lambda f, g, out, x, y: f.where(x > 0, g, g * y), lambda f, g, out, x, y: f.where(x > 0, 0, g * x)),
        cost=2,
    ),
    Op(
        "exp",
        rule=Rule.FLOAT,
        numpy=np.exp,
        cuda="exp(x)",
        # The instruction flushes subnormal results, which bfloat16 can hold. Squaring keeps them.
        cuda_fast=f"T root = ptx::exp2_approx(x * {_LOG2_E / 2}f);\n  return root * root;",
        gradients=(lambda f, g, out, x: g * out,),
        cost=8,
        fast_cost=4,
    ),
    Op(
        "exp2",
        rule=Rule.FLOAT,
        numpy=np.exp2,
        cuda="exp2(x)",
        gradients=(lambda f, g, out, x: g * out * math.log(2),),
        cost=5,
    ),
    Op("log", rule=Rule.FLOAT, numpy=np.log, cuda="log(x)", gradients=(lambda f, g, out, x: g / x,), cost=25),
    Op(
        "log2",
        rule=Rule.FLOAT,
        numpy=np.log2,
        cuda="log2(x)",
        gradients=(lambda f, g, out, x: g / (x * math.log(2)),),
        cost=25,
    ),
    Op(
        "log1p",
        rule=Rule.FLOAT,
        numpy=np.log1p,
        cuda="log1p(x)",
        gradients=(lambda f, g, out, x: g / (1 + x),),
        cost=30,
    ),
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
    Op(
        "rsqrt",
        rule=Rule.FLOAT,
        numpy=lambda x: 1 / np.sqrt(x),
        cuda="rsqrt(x)",
        gradients=(lambda f, g, out, x: g * -0.5 * out * out * out,),
        cost=5,
    ),
    Op("sin", rule=Rule.FLOAT, numpy=np.sin, cuda="sin(x)", gradients=(lambda f, g, out, x: g * f.cos(x),), cost=100),
    Op("cos", rule=Rule.FLOAT, numpy=np.cos, cuda="cos(x)", gradients=(lambda f, g, out, x: -g * f.sin(x),), cost=100),
    Op(
        "tanh",
        rule=Rule.FLOAT,
        numpy=np.tanh,
        cuda="tanh(x)",
        gradients=(lambda f, g, out, x: g * (1 - out * out),),
        cost=18,
    ),
    Op(
        "erf",
        rule=Rule.FLOAT,
        numpy=special.erf,
        cuda="erf(x)",
        gradients=(lambda f, g, out, x: g * f.exp(-(x * x)) * (2 / math.sqrt(math.pi)),),
        cost=28,
    ),
    _from_c("erfc", special.erfc, lambda f, g, out, x: g * f.exp(-(x * x)) * (-2 / math.sqrt(math.pi)), cost=46),
    _from_c("expm1", np.expm1, lambda f, g, out, x: g * f.exp(x), cost=22),
    _from_c("log10", np.log10, lambda f, g, out, x: g / (x * math.log(10)), cost=26),
    _from_c("cbrt", np.cbrt, lambda f, g, out, x: g / (3 * out * out), cost=18),
    _from_c("tan", np.tan, lambda f, g, out, x: g * (1 + out * out), cost=100),
    _from_c("asin", np.arcsin, lambda f, g, out, x: g * f.rsqrt((1 - x) * (1 + x)), cost=26),
    _from_c("acos", np.arccos, lambda f, g, out, x: -g * f.rsqrt((1 - x) * (1 + x)), cost=28),
    _from_c("atan", np.arctan, lambda f, g, out, x: g / (1 + x * x), cost=22),
    _from_c("sinh", np.sinh, lambda f, g, out, x: g * f.cosh(x), cost=26),
    _from_c("cosh", np.cosh, lambda f, g, out, x: g * f.sinh(x), cost=16),
    _from_c("asinh", np.arcsinh, lambda f, g, out, x: g / f.hypot(x, 1), cost=48),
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
    Op(
        "copysign",
        arity=2,
        rule=Rule.FLOAT,
        numpy=np.copysign,
        cuda="copysign(x, y)",
        gradients=(lambda f, g, out, x, y: g * f.sign(x) * f.sign(out), None),
    ),
    Op(
        "softplus",
        rule=Rule.FLOAT,
        numpy=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        cuda="max_or_nan(x, T(0)) + log1p(exp(-fabs(x)))",
        gradients=(lambda f, g, out, x: g * f.sigmoid(x),),
        cost=40,
    ),
    Op(
        "sigmoid",
        rule=Rule.FLOAT,
        numpy=_sigmoid,
        cuda="logistic(x)",
        cuda_fast=f"logistic_base2_approx(x * {-_LOG2_E}f)",
        gradients=(lambda f, g, out, x: g * out * (1 - out),),
        cost=20,
        fast_cost=6,
    ),
    Op(
        "silu",
        rule=Rule.FLOAT,
        numpy=lambda x: x * _sigmoid(x),
        cuda="x * logistic(x)",
        cuda_fast=f"x * logistic_base2_approx(x * {-_LOG2_E}f)",
        gradients=(_silu_derivative,),
        cost=22,
        fast_cost=8,
    ),
    Op(
        "gelu_tanh",
        rule=Rule.FLOAT,
        numpy=lambda x: x * _sigmoid(x * (_TANH_GELU[0] + _TANH_GELU[1] * x * x)),
        cuda=f"x * logistic(x * fma(x * x, T({_TANH_GELU[1]}), T({_TANH_GELU[0]})))",
        cuda_fast=f"""T slope = fma(x * x, {-_LOG2_E * _TANH_GELU[1]}f, {-_LOG2_E * _TANH_GELU[0]}f);
  return x * logistic_base2_approx(x * slope);""",
        gradients=(_gelu_tanh_derivative,),
        cost=25,
        fast_cost=10,
    ),
    Op(
        "gelu",
        rule=Rule.FLOAT,
        numpy=lambda x: x * _normal_cdf(x),
        cuda=f"x * ({_NORMAL_CDF})",
        # gelu(x) = relu(x) - t Phi(-t) with t = |x|.
        cuda_fast="""T t = fabs(min_or_nan(x, 13.5f));
  return fma(-t, normal_tail_approx(t), max_or_nan(x, 0.0f));""",
        gradients=(lambda f, g, out, x: g * (f.normal_cdf(x) + x * _normal_density(f, x)),),
        cost=50,
        fast_cost=14,
    ),
    Op(
        "normal_cdf",
        rule=Rule.FLOAT,
        numpy=_normal_cdf,
        cuda=_NORMAL_CDF,
        cuda_fast="T tail = normal_tail_approx(fabs(x));\n  return x < 0 ? tail : 1 - tail;",
        gradients=(lambda f, g, out, x: g * _normal_density(f, x),),
        cost=48,
        fast_cost=14,
    ),
)

OPS = {op.name: op for op in _TABLE}
