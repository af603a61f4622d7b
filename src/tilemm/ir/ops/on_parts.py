"""What each pointwise op does to complex values, in real arithmetic on their parts. The other ops refuse them.

A formula gets the real ops as attributes of `f`, as a derivative does, and Parts. It gives Parts or a real value.
The branch cuts are C99's, so the sign of a zero imaginary part chooses the side.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Parts(NamedTuple):
    real: Any
    imag: Any
    is_real: bool = False  # then `imag` is zeros, which need no work and must not meet an infinity


def _add(f: Any, x: Parts, y: Parts) -> Parts:
    return Parts(x.real + y.real, y.imag if x.is_real else x.imag if y.is_real else x.imag + y.imag)


def _negative(f: Any, x: Parts) -> Parts:
    return Parts(-x.real, -x.imag, x.is_real)


def _subtract(f: Any, x: Parts, y: Parts) -> Parts:
    return Parts(x.real - y.real, x.imag if y.is_real else x.imag - y.imag)


def _scaled(x: Parts, factor: Any) -> Parts:
    return Parts(x.real * factor, x.imag * factor)


def _multiply(f: Any, x: Parts, y: Parts) -> Parts:
    if x.is_real or y.is_real:
        return _scaled(y, x.real) if x.is_real else _scaled(x, y.real)
    return Parts(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _divide(f: Any, x: Parts, y: Parts) -> Parts:
    """Smith's way, which squares nothing and so keeps the range."""
    if y.is_real:
        return Parts(x.real / y.real, x.imag / y.real)
    is_flat = abs(y.real) >= abs(y.imag)
    large, small = f.where(is_flat, y.real, y.imag), f.where(is_flat, y.imag, y.real)
    first, second = f.where(is_flat, x.real, x.imag), f.where(is_flat, x.imag, x.real)
    ratio = f.where(large == 0, small, small / large)
    size = large + small * ratio
    imag = (second - first * ratio) / size
    return Parts((first + second * ratio) / size, f.where(is_flat, imag, -imag))


def _reciprocal(f: Any, x: Parts) -> Parts:
    return _divide(f, Parts(1, 0), x)


def _conjugate(f: Any, x: Parts) -> Parts:
    return Parts(x.real, -x.imag, x.is_real)


def _times_i(x: Parts) -> Parts:
    return Parts(-x.imag, x.real)


def _over_i(x: Parts) -> Parts:
    return Parts(x.imag, -x.real)


def _abs(f: Any, x: Parts) -> Any:
    return f.hypot(x.real, x.imag)


def _sign(f: Any, x: Parts) -> Parts:
    size = f.where(_abs(f, x) == 0, 1, _abs(f, x))
    return Parts(x.real / size, x.imag / size)


def _equal(f: Any, x: Parts, y: Parts) -> Any:
    return (x.real == y.real) & (x.imag == y.imag)


def _where(f: Any, condition: Any, x: Parts, y: Parts) -> Parts:
    return Parts(f.where(condition, x.real, y.real), f.where(condition, x.imag, y.imag))


def _times(f: Any, factor: Any, vanishing: Any) -> Any:
    """On an axis a part is exactly 0, even where the other overflows."""
    return f.where(vanishing == 0, vanishing * f.copysign(1, factor), factor * vanishing)


def _exp(f: Any, x: Parts) -> Parts:
    size = f.exp(x.real)
    return Parts(size * f.cos(x.imag), _times(f, size, f.sin(x.imag)))


def _expm1(f: Any, x: Parts) -> Parts:
    return Parts(f.expm1(x.real) * f.cos(x.imag) - 2 * f.square(f.sin(x.imag / 2)), _exp(f, x).imag)


def _log(f: Any, x: Parts) -> Parts:
    return Parts(f.log(_abs(f, x)), f.atan2(x.imag, x.real))


def _log1p(f: Any, x: Parts) -> Parts:
    plain = _log(f, Parts(1 + x.real, x.imag))
    near_zero = f.log1p(x.real * (2 + x.real) + x.imag * x.imag) / 2
    return Parts(f.where(_abs(f, x) < 0.5, near_zero, plain.real), plain.imag)


def _sqrt(f: Any, x: Parts) -> Parts:
    """The larger part comes from a sum, and the smaller from it, so nothing cancels."""
    large = f.sqrt(abs(x.real) / 2 + _abs(f, x) / 2)
    small = f.where(large == 0, 0, f.where(abs(x.imag) == math.inf, large, abs(x.imag) / (2 * large)))
    is_left = x.real < 0
    return Parts(f.where(is_left, small, large), f.copysign(f.where(is_left, large, small), x.imag))


