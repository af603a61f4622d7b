"""torch's grouped product, which names each group's end."""

from __future__ import annotations

from typing import Any

from tilemm.interop.aten.table import entry, in_type
from tilemm.ir.dtypes import DType
from tilemm.ir.values import multiply_matrices
from tilemm.tracing import experts, indexing
from tilemm.tracing.functions import where


@entry("_grouped_mm")
def grouped_product(a: Any, b: Any, ends: Any, bias: Any, out_dtype: DType | None) -> Any:
    if ends is None:
        result = multiply_matrices(a, b)
    else:
        numbers = ends.scope.positions(ends.shape[0])
        sizes = ends - where(numbers > 0, indexing.take(ends, numbers - 1), 0)
        result = experts.grouped_matmul(b.T, a.mT, sizes).T if a.ndim == 3 else experts.grouped_matmul(a, b, sizes)
    return in_type(result if bias is None else result + bias, out_dtype or a.type_)
