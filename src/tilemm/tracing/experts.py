"""Grouped products, and mixtures of experts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilemm.errors import DTypeError, ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT16, INT32, INT64, UINT64, Kind
from tilemm.ir.graph import pointwise_sources
from tilemm.ir.primitives import Combine, Dispatch, GroupedGram, GroupedMatmul, Product, Sorted
from tilemm.ir.primitives.groups import SIZE_TYPES
from tilemm.ir.primitives.routing import SORTED_PARTS
from tilemm.ir.shapes import MAX_DIMENSION
from tilemm.ir.values import ArrayValue, array_argument, multiply_matrices
from tilemm.tracing.all_experts import for_all_experts, one_expert
from tilemm.tracing.trace import inline, result_type


def grouped_matmul(a: Any, b: Any, sizes: Any) -> Any:
    a, b, sizes = (array_argument("grouped_matmul", x) for x in (a, b, sizes))
    if a.ndim != 2 or b.ndim not in (2, 3) or sizes.ndim != 1:
        raise ShapeError(
            f"{user_place()}: grouped_matmul needs a (M, K), b (G, K, N) or (K, N), and sizes (G,). "
            f"It got {a.sizes}, {b.sizes} and {sizes.sizes}."
        )
    # The dense product checks the inner sizes, and converts the operands and the sums as `@` does.
    scope, sizes = a.scope, _as_sizes(sizes)
    dense = multiply_matrices(a, b, result_type())
    product = scope.wrap(max(_products_behind(dense)))
    op, (left, right) = scope.nodes[product.node].op, map(scope.wrap, scope.nodes[product.node].args)
    if b.ndim == 3:
        grouped = product.sibling(GroupedMatmul(op.precision), left, right, sizes)
    else:
        grouped = product.sibling(GroupedGram(op.precision), left.T, right, sizes)
    return dense.substituted(product, grouped)


def _products_behind(value: ArrayValue) -> list[int]:
    nodes = value.scope.nodes
    return [position for position in pointwise_sources(nodes, [value.node]) if isinstance(nodes[position].op, Product)]


def _as_sizes(sizes: Any) -> Any:
    _check_integers(sizes, "the groups' sizes")
    if sizes.type_ is UINT64:
        sizes = sizes.ops.minimum(sizes, MAX_DIMENSION)
    return sizes if sizes.type_ in SIZE_TYPES else sizes.converted(INT64)


def _check_integers(value: ArrayValue, meaning: str) -> None:
    if value.type_.kind is not Kind.INTEGER:
        raise DTypeError(f"{user_place()}: {value.label} is {value.type_}, and {meaning} must be integers. Convert it.")


def mixture(expert: Callable[..., Any], x: Any, ids: Any, weights: Any, *params: Any) -> Any:
    x, ids, weights, *stacked = (array_argument("mixture", one) for one in (x, ids, weights, *params))
    _check_mixture(x, ids, weights, stacked)
    scope, width, tokens = x.scope, x.shape[-1], x.shape[:-1]
    if x.ndim != 2:
        x, ids = x.reshaped((math.prod(tokens), width)), ids.reshaped((math.prod(tokens), ids.shape[-1]))
    experts = scope.zeros(stacked[0].shape[:1], INT32)
    parts = {name: experts.sibling(Sorted(name), ids, experts, name=f"the {name} of a sort") for name in SORTED_PARTS}

    def column(value: Any) -> Any:
        return value.reshaped((ids.shape[0] * ids.shape[1], 1))

    rows = x.sibling(Dispatch(), x.converted(x.type_), column(parts["tokens"]), parts["rows"], name=x.label)
    first = rows.node
    result = inline(expert, (rows, *map(one_expert, stacked)), {}, None, None)
    result = for_all_experts(result, scope.wrap(first), parts["sizes"], column(parts["experts"])[:, 0])

    links = column(parts["choices"]), column(parts["rows"])
    weighted = _weighted(result, weights.sibling(Dispatch(), column(weights.converted(weights.type_)), *links))
    total = weighted.sibling(Combine(), weighted, parts["rows"], column(parts["tokens"]), name="the mixture")
    return total if len(tokens) == 1 else total.reshaped((*tokens, total.shape[1]))


def _weighted(result: Any, weights: Any) -> Any:
    """Where the expert ends in its second product, the weights go before that, in the epilogue of the first.

    The gradient of the weights then needs only that product's operand, and its result is never saved. float16 has too
    little range for this.
    """
    node = result.scope.nodes[result.node]
    if isinstance(node.op, GroupedMatmul) and result.type_.kind is Kind.FLOAT and result.type_ is not FLOAT16:
        a, b, sizes = map(result.scope.wrap, node.args)
        if a.type_ is result.type_ and weights.type_.kind is Kind.FLOAT and _products_behind(a):
            return result.sibling(node.op, (a * weights).converted(a.type_), b, sizes).converted(result.type_)
    weighted = result * weights
    return weighted.converted(result.type_ if result.type_.kind >= weights.type_.kind else weighted.type_)


def _check_mixture(x: Any, ids: Any, weights: Any, params: list[Any]) -> None:
    _check_integers(ids, "the experts' ids")
    if not x.ndim or ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or ids.shape != weights.shape:
        raise ShapeError(
            f"{user_place()}: mixture needs x (T, H), and ids and weights (T, k). "
            f"It got {x.sizes}, {ids.sizes} and {weights.sizes}."
        )
    found = " and ".join(f"{param.label} is {param.sizes}" for param in params) or "there is none"
    if not params or not all(param.ndim and param.shape[0] == params[0].shape[0] != 0 for param in params):
        raise ShapeError(
            f"{user_place()}: mixture needs parameters whose first axis has an entry for each expert, but {found}. "
            "Stack the experts' parameters. Inside a fused function, the expert can read shared ones from outside."
        )
