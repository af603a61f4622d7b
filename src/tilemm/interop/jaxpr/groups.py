"""JAX's ragged product."""

from __future__ import annotations

from typing import Any

from tilemm.interop.jaxpr.table import Equation, entry, in_type
from tilemm.ir.dtypes import FLOAT32, promote
from tilemm.ir.primitives import Transpose
from tilemm.tracing import experts


@entry("ragged_dot_general")
def _ragged_product(
    equation: Equation, a: Any, b: Any, sizes: Any, ragged_dot_dimension_numbers: Any, group_offset: Any
) -> Any:
    axes = ragged_dot_dimension_numbers
    (a_summed, b_summed), (batch, _) = axes.dot_dimension_numbers
    are_matrices = a.ndim == 2 and b.ndim - len(axes.rhs_group_dimensions) == 2 and len(a_summed) == 1
    if not are_matrices or batch or group_offset is not None:
        raise equation.refusal(
            "a ragged product with a batch or an offset", "Use matrices, as jax.lax.ragged_dot does."
        )
    common = promote([(a.type_, 1), (b.type_, 1)])
    sum_is_too_narrow = equation.dtype.kind > common.kind or equation.dtype.size > max(FLOAT32.size, common.size)
    dtype = equation.dtype if sum_is_too_narrow else common
    named = *map(int, axes.rhs_group_dimensions), int(b_summed[0])
    b = b.derived(Transpose((*named, *(axis for axis in range(b.ndim) if axis not in named))))
    return experts.grouped_matmul(in_type(a if a_summed[0] else a.T, dtype), in_type(b, dtype), sizes)