def _power(f: Any, x: Parts, y: Parts) -> Parts:
    if y.is_real:
        size, angle = _abs(f, x) ** y.real, f.atan2(x.imag, x.real) * y.real
        return Parts(size * f.cos(angle), _times(f, size, f.sin(angle)))
    value, is_zero = _exp(f, _multiply(f, y, _log(f, x))), _equal(f, x, Parts(0, 0))
    value = _where(f, is_zero & (y.real > 0), Parts(0, 0), value)
    return _where(f, _equal(f, y, Parts(0, 0)), Parts(1, 0), value)


def whole_power(f: Any, x: Parts, exponent: int) -> Parts:
    """By squaring, which is exact on small whole numbers. The exponent is not 0."""
    if exponent < 0:
        return _reciprocal(f, whole_power(f, x, -exponent))
    if exponent == 1:
        return x
    half = whole_power(f, x, exponent // 2)
    return _multiply(f, _multiply(f, half, half), x) if exponent % 2 else _multiply(f, half, half)


def _sinh(f: Any, x: Parts) -> Parts:
    return Parts(f.sinh(x.real) * f.cos(x.imag), _times(f, f.cosh(x.real), f.sin(x.imag)))


def _cosh(f: Any, x: Parts) -> Parts:
    return Parts(f.cosh(x.real) * f.cos(x.imag), _times(f, f.sinh(x.real), f.sin(x.imag)))


def _tanh(f: Any, x: Parts) -> Parts:
    """With all terms divided by the square of cosh, so that nothing overflows."""
    slope, tangent = f.tanh(x.real), f.tan(x.imag)
    size = 1 + f.square(slope * tangent)
    return Parts(slope * (1 + tangent * tangent) / size, tangent / f.square(f.cosh(x.real)) / size)


def _sigmoid(f: Any, x: Parts) -> Parts:
    is_left = x.real < 0
    decay = _exp(f, _where(f, is_left, x, _negative(f, x)))
    return _divide(f, _where(f, is_left, decay, Parts(1, 0)), Parts(1 + decay.real, decay.imag))


# The inverse functions are Kahan's, from "Branch Cuts for Complex Elementary Functions".


def _asin(f: Any, x: Parts) -> Parts:
    below, above = _sqrt(f, Parts(1 - x.real, -x.imag)), _sqrt(f, Parts(1 + x.real, x.imag))
    real = f.atan2(x.real, _multiply(f, below, above).real)
    return Parts(real, f.asinh(_multiply(f, _conjugate(f, below), above).imag))


def _acos(f: Any, x: Parts) -> Parts:
    below, above = _sqrt(f, Parts(1 - x.real, -x.imag)), _sqrt(f, Parts(1 + x.real, x.imag))
    return Parts(2 * f.atan2(below.real, above.real), -_asin(f, x).imag)


def _acosh(f: Any, x: Parts) -> Parts:
    below, above = _sqrt(f, Parts(x.real - 1, x.imag)), _sqrt(f, Parts(x.real + 1, x.imag))
    return Parts(f.asinh(_multiply(f, _conjugate(f, below), above).real), 2 * f.atan2(below.imag, above.real))


def _atanh(f: Any, x: Parts) -> Parts:
    return _scaled(_subtract(f, _log1p(f, x), _log1p(f, _negative(f, x))), 0.5)


FORMULAS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": _subtract,
    "negative": _negative,
    "multiply": _multiply,
    "square": lambda f, x: _multiply(f, x, x),
    "divide": _divide,
    "power": _power,
    "real": lambda f, x: x.real,
    "imag": lambda f, x: x.imag,
    "conj": _conjugate,
    "complex": lambda f, x, y: Parts(x.real, y.real),
    "abs": _abs,
    "sign": _sign,
    "round": lambda f, x: Parts(f.round(x.real), f.round(x.imag)),
    "equal": _equal,
    "not_equal": lambda f, x, y: ~_equal(f, x, y),
    "where": _where,
    "exp": _exp,
    "exp2": lambda f, x: _exp(f, _scaled(x, math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda f, x: _scaled(_log(f, x), 1 / math.log(2)),
    "log10": lambda f, x: _scaled(_log(f, x), 1 / math.log(10)),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda f, x: _reciprocal(f, _sqrt(f, x)),
    "sigmoid": _sigmoid,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda f, x: _over_i(_sinh(f, _times_i(x))),
    "cos": lambda f, x: _cosh(f, _times_i(x)),
    "tan": lambda f, x: _over_i(_tanh(f, _times_i(x))),
    "asin": _asin,
    "acos": _acos,
    "atan": lambda f, x: _over_i(_atanh(f, _times_i(x))),
    "asinh": lambda f, x: _over_i(_asin(f, _times_i(x))),
    "acosh": _acosh,
    "atanh": _atanh,
}
