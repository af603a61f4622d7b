"""`s * (a @ b) + c @ d + e @ f` is one product, joined along K, with one set of accumulators.

The products must be of one 16-bit type and one shape, and nothing else may read them. One of them can have a number
as its scale: it is summed first, and the accumulators are then scaled. Other terms are added afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilemm.fusion.rewrites.sized import Uses, args_of, keeps_values, node_of
from tilemm.ir.dtypes import FLOAT32
from tilemm.ir.graph import without_views
from tilemm.ir.primitives import Convert, Pointwise, Product, ProductSum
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
    products = [term for term in products if args_of(term.value)[0].type_ is args_of(products[0].value)[0].type_]
    joined = [*[term for term in products if term.scale is not None][:1], *(t for t in products if t.scale is None)]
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
    elif isinstance(op, ProductSum):
        scale = args.pop() if isinstance(args[-1], NumberValue) else None
        yield from (_Term(product, None if number else scale) for number, product in enumerate(args))
    elif op == _MULTIPLY and any(isinstance(arg, NumberValue) for arg in args):
        yield _Term(*sorted(args, key=lambda arg: isinstance(arg, NumberValue)))
    else:
        yield _Term(value)


def _can_join(term: Any, total: Any, uses: Uses) -> bool:
    op, nodes = node_of(term).op, term.scope.nodes
    if not isinstance(op, Product) or term.sizes != total.sizes or not uses.only_one(term):
        return False
    operands = [nodes[without_views(nodes, arg.node)] for arg in args_of(term)]
    is_chunked = any(operand.op == Convert(chunked=True) for operand in operands)
    are_matrices = all(arg.ndim > 1 and 0 not in arg.sizes for arg in args_of(term))
    return are_matrices and operands[0].dtype.size == 2 and not (is_chunked or op.recomputed)
