"""One block's product on the CPU. Every type goes through BLAS, and integers stay exact."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.ir.dtypes import DType, Kind

_DEPTH = 4096  # bounds the converted operands, and keeps sums of 16-bit limbs exact in float64
_LIMB_BITS = 16
_FIXED = 8  # in larger blocks, OpenBLAS sums an element differently by its position


def multiply(a: NDArray[Any], b: NDArray[Any], accumulator_type: DType, any_m: bool, any_shape: bool) -> NDArray[Any]:
    """a @ b.mT for arrays of four axes.

    BLAS picks its kernel, and so its order of summing, by shape and layout. For the same bits with `any_m`, A is
    copied into blocks of one height. With `any_shape` B is too, so that slices and transposes agree as well.
    """
    shape = (*a.shape[:3], b.shape[2])
    a, b = (x[tuple(slice(None if stride else 1) for stride in x.strides[:2])] for x in (a, b))
    total = None
    for start in range(0, a.shape[3], _DEPTH):
        left, right = a[..., start : start + _DEPTH], b[..., start : start + _DEPTH]
        if any_m or any_shape:
            left, right = _in_blocks(left, _FIXED), _in_blocks(right, _FIXED if any_shape else shape[3])
        else:
            left, right = left[:, :, None], right[:, :, None]
        left, right = left[:, :, :, None], right[:, :, None]
        if accumulator_type.kind is Kind.FLOAT:
            part = _for_blas(left, accumulator_type.numpy) @ _for_blas(right, accumulator_type.numpy).mT
        else:
            part = _integer_product(left, right, accumulator_type)
        total = part if total is None else np.add(total, part, out=total)
    assert total is not None
    outer, inner, down, across, rows, columns = total.shape
    whole = total.swapaxes(3, 4).reshape(outer, inner, down * rows, across * columns)
    return np.broadcast_to(whole[:, :, : shape[2], : shape[3]], shape)


def scatter(indices: NDArray[Any], terms: NDArray[Any], accumulator_type: DType, rows: slice, m: int) -> NDArray[Any]:
    """These rows of a result that has m. The arrays have four axes, and k is the last."""
    targets = indices[:, :, 0].astype(np.int64)
    targets = np.where(targets < 0, targets + m, targets)
    outer, inner, k = np.nonzero((targets >= rows.start) & (targets < rows.stop))
    sums = np.zeros((*indices.shape[:3], terms.shape[2]), accumulator_type.numpy)
    np.add.at(sums, (outer, inner, targets[outer, inner, k] - rows.start), terms[outer, inner, :, k].astype(sums.dtype))
    return sums


def _in_blocks(x: NDArray[Any], rows: int) -> NDArray[Any]:
    padded = np.zeros((*x.shape[:2], x.shape[2] + -x.shape[2] % rows, x.shape[3]), x.dtype)
    padded[:, :, : x.shape[2]] = x
    return padded.reshape(*x.shape[:2], -1, rows, x.shape[3])


def _for_blas(x: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """NumPy falls back on a slow loop for a matrix that BLAS cannot address."""
    addressable = x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0
    return x.astype(dtype, copy=False) if addressable else np.ascontiguousarray(x, dtype)


def _integer_product(a: NDArray[Any], b: NDArray[Any], accumulator_type: DType) -> NDArray[Any]:
    total: Any = 0
    b_limbs = _limbs(b)
    for i, left in enumerate(_limbs(a)):
        for j, right in enumerate(b_limbs):
            if (shift := (i + j) * _LIMB_BITS) < 8 * accumulator_type.size:
                total = total + ((left @ right.mT).astype(np.int64) << shift)
    return np.asarray(total.astype(accumulator_type.numpy))


def _limbs(x: NDArray[Any]) -> list[NDArray[Any]]:
    """Digits in base 2^16, lowest first, with the sign in the last. Small values need few."""
    limbs = []
    while x.itemsize > 1 and max(int(x.max()), -int(x.min())) >> _LIMB_BITS:
        limbs.append(x & (2**_LIMB_BITS - 1))
        x = x >> _LIMB_BITS
    return [_for_blas(limb, np.dtype(np.float64)) for limb in (*limbs, x)]
