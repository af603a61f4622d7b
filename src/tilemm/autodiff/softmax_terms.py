"""Takes the gradient of a matrix apart into terms, each a value for every row times what the forward pass knows.

A loss on logits has few: `a * exp(x - max x)` for its softmax, times `1 - tanh(z)^2` under a soft cap, and a constant
for label smoothing.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilemm.fusion.rewrites.gathers import keeps_rows
from tilemm.fusion.rewrites.rewriting import constant_of
from tilemm.fusion.rewrites.sized import args_of, keeps_values, node_of
from tilemm.ir.dtypes import BOOL
from tilemm.ir.graph import pointwise_sources
from tilemm.ir.primitives import Array, Broadcast, Detach, Pointwise, Product, Reduce

_MOST_TERMS, _DEEPEST = 8, 48


class Term(NamedTuple):
    """`row * exp(logits - largest)`, times each factor. With no logits there is no exponential."""

    row: Any
    factors: tuple[Any, ...] = ()
    logits: Any = None
    largest: Any = None  # each row's maximum or logsumexp, in the shape that the forward pass gave it


class NoTerms(Exception):
    """The gradient has another form."""


def terms_of(value: Any, forward_nodes: int, depth: int = _DEEPEST) -> list[Term]:
    """The first `forward_nodes` of the scope are the forward pass's."""
    op, args, f = node_of(value).op, args_of(value), value.ops
    if _is_one_a_row(value):
        return [Term(value)]
    if op == Pointwise("exp") and (found := _softmax_term(args[0])):
        return [found]
    if _is_known_with_the_product(value, forward_nodes):
        return [Term(1, (core(value),))]
    if not depth:
        raise NoTerms

    def inner(number: int) -> list[Term]:
        return terms_of(args[number], forward_nodes, depth - 1)

    function = op.function if isinstance(op, Pointwise) else None
    if keeps_values(value) or isinstance(op, Broadcast):
        terms = inner(0)
    elif keeps_rows(value):
        terms = [_in_rows_of(term, args[0], value) for term in inner(0)]
    elif function == "add":
        terms = inner(0) + inner(1)
    elif function == "subtract":
        terms = inner(0) + _negated(inner(1))
    elif function == "negative":
        terms = _negated(inner(0))
    elif function == "multiply":
        right = inner(1)
        terms = [_product(one, other) for one in inner(0) for other in right]
    elif function == "divide" and _is_one_a_row(args[1]):
        terms = [term._replace(row=term.row / args[1]) for term in inner(0)]
    elif function == "where" and 0 in (zeros := [constant_of(node_of(arg)) for arg in args[1:]]):
        kept = 2 if zeros[0] == 0 else 1  # the argument that is not the zero
        mask = terms_of(args[0] if kept == 1 else f.invert(args[0]), forward_nodes, 0)[0]
        terms = [_product(term, mask) for term in inner(kept)]
    else:
        raise NoTerms
    if len(terms) > _MOST_TERMS:
        raise NoTerms
    return terms


def core(value: Any) -> Any:
    """Without the views that keep its rows, and the types that keep its values."""
    while keeps_values(value) or keeps_rows(value):
        value = args_of(value)[0]
    return value


def rows_of(value: Any) -> tuple[Any, ...]:
    return *value.shape[:-1], 1


def _is_one_a_row(value: Any) -> bool:
    return bool(value.type_.is_number or value.sizes[-1:] in ((), (1,)))


def _negated(terms: list[Term]) -> list[Term]:
    return [term._replace(row=-term.row) for term in terms]


def _softmax_term(exponent: Any) -> Term | None:
    if node_of(exponent).op != Pointwise("subtract"):
        return None
    logits, largest = args_of(exponent)
    reduction = largest
    while isinstance(node_of(reduction).op, Detach) or keeps_values(reduction):
        reduction = args_of(reduction)[0]
    if node_of(reduction).op not in [Reduce(kind, (exponent.ndim - 1,)) for kind in ("max", "logsumexp")]:
        return None
    return Term(1, (), core(logits), reduction) if args_of(reduction)[0].node == logits.node else None


def _is_known_with_the_product(value: Any, forward_nodes: int) -> bool:
    """Whether the product's own kernel could compute it, in the forward pass."""
    nodes = value.scope.nodes
    for position in pointwise_sources(nodes, [value.node]):
        op = nodes[position].op
        if (op.sums and not isinstance(op, Product)) or (position >= forward_nodes and isinstance(op, Array | Product)):
            return False
    return True


def _in_rows_of(term: Term, source: Any, value: Any) -> Term:
    def moved(row: Any) -> Any:
        if math.prod(getattr(row, "sizes", ())) == 1:
            return row.reshaped(()) if hasattr(row, "sizes") else row
        return row.sibling(Broadcast(), row, row.scope.zeros(rows_of(source), BOOL)).reshaped(rows_of(value))

    if any(factor.ndim > 1 and math.prod(factor.sizes) != math.prod(source.sizes) for factor in term.factors):
        raise NoTerms
    return term._replace(row=moved(term.row))


def _product(one: Term, other: Term) -> Term:
    if one.logits is not None and other.logits is not None:
        raise NoTerms
    softmax = other if one.logits is None else one
    return softmax._replace(row=one.row * other.row, factors=one.factors + other.factors)
