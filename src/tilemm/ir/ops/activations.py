"""The activations of neural networks. A slope is an op of its own, so that backward kernels get its best form."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilemm.ir import special
from tilemm.ir.ops.op import LOG2_E, Op, Rule

_LINEAR = math.sqrt(8 / math.pi)  # GELU's tanh form is x * sigmoid(_LINEAR x + _CUBIC x^3)
_CUBIC = _LINEAR * 0.044715
_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)
_NORMAL_CDF = f"erfc(x * T({-math.sqrt(0.5)})) * T(0.5)"


def _normal_cdf(x: Any) -> Any:
    return special.erfc(x * -math.sqrt(0.5)) / 2


def _normal_density(f: Any, x: Any) -> Any:
    return f.exp(x * x * -0.5) * _DENSITY_AT_0


def _sigmoid(x: Any) -> Any:
    if np.iscomplexobj(x):
        return 1 / (1 + np.exp(-x))
    decay = np.exp(-np.abs(x))  # this form cannot overflow
    return np.where(x < 0, decay, 1) / (1 + decay)


def _gated_slope(argument: Any, stretch: Any) -> Any:
    """Of `x * sigmoid(argument)`, where `stretch` is x times the argument's own slope."""
    gate = _sigmoid(argument)
    return gate + gate * (1 - gate) * stretch


def _silu_curvature(f: Any, g: Any, out: Any, x: Any) -> Any:
    gate = f.sigmoid(x)
    return g * (gate * (1 - gate) * (2 + x * (1 - 2 * gate)))


def _gelu_tanh_curvature(f: Any, g: Any, out: Any, x: Any) -> Any:
    gate, rate = f.sigmoid(x * (_LINEAR + _CUBIC * (x * x))), _LINEAR + 3 * _CUBIC * (x * x)
    return g * (gate * (1 - gate) * (2 * rate + x * (rate * rate * (1 - 2 * gate) + 6 * _CUBIC * x)))


TABLE = (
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
        cuda_fast=f"logistic_base2_approx(x * {-LOG2_E}f)",
        gradients=(lambda f, g, out, x: g * out * (1 - out),),
        cost=20,
        fast_cost=6,
    ),
    Op(
        "silu",
        rule=Rule.FLOAT,
        numpy=lambda x: x * _sigmoid(x),
        cuda="x * logistic(x)",
        cuda_fast=f"x * logistic_base2_approx(x * {-LOG2_E}f)",
        gradients=(lambda f, g, out, x: g * f.silu_slope(x),),
        cost=22,
        fast_cost=8,
    ),
    Op(
        "gelu_tanh",
        rule=Rule.FLOAT,
        numpy=lambda x: x * _sigmoid(x * (_LINEAR + _CUBIC * x * x)),
        cuda=f"x * logistic(x * fma(x * x, T({_CUBIC}), T({_LINEAR})))",
        cuda_fast=f"""T slope = fma(x * x, {-LOG2_E * _CUBIC}f, {-LOG2_E * _LINEAR}f);
  return x * logistic_base2_approx(x * slope);""",
        gradients=(lambda f, g, out, x: g * f.gelu_tanh_slope(x),),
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
        gradients=(lambda f, g, out, x: g * f.gelu_slope(x),),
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
    Op(
        "silu_slope",
        rule=Rule.FLOAT,
        numpy=lambda x: _gated_slope(x, x),
        cuda="T gate = logistic(x);\n  return fma(fma(-gate, gate, gate), x, gate);",
        cuda_fast=f"""T gate = logistic_base2_approx(x * {-LOG2_E}f);
  return fma(fma(-gate, gate, gate), x, gate);""",
        gradients=(_silu_curvature,),
        cost=23,
        fast_cost=8,
    ),
    Op(
        "gelu_tanh_slope",
        rule=Rule.FLOAT,
        numpy=lambda x: _gated_slope(x * (_LINEAR + _CUBIC * x * x), x * (_LINEAR + 3 * _CUBIC * x * x)),
        cuda=f"""T gate = logistic(x * fma(x * x, T({_CUBIC}), T({_LINEAR})));
  return fma(fma(-gate, gate, gate), x * fma(x * x, T({3 * _CUBIC}), T({_LINEAR})), gate);""",
        cuda_fast=f"""T gate = logistic_base2_approx(x * fma(x * x, {-LOG2_E * _CUBIC}f, {-LOG2_E * _LINEAR}f));
  return fma(fma(-gate, gate, gate), x * fma(x * x, {3 * _CUBIC}f, {_LINEAR}f), gate);""",
        gradients=(_gelu_tanh_curvature,),
        cost=28,
        fast_cost=12,
    ),
    Op(
        "gelu_slope",
        rule=Rule.FLOAT,
        numpy=lambda x: _normal_cdf(x) + x * np.exp(x * x * -0.5) * _DENSITY_AT_0,
        cuda=f"fma(x * T({_DENSITY_AT_0}), exp(x * x * T(-0.5)), {_NORMAL_CDF})",
        # slope(x) = 1 - slope(-x). The density's factor is folded into its exponent.
        cuda_fast=f"""T density = ptx::exp2_approx(fma(x * x, {-LOG2_E / 2}f, {math.log2(_DENSITY_AT_0)}f));
  T left = fma(-fabs(x), density, normal_tail_approx(fabs(x)));
  return x < 0 ? left : 1 - left;""",
        gradients=(lambda f, g, out, x: g * (_normal_density(f, x) * (2 - x * x)),),
        cost=60,
        fast_cost=18,
    ),
)
