"""Matrix products, and what is mostly one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.activations import safe_softmax
from tilemm.interop.aten.reductions import sum_of, vector_norm
from tilemm.interop.aten.table import TABLE, Unsupported, check_not_negative, entry, in_type, is_plainly, scaled
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, DType
from tilemm.ir.values import multiply_matrices
from tilemm.tracing import arranging, contracting, functions, reducing, spellings, statistics, training
from tilemm.tracing.functions import where

_FEWEST_ROWS_FOR_A_PRODUCT = 26  # from which torch's cdist uses one


@entry("matmul", "mm", "bmm", "mv", "dot", "_int_mm")
def product(a: Any, b: Any, out_dtype: DType | None = None) -> Any:
    return in_type(multiply_matrices(a, b), out_dtype)


TABLE["linear"] = functions.linear


@entry("vdot")
def conjugated_product(a: Any, b: Any) -> Any:
    return product(functions.conj(a), b)


def _added(result: Any, x: Any, beta: Any, alpha: Any) -> Any:
    """Where beta is 0, x is not read."""
    beta, alpha = spellings.as_factors_of(result, beta, alpha)
    result = scaled(result, alpha)
    return functions.like(result, x) if not is_plainly(beta, 1) and beta == 0 else result + scaled(x, beta)


@entry("addmm", "addmv", "baddbmm")
def added_product(x: Any, a: Any, b: Any, out_dtype: DType | None = None, *, beta: Any, alpha: Any) -> Any:
    return _added(product(a, b, out_dtype), x, beta, alpha)


@entry("addbmm")
def added_products(x: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    return _added(contracting.einsum("bij,bjk->ik", a, b), x, beta, alpha)


@entry("addr")
def added_outer_product(x: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    return _added(a[:, None] * b, x, beta, alpha)


@entry("einsum")
def einsum(spec: str, arrays: Sequence[Any], *, path: Any) -> Any:
    return contracting.einsum(spec, *arrays)


@entry("tensordot")
def tensordot(a: Any, b: Any, a_axes: Sequence[Any], b_axes: Sequence[Any]) -> Any:
    """Unlike NumPy's, it broadcasts an axis of size 1."""
    for one, other in zip(a_axes, b_axes, strict=False):
        if a.ndim and b.ndim and a.shape[one] != b.shape[other]:
            a = sum_of(a, one, True, dtype=a.type_) if b.shape[other] == 1 else a
            b = sum_of(b, other, True, dtype=b.type_) if a.shape[one] == 1 else b
    return arranging.copied(contracting.tensordot(a, b, (a_axes, b_axes)))


@entry("bilinear")
def bilinear(x: Any, y: Any, weight: Any, bias: Any) -> Any:
    result = contracting.einsum("...i,oij,...j->...o", x, weight, y)
    return arranging.copied(result) if bias is None else result + bias


@entry("_scaled_mm")
def scaled_product(
    a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, result_scale: Any, out_dtype: DType | None, is_fast: bool
) -> Any:
    for scale, sizes in ((a_scale, (a.shape[0], 1)), (b_scale, (1, b.shape[1]))):
        if scale.shape != sizes and math.prod(scale.shape) != 1:
            raise Unsupported("its scales must be one for the tensor, or one for each row and column of the result")
    if result_scale is not None:
        raise Unsupported("scale_result means different things on different devices", "Scale the result yourself.")
    result = multiply_matrices(a, b) * a_scale * b_scale
    return in_type(result if bias is None else result + bias, out_dtype or a.type_)


@entry("cdist", "_cdist_forward")
def distances(x: Any, y: Any, order: Any, mode: int | None) -> Any:
    """`mode` says whether Euclidean ones come from a product: 1 for always, 2 for never."""
    if x.ndim < 2 or y.ndim < 2 or x.shape[-1] != y.shape[-1]:
        raise ShapeError(f"{user_place()}: cdist needs rows of one length, and got {x.sizes} and {y.sizes}.")
    check_not_negative("cdist's p", order)
    is_large = x.shape[-2] >= _FEWEST_ROWS_FOR_A_PRODUCT or y.shape[-2] >= _FEWEST_ROWS_FOR_A_PRODUCT
    if order == 2 and (mode == 1 or (not mode and is_large)):
        return euclidean_distances(x, y)
    return vector_norm(x[..., None, :] - y[..., None, :, :], order, -1)


@entry("_pdist_forward")
def distances_of_pairs(x: Any, order: Any) -> Any:
    return vector_norm(x[:, None] - x, order, -1)[x.scope.positions(x.shape[0], 0, 2) < x.scope.positions(x.shape[0])]


@entry("_euclidean_dist")
def euclidean_distances(x: Any, y: Any) -> Any:
    squares = sum_of(x * x, -1, True) + sum_of(y * y, -1, True).mT - 2 * multiply_matrices(x, y.mT)
    return statistics.safe_sqrt(functions.relu(squares))


@entry("scaled_dot_product_attention")
def attention(q: Any, k: Any, v: Any, mask: Any, p: Any, is_causal: bool, *, scale: Any, enable_gqa: bool) -> Any:
    scores = _by_groups(q, k.mT, enable_gqa) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = where(functions.col_index(scores) <= functions.row_index(scores), scores, -math.inf)
    if mask is None:
        probabilities = reducing.softmax(scores)
    else:
        probabilities = safe_softmax(where(mask, scores, -math.inf) if mask.type_ is BOOL else scores + mask, -1)
    return _by_groups(training.dropout(in_type(probabilities, q.type_), p), v, enable_gqa)


def _by_groups(a: Any, b: Any, is_grouped: bool) -> Any:
    """a @ b, where each of b's heads can serve several of a's in a row."""
    if not is_grouped or a.shape[-3] == b.shape[-3]:
        return multiply_matrices(a, b)
    if a.shape[-3] % b.shape[-3]:
        raise ShapeError(f"{user_place()}: {a.sizes[-3]} heads of queries cannot share {b.sizes[-3]}. Give a multiple.")
    grouped = arranging.unflatten(a, -3, (b.shape[-3], a.shape[-3] // b.shape[-3]))
    return arranging.copied(arranging.flatten(multiply_matrices(grouped, b[..., None, :, :]), -4, -3))
