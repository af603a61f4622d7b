"""What "right" means. Tests and benchmarks share this one check."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# The constant c of the bound, by the operands' size. Tensor cores truncate their sums, which biases them.
_SLACK = {1: 12.0, 2: 12.0, 4: 2.0, 8: 2.0}


@dataclass(frozen=True)
class Accuracy:
    share_of_bound: float  # the largest over the elements; infinite where NaN or infinity is misplaced
    relative_error: float  # in the Frobenius norm

    @property
    def right(self) -> bool:
        return self.share_of_bound <= 1


def ulp(values: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """The spacing of `dtype` around each value."""
    info = ml_dtypes.finfo(dtype)
    size = np.clip(np.nan_to_num(np.abs(values)), float(info.smallest_normal), float(info.max))
    return np.asarray(np.ldexp(float(info.eps), np.frexp(size)[1] - 1))


def check(
    got: NDArray[Any], a: NDArray[Any], b: NDArray[Any], epilogue: Callable[[NDArray[Any]], NDArray[Any]] = lambda z: z
) -> Accuracy:  # fmt: skip
    """Compares `got` with `epilogue(a @ b)` in float64, element by element.

    The product may be off by c sqrt(K) eps (|a| @ |b|). The epilogue carries that through, and the result adds an ulp.
    """
    wide_a, wide_b, found = (x.astype(np.float64) for x in (a, b, got))
    eps = np.finfo(np.float64 if a.itemsize == 8 else np.float32).eps
    with np.errstate(all="ignore"):
        product = wide_a @ wide_b
        slack = _SLACK[a.itemsize] * math.sqrt(a.shape[-1]) * eps * (np.abs(wide_a) @ np.abs(wide_b))
        exact = np.asarray(epilogue(product))
        carried = np.fmax(*(np.abs(epilogue(product + sign * slack) - exact) for sign in (-1, 1)))
        error = np.abs(found - exact)
        same = (found == exact.astype(got.dtype).astype(np.float64)) | (np.isnan(found) & np.isnan(exact))
        share = np.where(same, 0, error / (ulp(exact, got.dtype) + np.nan_to_num(carried)))
        finite = np.isfinite(exact)
        relative = np.linalg.norm(error[finite]) / (np.linalg.norm(exact[finite]) or 1)
    return Accuracy(float(np.nan_to_num(share, nan=np.inf, posinf=np.inf).max(initial=0)), float(relative))
