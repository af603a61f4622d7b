"""One block's product on the CPU. Every type goes through BLAS, and integers stay exact."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.program.dtypes import DType, Kind

_DEPTH = 4096  # bounds the converted operands, and keeps sums of 16-bit limbs exact in float64
_LIMB_BITS = 16
_INVARIANT_ROWS = 8  # in taller blocks, OpenBLAS sums a row differently by its position


def multiply(a: NDArray[Any], b: NDArray[Any], sum_type: DType, batch_invariant: bool) -> NDArray[Any]:
    """a @ b.mT for arrays of four axes.

    BLAS picks its kernel, and so its order of summing, by shape and layout. With `batch_invariant`, both operands
    are copied and A is cut into blocks of one height, so that it sees the same problem whatever the call's M.
    """
    shape = (*a.shape[:3], b.shape[2])
    a, b = (x[tuple(slice(None if stride else 1) for stride in x.strides[:2])] for x in (a, b))
    total = None
    for start in range(0, a.shape[3], _DEPTH):
        left, right = a[..., start : start + _DEPTH], b[..., start : start + _DEPTH]
        if batch_invariant:
            padded = np.zeros((*left.shape[:2], shape[2] + -shape[2] % _INVARIANT_ROWS, left.shape[3]), left.dtype)
            padded[:, :, : shape[2]] = left
            left = padded.reshape(*left.shape[:2], -1, _INVARIANT_ROWS, left.shape[3])
            right = np.ascontiguousarray(right)[:, :, None]
        if sum_type.kind is Kind.FLOAT:
            part = _for_blas(left, sum_type.numpy) @ _for_blas(right, sum_type.numpy).mT
        else:
            part = _integer_product(left, right, sum_type)
        total = part if total is None else np.add(total, part, out=total)
    assert total is not None
    return np.broadcast_to(total.reshape(*total.shape[:2], -1, shape[3])[:, :, : shape[2]], shape)


def _for_blas(x: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """NumPy falls back on a slow loop for a matrix that BLAS cannot address."""
    addressable = x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0
    return x.astype(dtype, copy=False) if addressable else np.ascontiguousarray(x, dtype)


def _integer_product(a: NDArray[Any], b: NDArray[Any], sum_type: DType) -> NDArray[Any]:
    total: Any = 0
    b_limbs = _limbs(b)
    for i, left in enumerate(_limbs(a)):
        for j, right in enumerate(b_limbs):
            if (shift := (i + j) * _LIMB_BITS) < 8 * sum_type.size:
                total = total + ((left @ right.mT).astype(np.int64) << shift)
    return np.asarray(total.astype(sum_type.numpy))


def _limbs(x: NDArray[Any]) -> list[NDArray[Any]]:
    """Digits in base 2^16, lowest first, with the sign in the last. Small values need few."""
    limbs = []
    while x.itemsize > 1 and max(int(x.max()), -int(x.min())) >> _LIMB_BITS:
        limbs.append(x & (2**_LIMB_BITS - 1))
        x = x >> _LIMB_BITS
    return [_for_blas(limb, np.dtype(np.float64)) for limb in (*limbs, x)]
