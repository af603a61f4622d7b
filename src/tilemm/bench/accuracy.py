"""What "right" means. Tests and benchmarks share this one check."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# The constant c of the bound, by the operands' size. Tensor cores truncate their sums, which biases them.
_SLACK = {1: 12.0, 2: 12.0, 4: 2.0, 8: 2.0}
_SAMPLED = 192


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


def product_and_slack(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """a @ b in float64, and how far a kernel's sum may be from it: c sqrt(K) eps (|a| @ |b|)."""
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    eps = np.finfo(np.float64 if a.itemsize == 8 else np.float32).eps
    with np.errstate(all="ignore"):
        return wide_a @ wide_b, _SLACK[a.itemsize] * math.sqrt(a.shape[-1]) * eps * (np.abs(wide_a) @ np.abs(wide_b))


def check(
    got: NDArray[Any],
    a: NDArray[Any],
    b: NDArray[Any],
    epilogue: Callable[..., NDArray[Any]] = lambda z: z,
    second_b: NDArray[Any] | None = None,
) -> Accuracy:
    """Compares `got` with `epilogue(a @ b)`, or with `epilogue(a @ b, a @ second_b)`, in float64.

    The epilogue carries the slack of the products through.
    """
    products = [product_and_slack(a, right) for right in (b, second_b) if right is not None]
    with np.errstate(all="ignore"):
        exact = np.asarray(epilogue(*(product for product, _ in products)))
        corners = itertools.product(*((product - slack, product + slack) for product, slack in products))
        carried = np.fmax.reduce([np.abs(epilogue(*corner) - exact) for corner in corners])
    return compare(got, exact, np.nan_to_num(carried))


def compare(got: NDArray[Any], exact: NDArray[Any], allowed: Any) -> Accuracy:
    """Element by element. Each may be off by what is allowed, and by an ulp of its own type."""
    found = got.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(found - exact)
        same = (found == exact.astype(got.dtype).astype(np.float64)) | (np.isnan(found) & np.isnan(exact))
        share = np.where(same, 0, error / (ulp(exact, got.dtype) + allowed))
        finite = np.isfinite(exact)
        relative = np.linalg.norm(error[finite]) / (np.linalg.norm(exact[finite]) or 1)
    return Accuracy(float(np.nan_to_num(share, nan=np.inf, posinf=np.inf).max(initial=0)), float(relative))


def sample(size: int) -> NDArray[Any]:
    """The rows or columns to check of a large result. They include both ends, where tiles are ragged."""
    return np.unique(np.linspace(0, size - 1, _SAMPLED).round().astype(int))
