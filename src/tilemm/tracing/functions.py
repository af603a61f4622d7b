"""The maths that a fused function can call, as `tm.relu` and so on."""

from __future__ import annotations

from typing import Any, Literal

from tilemm.errors import OptionError, ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import Kind, promote
from tilemm.ir.primitives import Broadcast, Detach
from tilemm.ir.values import ArrayValue, Value, apply, array_argument, multiply_matrices, nodes_of


def relu(x: Any) -> Any:
    """max(x, 0). NaN stays NaN."""
    return apply("relu", x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """x where it is not negative, and `negative_slope * x` where it is."""
    return apply("leaky_relu", x, negative_slope)


def gelu(x: Any, approximate: Literal["none", "tanh"] = "none") -> Any:
    """x times the normal distribution function of x, or the tanh form that GPT-2 uses."""
    if approximate not in ("none", "tanh"):
        raise OptionError(f"{user_place()}: gelu's approximate is {approximate!r}. Use 'none' or 'tanh'.")
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


def silu(x: Any) -> Any:
    """x * sigmoid(x)."""
    return apply("silu", x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def softplus(x: Any) -> Any:
    """log(1 + exp(x)), without overflow."""
    return apply("softplus", x)


def erf(x: Any) -> Any:
    """The error function."""
    return apply("erf", x)


def exp(x: Any) -> Any:
    """e to the power x."""
    return apply("exp", x)


def exp2(x: Any) -> Any:
    """2 to the power x."""
    return apply("exp2", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return apply("log", x)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate for small x."""
    return apply("log1p", x)


def sqrt(x: Any) -> Any:
    """The square root; NaN for negative x."""
    return apply("sqrt", x)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return apply("rsqrt", x)


def square(x: Any) -> Any:
    """x * x."""
    return apply("square", x)


def sin(x: Any) -> Any:
    """The sine of x radians."""
    return apply("sin", x)


def cos(x: Any) -> Any:
    """The cosine of x radians."""
    return apply("cos", x)


def abs(x: Any) -> Any:
    """The absolute value."""
    return apply("abs", x)


def sign(x: Any) -> Any:
    """-1, 0 or 1, and for complex x, x / abs(x). NaN stays NaN."""
    return apply("sign", x)


def real(x: Any) -> Any:
    """The real part."""
    return apply("real", x)


def imag(x: Any) -> Any:
    """The imaginary part, which is 0 unless x is complex."""
    return apply("imag", x)


def conj(x: Any) -> Any:
    """The complex conjugate. On an operand of a product it costs nothing."""
    return apply("conj", x)


def angle(x: Any) -> Any:
    return apply("atan2", imag(x), real(x))


def squared_abs(x: Any) -> Any:
    """The square of abs(x), with no root in between."""
    return square(real(x)) + square(imag(x)) if is_complex(x) else x * x


def is_complex(x: Any) -> bool:
    return x.type_.kind is Kind.COMPLEX if isinstance(x, Value) else isinstance(x, complex)


def as_float(x: Any) -> Any:
    """Integers and bools in the type that a function of floats gives them."""
    return x if x.type_.is_inexact else x * 1.0


def torch_sign(x: Any) -> Any:
    """That of NaN is 0, and a bool is its own."""
    if x.type_.kind is Kind.FLOAT:
        return where(x != x, 0, sign(x))
    return x if x.type_.kind is Kind.BOOL else sign(x)


def ceil(x: Any) -> Any:
    return -floor(-x)


def floor(x: Any) -> Any:
    """The largest whole number that is not above x, in x's type."""
    return apply("floor", x)


def round(x: Any) -> Any:
    """The nearest whole number, ties to even, in x's type."""
    return apply("round", x)


def maximum(x: Any, y: Any) -> Any:
    """The larger of x and y; NaN if either is."""
    return apply("maximum", x, y)


def minimum(x: Any, y: Any) -> Any:
    """The smaller of x and y; NaN if either is."""
    return apply("minimum", x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """x limited to [min, max]. Either bound can be None. NaN stays NaN."""
    if min is not None:
        x = maximum(x, min)
    return x if max is None else minimum(x, max)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """torch's `clip`, in which x has the whole gradient at a bound."""
    if min is None:
        return apply("clamp_max", x, max)
    return apply("clamp_min", x, min) if max is None else apply("clamp", x, min, max)


def where(condition: Any, x: Any, y: Any) -> Any:
    """x where `condition` holds, and y elsewhere."""
    return apply("where", condition, x, y)


def row_index(z: Any) -> Any:
    """Each element's position along the second last axis of z, as int64."""
    return _position("row_index", z, -2)


def col_index(z: Any) -> Any:
    """Each element's position along the last axis of z, as int64."""
    return _position("col_index", z, -1)


def like(x: Any, other: Any) -> Any:
    """x with the shape and type of `x + other`. `other` is not read."""
    scope, nodes = nodes_of("like", x, other)
    dtype = promote([(scope.nodes[node].dtype, scope.nodes[node].ndim) for node in nodes])
    return scope.wrap(scope.add(Broadcast(), tuple(nodes), dtype))


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = multiply_matrices(x, weight.T if isinstance(weight, ArrayValue) else weight)
    return product if bias is None else product + bias


def scaled_sum(product: Any, c: Any, alpha: Any, beta: Any) -> Any:
    """alpha * product + beta * c. Where beta is 0, c is not read."""
    scaled = alpha * product
    if c is None:
        return scaled
    if hasattr(beta, "shape"):
        return scaled + beta * where(beta == 0, 0, c)
    return like(scaled, beta * c) if beta == 0 else scaled + beta * c


def detach(x: Any) -> Any:
    """x, through which no gradient flows."""
    x = array_argument("detach", x)
    return x.derived(Detach())


def _position(what: str, z: Any, axis: int) -> Any:
    z = array_argument(what, z)
    if z.ndim < -axis:
        raise ShapeError(f"{user_place()}: tm.{what} needs {-axis} or more axes, but {z.label} has {z.ndim}.")
    return z.position(z.ndim + axis)
