"""Arithmetic, comparisons and choices."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from tilemm.errors import OptionError
from tilemm.interop.aten.table import TABLE, entry, in_type, is_plainly, scaled, with_gradients
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, Kind
from tilemm.ir.values import ArrayValue, Value, apply
from tilemm.tracing import arranging, functions, ordering
from tilemm.tracing.functions import as_float, where

_SAME_NAME = """abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh
atanh atan2 erf erfc hypot copysign floor trunc floor_divide remainder fmod maximum minimum clamp_min clamp_max
bitwise_and bitwise_or bitwise_xor relu sigmoid silu leaky_relu"""
_RENAMED = {
    "mul": "multiply", "neg": "negative", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "bitwise_not": "invert", "special_ndtr": "normal_cdf",
    "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift", "__lshift__": "left_shift",
    "__rshift__": "right_shift",
}  # fmt: skip
TABLE.update({name: partial(apply, name) for name in _SAME_NAME.split()})
TABLE.update({name: partial(apply, own) for name, own in _RENAMED.items()})
TABLE.update(sign=functions.torch_sign, sgn=functions.torch_sign, clamp=functions.clamp, lerp=ordering.lerp)


def _is_float(x: Any) -> bool:
    return x.type_.kind is Kind.FLOAT


@entry("add")
def add(x: Any, other: Any, alpha: Any = 1) -> Any:
    return x + _times_alpha(other, alpha, x)


@entry("sub")
def subtract(x: Any, other: Any, alpha: Any = 1) -> Any:
    return x - _times_alpha(other, alpha, x)


@entry("rsub")
def subtract_from(x: Any, other: Any, alpha: Any = 1) -> Any:
    return subtract(other, x, alpha)


def _times_alpha(term: Any, alpha: Any, beside: Any) -> Any:
    """In the type of the sum, which alpha does not change."""
    if is_plainly(alpha, 1) or not isinstance(term, ArrayValue):
        return scaled(term, alpha)
    common = functions.like(term, beside).type_ if isinstance(beside, ArrayValue) else (term + beside).type_
    return in_type(in_type(term, common) * alpha, common)


@entry("div")
def divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if rounding_mode not in ("floor", "trunc"):
        raise OptionError(f"{user_place()}: rounding_mode is {rounding_mode!r}. Use None, 'floor' or 'trunc'.")
    floored = x // other
    if rounding_mode == "floor":
        return floored
    return apply("trunc", x / other) if _is_float(floored) else (x - apply("fmod", x, other)) // other


@entry("pow")
def power(x: Any, exponent: Any) -> Any:
    if isinstance(x, ArrayValue) and _is_float(x) and not isinstance(exponent, Value) and exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    return x**exponent


@entry("reciprocal")
def reciprocal(x: Any) -> Any:
    return 1 / x


@entry("ceil")
def ceil(x: Any) -> Any:
    return functions.ceil(x) if _is_float(x) else x


@entry("round")
def rounded(x: Any, *, decimals: int = 0) -> Any:
    if decimals == 0:
        return functions.round(x)
    scale = 10.0 ** abs(decimals)
    return functions.round(x * scale) / scale if decimals > 0 else functions.round(x / scale) * scale


@entry("signbit")
def sign_bit(x: Any) -> Any:
    return (apply("copysign", 1, x) if _is_float(x) else x) < 0


@entry("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def choose(condition: Any, x: Any, other: Any) -> Any:
    return where(condition, x, other)


@entry("masked_fill")
def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    is_wider = isinstance(value, ArrayValue) or not _is_float(x)
    return where(mask, arranging.fitted(value, (), x.type_, x.scope) if is_wider else value, x)


@entry("addcmul")
def add_product(x: Any, first: Any, second: Any, *, value: Any) -> Any:
    return x + scaled(first, value) * second


@entry("addcdiv")
def add_quotient(x: Any, first: Any, second: Any, *, value: Any) -> Any:
    return x + scaled(first, value) / second


def _truth(x: Any) -> Any:
    return x if x.type_ is BOOL else x != 0


TABLE["logical_not"] = lambda x: ~_truth(x)
TABLE["logical_and"] = lambda x, other: _truth(x) & _truth(other)
TABLE["logical_or"] = lambda x, other: _truth(x) | _truth(other)
TABLE["logical_xor"] = lambda x, other: _truth(x) ^ _truth(other)
TABLE["isnan"] = lambda x: x != x
TABLE["isinf"] = lambda x: abs(x) == math.inf
TABLE["isfinite"] = lambda x: abs(x) < math.inf


@entry("nan_to_num")
def nan_to_num(x: Any, nan: Any, above: Any, below: Any) -> Any:
    if functions.is_complex(x):
        return apply("complex", *(nan_to_num(part, nan, above, below) for part in (x.real, x.imag)))
    if not _is_float(x):
        return x
    largest = torch.finfo(getattr(torch, x.type_.name)).max
    above, below = largest if above is None else above, -largest if below is None else below
    return where(x != x, 0 if nan is None else nan, where(x == math.inf, above, where(x == -math.inf, below, x)))


@entry("fmax")
def larger_number(x: Any, other: Any) -> Any:
    return where((x >= other) | (other != other), x, other)


@entry("fmin")
def smaller_number(x: Any, other: Any) -> Any:
    return where((x <= other) | (other != other), x, other)


@entry("logaddexp")
def log_add_exp(x: Any, other: Any) -> Any:
    gap = where(x == other, 0, x - other)  # equal infinities have none
    value = functions.maximum(x, other) + functions.log1p(functions.exp(-abs(gap)))
    return with_gradients(
        value, (x, lambda g: g * functions.sigmoid(x - other)), (other, lambda g: g * functions.sigmoid(other - x))
    )


@entry("logaddexp2")
def log_add_exp2(x: Any, other: Any) -> Any:
    return log_add_exp(x * math.log(2), other * math.log(2)) / math.log(2)


@entry("xlogy")
def times_log(x: Any, y: Any) -> Any:
    return _times_log(x, y, functions.log(y), y)


@entry("special_xlog1py")
def times_log1p(x: Any, y: Any) -> Any:
    return _times_log(x, y, functions.log1p(y), y + 1)


def _times_log(x: Any, y: Any, log: Any, argument: Any) -> Any:
    """0 wherever x is, unless y is NaN."""
    if isinstance(log, ArrayValue) and isinstance(x, ArrayValue) and not _is_float(y):
        log = functions.log(in_type(argument, functions.like(as_float(x), y).type_))
    return with_gradients(
        where((x == 0) & (y == y), 0, x * log),
        (x, lambda g: g * where((x == 0) & (argument <= 0), 0, log)),
        (y, lambda g: g * x / argument),
    )


@entry("logit")
def logit(x: Any, eps: Any) -> Any:
    x = as_float(x)
    inside = x if eps is None else functions.clamp(x, eps, 1 - eps)
    is_inside = (x >= (eps or 0)) & (x <= 1 - (eps or 0))
    outside = math.nan if eps is None else 0
    return with_gradients(
        functions.log(inside / (1 - inside)), (x, lambda g: where(is_inside, g / (x * (1 - x)), outside))
    )


@entry("sinc")
def sinc(x: Any) -> Any:
    angle = where(x == 0, 1, as_float(x) * math.pi)
    return where(x == 0, 1, functions.sin(angle) / angle)


@entry("frac")
def fraction(x: Any) -> Any:
    return x - apply("trunc", x)


TABLE["deg2rad"] = lambda x: x * (math.pi / 180)
TABLE["rad2deg"] = lambda x: x * (180 / math.pi)
