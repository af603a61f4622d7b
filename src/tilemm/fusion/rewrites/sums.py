"""`s * (a @ b) + c @ d + e @ f` is one product, joined along K, with one set of accumulators.

The products must be of one 16-bit type and one shape, and nothing else may read them. One of them can have a number
as its scale: it is summed first, and the accumulators are then scaled. Other terms are added afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilemm.fusion.rewrites.sized import Uses, args_of, beneath_views, is_chunked, keeps_values, node_of, remade
from tilemm.ir.dtypes import FLOAT32
from tilemm.ir.primitives import Gram, GroupedMatmul, Matmul, Pointwise, ProductSum, Reshape
from tilemm.ir.primitives.quantized import Coded
from tilemm.ir.values import NumberValue

MAX_TERMS = 4  # each has two tensor maps among the kernel's parameters
_ADD, _SUBTRACT, _MULTIPLY = Pointwise("add"), Pointwise("subtract"), Pointwise("multiply")
_DEEPEST = 4  # additions between a product and the sum


class _Term(NamedTuple):
    value: Any
    scale: Any = None


def join_products(value: Any, uses: Uses) -> Any:
    op, args = node_of(value).op, args_of(value)
    if op not in (_ADD, _SUBTRACT) or value.type_.compute is not FLOAT32 or any(x.type_.is_number for x in args):
        return None
    second = _terms(args[1], uses) if op == _ADD else [_Term(args[1], value.scope.wrap(value.scope.literal(-1)))]
    terms = [*_terms(args[0], uses), *second]
    products = [term for term in terms if _can_join(term.value, value, uses)]
    products = [term for term in products if _kind_of(term.value) == _kind_of(products[0].value)]
    scaled = [term for term in products if term.scale is not None]
    joined = [*scaled[:1], *(term for term in products if term.scale is None)]
    if not 1 < len(joined) <= MAX_TERMS:
        return None
    scale = [] if joined[0].scale is None else [joined[0].scale]
    total = joined[0].value.sibling(ProductSum(), *(term.value for term in joined), *scale)
    for term in terms:
        if not any(term is one for one in joined):
            total = total + (term.value if term.scale is None else term.value * term.scale)
    return total.retyped(value.type_)


def _terms(value: Any, uses: Uses, depth: int = _DEEPEST) -> Iterator[_Term]:
    op, args = node_of(value).op, args_of(value)
    if value.type_.is_number or not depth or not uses.only_one(value) or value.type_.compute is not FLOAT32:
        yield _Term(value)
    elif keeps_values(value):
        yield from _terms(args[0], uses, depth)
    elif op == _ADD:
        for arg in args:
            yield from _terms(arg, uses, depth - 1)
    elif isinstance(op, Reshape):
        unfolded = _unfolded(value, uses)
        yield from [_Term(value)] if unfolded is None else _terms(unfolded, uses, depth)
    elif isinstance(op, ProductSum):
        scale = args.pop() if isinstance(args[-1], NumberValue) else None
        yield from (_Term(product, None if number else scale) for number, product in enumerate(args))
    elif op == _MULTIPLY and any(isinstance(arg, NumberValue) for arg in args):
        term, scale = sorted(args, key=lambda arg: isinstance(arg, NumberValue))
        parts = list(_terms(term, uses, 1)) if isinstance(node_of(term).op, Reshape) else []
        yield _Term(parts[0].value if len(parts) == 1 else term, scale)
    else:
        yield _Term(value)


def _unfolded(reshaped: Any, uses: Uses) -> Any:
    """`(a @ b + bias).reshape(..., n)`, with a's rows split instead. torch writes each linear layer so."""
    value = args_of(reshaped)[0]
    if value.ndim != 2 or reshaped.sizes[-1:] != value.sizes[-1:] or not uses.only_one(value):
        return None
    product, *bias = args_of(value) if node_of(value).op == _ADD else [value]
    if (
        not isinstance(node_of(product).op, Matmul)
        or not uses.only_one(product)
        or any(node_of(x).ndim > 1 for x in bias)
    ):
        return None
    a, b = args_of(product)
    if a.ndim != 2 or b.ndim != 2 or product.sizes != value.sizes:
        return None
    product = remade(product, a.reshaped((*reshaped.sizes[:-1], a.sizes[-1])), b)
    return (product + bias[0]).retyped(reshaped.type_) if bias else product


def _kind_of(product: Any) -> tuple[Any, ...]:
    """Its operands' type, and any groups."""
    return args_of(product)[0].type_, node_of(product).args[2:]


def _can_join(term: Any, total: Any, uses: Uses) -> bool:
    op = node_of(term).op
    if not isinstance(op, Matmul | Gram | GroupedMatmul) or term.sizes != total.sizes or not uses.only_one(term):
        return False
    args = args_of(term)
    is_special = any(is_chunked(arg) or isinstance(beneath_views(arg).op, Coded) for arg in args)
    are_matrices = all(arg.ndim > 1 and 0 not in arg.sizes for arg in args[:2])
    return are_matrices and beneath_views(args[0]).dtype.size == 2 and not (is_special or op.recomputed)
