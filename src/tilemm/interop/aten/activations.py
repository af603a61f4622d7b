"""Activations, each with torch's own slope at its corners."""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import axes_of, check_not_negative, entry, in_type, scaled, with_gradients
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT32, DType
from tilemm.ir.values import apply
from tilemm.tracing import arranging, functions, reducing
from tilemm.tracing.arranging import along
from tilemm.tracing.functions import where


@entry("gelu")
def gelu(x: Any, *, approximate: Any) -> Any:
    return functions.gelu(x, approximate)


@entry("elu")
def elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    below = apply("expm1", scaled(where(x > 0, 0, x), input_scale))  # an infinity would spoil the other side's gradient
    return scaled(where(x > 0, x, scaled(below, alpha)), scale)


@entry("celu")
def celu(x: Any, alpha: Any) -> Any:
    return elu(x, alpha, 1, 1 / alpha)


@entry("softplus")
def softplus(x: Any, beta: Any, threshold: Any) -> Any:
    return where(x * beta > threshold, x, functions.softplus(x * beta) / beta)


@entry("mish")
def mish(x: Any) -> Any:
    return x * functions.tanh(functions.softplus(x))


@entry("log_sigmoid")
def log_sigmoid(x: Any) -> Any:
    return -functions.softplus(-x)


@entry("log_sigmoid_forward")
def log_sigmoid_and_buffer(x: Any) -> Any:
    return log_sigmoid(x), functions.exp(-abs(x))


@entry("hardtanh")
def hardtanh(x: Any, low: Any, high: Any) -> Any:
    return in_type(where(x <= low, low, where(x >= high, high, x)), x.type_)


@entry("hardsigmoid")
def hardsigmoid(x: Any) -> Any:
    return hardtanh(x + 3, 0, 6) / 6


@entry("hardswish")
def hardswish(x: Any) -> Any:
    return x * hardsigmoid(x)


@entry("threshold")
def threshold(x: Any, limit: Any, value: Any) -> Any:
    return in_type(where(x <= limit, value, x), x.type_)


@entry("hardshrink")
def hardshrink(x: Any, width: Any) -> Any:
    return where(abs(x) <= width, 0, x)


@entry("softshrink")
def softshrink(x: Any, width: Any) -> Any:
    check_not_negative("softshrink's lambd", width)
    return where(abs(x) <= width, 0, where(x > 0, x - width, x + width))


@entry("_prelu_kernel")
def prelu(x: Any, slope: Any) -> Any:
    return functions.leaky_relu(x, slope)


@entry("rrelu")
def rrelu(x: Any, low: Any, high: Any, is_training: bool, generator: Any) -> Any:
    return NotImplemented if is_training else functions.leaky_relu(x, (low + high) / 2)


@entry("glu")
def glu(x: Any, dim: Any) -> Any:
    size = x.shape[arranging.axis_of(x, dim)]
    if size % 2:
        raise ShapeError(f"{user_place()}: glu halves an axis, and that of {x.label} is {size}. Make it even.")
    return along(x, dim, slice(None, size // 2)) * functions.sigmoid(along(x, dim, slice(size // 2, None)))


@entry("softmax")
def softmax(x: Any, dim: Any, dtype: DType | None) -> Any:
    return reducing.softmax(in_type(x, dtype), axes_of(x, dim))


@entry("log_softmax")
def log_softmax(x: Any, dim: Any, dtype: DType | None) -> Any:
    return reducing.log_softmax(in_type(x, dtype), axes_of(x, dim))


@entry("_softmax")
def widened_softmax(x: Any, dim: Any, widens: bool) -> Any:
    return softmax(x, dim, FLOAT32 if widens else None)


@entry("_log_softmax")
def widened_log_softmax(x: Any, dim: Any, widens: bool) -> Any:
    return log_softmax(x, dim, FLOAT32 if widens else None)


@entry("_safe_softmax")
def safe_softmax(x: Any, dim: Any, dtype: DType | None = None) -> Any:
    """A row of minus infinities gives zeros, and its gradient is zeros."""
    x, axes = in_type(x, dtype), axes_of(x, dim)
    if not all(x.shape[axis] for axis in axes):
        return x
    probabilities = where(reducing.max(x, axes, True) == -math.inf, 0, reducing.softmax(x, axes))
    return with_gradients(
        probabilities, (x, lambda g: probabilities * (g - reducing.sum(g * probabilities, axes, True)))
    )
