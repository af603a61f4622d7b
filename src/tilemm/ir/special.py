"""erf and erfc on NumPy arrays, which NumPy lacks and SciPy is too large a dependency for."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, polynomial
from numpy.typing import NDArray

_FITTED_UP_TO = 26.0  # erfc is about 1e-296 here
_VANISHES_AT = 28.0
_SERIES_UP_TO = 0.5


def erfc(x: NDArray[Any]) -> NDArray[Any]:
    size = np.minimum(np.abs(x), _VANISHES_AT)
    scaled = polynomial.polyval(_squeeze(size), _scaled_erfc_coefficients(x.dtype))
    tail = np.exp(-size * size) * scaled / (1 + size)
    return np.asarray(np.where(x < 0, 2 - tail, tail))


def erf(x: NDArray[Any]) -> NDArray[Any]:
    # 1 - erfc cancels near zero, where the Taylor series is short.
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12)]
    series = x * polynomial.polyval(x * x, np.array(terms, x.dtype))
    return np.asarray(np.where(np.abs(x) < _SERIES_UP_TO, series, np.copysign(1 - erfc(np.abs(x)), x)))


def _squeeze(x: Any) -> Any:
    """Maps [0, infinity) onto [-1, 1), where (1 + x) exp(x^2) erfc(x) is close to a polynomial."""
    return (x - 3) / (x + 3)


@cache
def _scaled_erfc_coefficients(dtype: np.dtype[Any]) -> NDArray[Any]:
    end = _squeeze(_FITTED_UP_TO)
    nodes = (chebyshev.chebpts2(200) + 1) / 2 * (end + 1) - 1
    # Points with 24 bits have exact squares, so exp(x^2) adds no error to the samples.
    points = (3 * (1 + nodes) / (1 - nodes)).astype(np.float32).astype(np.float64)
    samples = [(1 + x) * math.exp(x * x) * math.erfc(x) for x in points]
    coefficients, degree = np.zeros(1), 20 if dtype == np.float64 else 10
    for _ in range(2):  # the second pass fits the rounding errors of the first
        residuals = samples - polynomial.polyval(_squeeze(points), coefficients)
        coefficients = coefficients + chebyshev.cheb2poly(chebyshev.chebfit(_squeeze(points), residuals, degree))
    return coefficients.astype(dtype)
