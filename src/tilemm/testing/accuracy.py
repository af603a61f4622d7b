"""What "right" means. Tests and benchmarks share this one check."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_PROMOTED_EVERY, _FLOAT8_EPS = 128, 2.0**-13  # Hopper's tensor cores add float8 products with that precision
# A sum's error, in units of eps sqrt(K). Tensor cores truncate, where other units round.
_ROUNDED_GROWTH, _SPLIT_GROWTH, _TRUNCATED_GROWTH = 2, 6, 12
_TF32_ROUNDING = 2.0**-10  # of two operands
_SPLIT_FLOOR = 2.0**-38  # of a row's amax


@dataclass(frozen=True)
class Accuracy:
    share_of_bound: float  # the largest over the elements; infinite where NaN or infinity is misplaced
    relative_error: float  # in the Frobenius norm
    largest_relative_error: float = 0.0  # of one element. These two mean little where terms cancel.
    mean_relative_error: float = 0.0

    @property
    def right(self) -> bool:
        return self.share_of_bound <= 1


def ulp(values: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """The spacing of `dtype` around each value."""
    info = ml_dtypes.finfo(dtype)
    size = np.clip(np.nan_to_num(np.abs(values)), float(info.smallest_normal), float(info.max))
    return np.asarray(np.ldexp(float(info.eps), np.frexp(size)[1] - 1))


def slack(a: NDArray[Any], b: NDArray[Any], dtype: Any, precision: str | None = None) -> Any:
    """How far a kernel's sum may be from a @ b, for float64 copies of operands of this type: see docs/numerics.md."""
    size, depth, a, b = np.dtype(dtype).itemsize, a.shape[-1], np.abs(a), np.abs(b)
    precision = (precision or "ieee") if size == 4 else None
    if size == 8 or precision == "ieee":
        growth = _ROUNDED_GROWTH
    else:
        growth = _SPLIT_GROWTH if precision == "split" else _TRUNCATED_GROWTH
    share = growth * math.sqrt(depth) * float(np.finfo(np.float64 if size == 8 else np.float32).eps)
    if precision == "tf32":
        share += _TF32_ROUNDING
    if size == 1:
        share += _FLOAT8_EPS * (min(depth, _PROMOTED_EVERY) + 4)
    allowed = share * (a @ b)
    if precision == "split" and depth:
        row_amax = np.broadcast_to(a.max(-1, keepdims=True), a.shape)
        column_amax = np.broadcast_to(b.max(-min(2, b.ndim), keepdims=True), b.shape)
        allowed += _SPLIT_FLOOR * (row_amax @ b + a @ column_amax)
    return allowed


def product_and_slack(
    a: NDArray[Any], b: NDArray[Any], precision: str | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        return wide_a @ wide_b, slack(wide_a, wide_b, a.dtype, precision)


def check(
    got: NDArray[Any],
    a: NDArray[Any],
    b: NDArray[Any],
    epilogue: Callable[..., NDArray[Any]] = lambda z: z,
    second_b: NDArray[Any] | None = None,
    precision: str | None = None,
) -> Accuracy:
    """Compares `got` with `epilogue(a @ b)`, or with `epilogue(a @ b, a @ second_b)`, in float64.

    The epilogue carries the slack of the products through.
    """
    products = [product_and_slack(a, right, precision) for right in (b, second_b) if right is not None]
    with np.errstate(all="ignore"):
        exact = np.asarray(epilogue(*(product for product, _ in products)))
        corners = itertools.product(*((product - off, product + off) for product, off in products))
        carried = np.fmax.reduce([np.abs(epilogue(*corner) - exact) for corner in corners])
    return compare(got, exact, np.nan_to_num(carried))


def compare(got: NDArray[Any], exact: NDArray[Any], allowed: Any) -> Accuracy:
    """Element by element. Each may be off by what is allowed, and by an ulp of its own type, if it is a float."""
    found = got.astype(np.float64)
    with np.errstate(all="ignore"):
        if got.dtype.kind in "biu":
            error = np.where(got == exact, 0, np.maximum(1, np.abs(found - exact)))
            share = np.where(error <= allowed, 0, np.inf)
        else:
            same = (found == exact.astype(got.dtype).astype(np.float64)) | (np.isnan(found) & np.isnan(exact))
            error = np.abs(found - exact)
            share = np.where(same | np.isposinf(allowed), 0, error / (ulp(exact, got.dtype) + allowed))
        finite = np.isfinite(exact) & np.isfinite(found)
        error, sizes = error[finite], np.abs(np.asarray(exact, np.float64)[finite])
        each = error[sizes > 0] / sizes[sizes > 0]
        return Accuracy(
            float(np.nan_to_num(share, nan=np.inf, posinf=np.inf).max(initial=0)),
            float(np.linalg.norm(error) / (np.linalg.norm(sizes) or 1)),
            float(each.max(initial=0)),
            float(each.sum() / max(1, each.size)),
        )


def worst(found: Sequence[Accuracy]) -> Accuracy:
    return Accuracy(*map(max, zip(*map(astuple, found), strict=True)))
