"""A reduction of `f(x[i, k], y[j, k])` over k is a product with another inner step, as distances and min-plus are.

So it runs in register tiles, with what follows it as its epilogue. f must be pointwise maths of just two arrays, in one
type, with no number that the call supplies.
"""

from __future__ import annotations

import math
from typing import Any

from tilemm.fusion import views
from tilemm.fusion.emitter import Emitter, Scalars
from tilemm.fusion.formula import Formula, Output, Step
from tilemm.fusion.lowering import emit_terms, expand
from tilemm.fusion.pairings import MERGES, Pairing, Pairwise
from tilemm.fusion.rewrites.sized import Uses, args_of, is_rounded, node_of
from tilemm.ir.dtypes import FLOAT32, DType
from tilemm.ir.primitives import Broadcast, Convert, Pointwise, Reduce, Transpose

FEWEST_ROWS = 32  # and columns
_MOST_STEPS = 16  # the kernel repeats them for each accumulator and each k of a block


def pair_in_tiles(most: int, value: Any, uses: Uses) -> Any:
    op = node_of(value).op
    if not isinstance(op, Reduce) or op.kind not in MERGES or len(op.axes) != 1:
        return None
    terms, (summed,) = args_of(value)[0], op.axes
    shape, dtype = terms.sizes, value.type_
    if math.prod(shape) <= most or shape[summed] < 2 or terms.type_.compute is not dtype or dtype.size < FLOAT32.size:
        return None
    leaves = _leaves(terms)
    if len(leaves) != 2 or any(leaf.type_.compute is not dtype for leaf in leaves):
        return None
    x, y = (leaf[(None,) * (terms.ndim - leaf.ndim)] for leaf in leaves)
    row, column = (
        max((axis for axis, size in enumerate(other.sizes) if size == 1), key=shape.__getitem__) for other in (y, x)
    )
    own_sizes = x.sizes[row], y.sizes[column]
    if min(own_sizes) < FEWEST_ROWS or not x.sizes[summed] == y.sizes[summed] == shape[summed]:
        return None
    if not (term := _formula(terms, leaves, dtype)):
        return None

    batch = [axis for axis in range(terms.ndim) if axis not in (row, column, summed)]
    a = _unrounded(x).derived(Transpose((*batch, row, summed, column)))[..., 0]
    b = _unrounded(y).derived(Transpose((*batch, summed, column, row)))[..., 0]
    product = value.sibling(Pairwise(pairing=Pairing(term, op.kind)), a, b)
    return product[..., None].derived(Transpose((*batch, row, column, summed)).inverse)


def _leaves(terms: Any) -> list[Any]:
    """The smaller arrays from which pointwise maths makes them. There are none if anything else is as large."""
    scope, found, waiting, seen = terms.scope, set(), [terms.node], set()
    while waiting:
        node = scope.nodes[position := waiting.pop()]
        if position in seen or node.dtype.is_number:
            continue
        seen.add(position)
        if math.prod(scope.shapes[position]) < math.prod(terms.sizes):
            found.add(position)
        elif isinstance(node.op, Pointwise | Convert | Broadcast):
            waiting += node.reads
        else:
            return []
    return list(map(scope.wrap, sorted(found)))


def _formula(terms: Any, leaves: list[Any], dtype: DType) -> Formula | None:
    scope, sides, scalars = terms.scope, [leaf.node for leaf in leaves], Scalars()
    emitter, root = Emitter(scope.nodes, scalars), (terms.node, views.identity(terms.sizes))
    expanded = expand(scope.nodes, scope.shapes, root, sides.__contains__)
    given = {term: Step("product", (), dtype, sides.index(term[0])) for term in expanded if term[0] in sides}
    emit_terms(emitter, scope.shapes, expanded, given)
    if scalars or len(emitter.steps) > _MOST_STEPS:
        return None
    return Formula(tuple(emitter.steps), (Output(emitter.emitted[root], dtype),), exact=True)


def _unrounded(operand: Any) -> Any:
    """An operand is stored in its own type, and a computed one was not rounded to that."""
    return operand if is_rounded(operand) else operand.retyped(operand.type_.compute)
