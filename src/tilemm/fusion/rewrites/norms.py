"""`(x * r * g) @ w` is `((x * g) @ w) * r`, where r is made from the sum of squares of each of x's rows.

So the operand does not wait for the statistics, and a norm needs no pass of its own. The range is safe because those
squares fit the accumulators' type: x itself has far more room than a product can use. float16 has no such room, so
there r moves only if the operand is then x as it is.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tilemm.fusion.rewrites.gathers import keeps_rows
from tilemm.fusion.rewrites.rewriting import constant_of
from tilemm.fusion.rewrites.sized import Uses, args_of, bare, is_rounded, keeps_values, node_of, remade
from tilemm.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from tilemm.ir.graph import pointwise_sources
from tilemm.ir.primitives import Convert, Matmul, Pointwise, Reduce, Transpose
from tilemm.ir.values import ArrayValue

_MULTIPLY, _DIVIDE = Pointwise("multiply"), Pointwise("divide")
_DEEPEST = 12  # ops between the scale and the product


class _Scaled(NamedTuple):
    rest: Any
    scale: Any
    divides: bool


def move_row_scales(value: Any, uses: Uses) -> Any:
    args = args_of(value)
    if not isinstance(node_of(value).op, Matmul) or min(arg.ndim for arg in args) < 2:
        return None
    found = [_movable(arg, arg.ndim - 1 - side, uses) for side, arg in enumerate(args)]
    if not any(found):
        return None
    product = remade(value, *(scaled.rest if scaled else arg for scaled, arg in zip(found, args, strict=True)))
    for _, scale, divides in filter(None, found):
        product = product * (1 / scale if divides else scale)
    return product.retyped(value.type_)


def _movable(operand: Any, axis: int, uses: Uses) -> _Scaled | None:
    dtype = operand.type_
    scaled = _scaled(operand, axis, dtype, uses, _DEEPEST) if dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64) else None
    return scaled if scaled and (dtype is not FLOAT16 or is_rounded(scaled.rest)) else None


def _scaled(value: Any, axis: int, dtype: DType, uses: Uses, depth: int) -> _Scaled | None:
    """`axis` is the summed one. What is in memory anyway stays as it is."""
    op, args = node_of(value).op, args_of(value)
    if not depth or value.node in uses.results or value.type_.compute is not dtype.compute:
        return None
    if keeps_values(value) or (op == Convert() and value.type_ is dtype):  # the operand is rounded to that anyway
        return _scaled(args[0], axis, dtype, uses, depth - 1)
    if isinstance(op, Transpose) and (inner := _scaled(args[0], op.axes[axis], dtype, uses, depth - 1)):
        return inner._replace(rest=inner.rest.derived(op), scale=inner.scale.derived(op))
    if axis == value.ndim - 1 and keeps_rows(value):
        inner = _scaled(args[0], args[0].ndim - 1, dtype, uses, depth - 1)
        return inner and inner._replace(
            rest=inner.rest.reshaped(value.shape), scale=inner.scale.reshaped((*value.shape[:-1], 1))
        )
    if op not in (_MULTIPLY, _DIVIDE):
        return None
    for x, other in (args, args[::-1]) if op == _MULTIPLY else (args,):
        if not isinstance(x, ArrayValue) or x.sizes != value.sizes:
            continue
        if _is_statistic(other, x, axis):
            return _Scaled(bare(x).retyped(dtype), other, op == _DIVIDE)
        if inner := _scaled(x, axis, dtype, uses, depth - 1):
            return inner._replace(rest=(inner.rest * other if op == _MULTIPLY else inner.rest / other).retyped(dtype))
    return None


def _is_statistic(scale: Any, x: Any, axis: int) -> bool:
    if not isinstance(scale, ArrayValue) or scale.sizes != (*x.sizes[:axis], 1, *x.sizes[axis + 1 :]):
        return False
    behind = map(x.scope.wrap, pointwise_sources(x.scope.nodes, [scale.node]))
    sums = [args_of(value)[0] for value in behind if node_of(value).op == Reduce("sum", (axis,))]
    return any(root is not None and root.node == bare(x).node for root in (squared(bare(terms)) for terms in sums))


def squared(value: Any) -> Any:
    """The value whose square this is, or None."""
    op, args = node_of(value).op, args_of(value)
    if op == Pointwise("power") and constant_of(node_of(args[1])) == 2:
        args = args[:1]
    elif op not in (Pointwise("square"), _MULTIPLY) or any(arg.type_.is_number for arg in args):
        return None
    roots = [bare(args_of(arg)[0] if node_of(arg).op == Pointwise("abs") else arg) for arg in map(bare, args)]
    return roots[0] if roots[0].node == roots[-1].node else None
