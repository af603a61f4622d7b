"""A complex product is one real product with four times the work, so its error bound is the usual one.

With the parts alternating along K, a complex A is a real (M, 2K) as it lies in memory. B is expanded to (2K, 2N), in
which each element is the block [[re, im], [-im, re]], and their product is the complex result as it lies in memory.
A conjugate only changes the signs in that block. An epilogue that mixes the parts gets them as two products of one
kernel, by the two halves of the expanded operand.

Where expanding would move much more than the result is worth, as for a few vectors times a large matrix, the parts
alternate along M and N instead. The (2M, 2N) product then holds the four real ones, and a second launch combines them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from tilemm.fusion.rewrites.complex_values import EVEN, ODD, Complex, doubled, signed, stored
from tilemm.fusion.rewrites.sized import args_of, node_of
from tilemm.ir.graph import without_views
from tilemm.ir.ops.on_parts import Parts
from tilemm.ir.primitives import Array, Gram, Matmul, Pointwise, Product, Symmetric, Take, Transpose
from tilemm.ir.subscripts import WHOLE

_WORTHWHILE = 2  # times fewer elements must move, for a form that costs the main kernel some efficiency or its epilogue
WORTH_A_TRIANGLE = 512  # rows, and k
_EXPANSION_PASSES = 4  # one read, two writes, and one more read by the product


class Wish(IntEnum):
    """For a product's result, in the order in which they are tried."""

    INTERLEAVED_ROWS = 0
    INTERLEAVED_COLUMNS = 1  # as for a weight's gradient, which is stored transposed
    PARTS = 2


def complex_product(op: Product, a: Complex, b: Complex, wish: Wish, batch_invariant: bool) -> Complex:
    """Under `batch_invariant` the order of summing must not depend on the sizes."""
    real_op = Matmul(op.precision, op.recomputed)
    if isinstance(op, Gram):
        a, b = (x.reshaped((math.prod(x.sizes[:-1]), x.sizes[-1])) for x in (a, b))
        a = a.mT
    left, right = a.with_new_axis(0) if a.ndim == 1 else a, b.with_new_axis(1) if b.ndim == 1 else b
    product = _of_matrices(real_op, left, right, wish, batch_invariant)
    product = product.without_axis(-2) if a.ndim == 1 else product
    return product.without_axis(-1) if b.ndim == 1 else product


def _of_matrices(op: Matmul, a: Complex, b: Complex, wish: Wish, batch_invariant: bool) -> Complex:
    may_interleave = wish is not Wish.PARTS
    if a.parts.is_real or b.parts.is_real:
        return _with_a_real_operand(op, a, b, may_interleave)
    if not batch_invariant and (sign := _symmetry(a, b)):
        return _by_expanding((Symmetric(op.precision, op.recomputed, own) for own in (1, sign)), a, b, False)
    if not batch_invariant:
        usual = _copying(a, -1) + _EXPANSION_PASSES * math.prod(b.sizes)
        mirrored = _copying(b, -2) + _EXPANSION_PASSES * math.prod(a.sizes)
        results = max(math.prod(x.sizes[:-2]) for x in (a, b)) * a.sizes[-2] * b.sizes[-1]
        apart = _copying(a, -2) + _copying(b, -1) + _EXPANSION_PASSES * results
        if _WORTHWHILE * apart < min(usual, mirrored):
            return _as_four_products(op, a, b)
        wants_mirrored = wish is Wish.INTERLEAVED_COLUMNS
        if (mirrored < _WORTHWHILE * usual) if wants_mirrored else (_WORTHWHILE * mirrored < usual):
            return _by_expanding((op, op), b.mT, a.mT, may_interleave).mT
    return _by_expanding((op, op), a, b, may_interleave)


def _symmetry(a: Complex, b: Complex) -> int:
    """Of the imaginary part: 1 for `x @ x.T` and -1 for `x @ x.mH`. 0 for others, and where it would not pay."""
    rows, depth = a.sizes[-2:]
    (a_real, a_imag), (b_real, b_imag) = (map(_beneath, x.parts[:2]) for x in (a, b.mT))
    is_mirror = a_real == b_real and a_imag[:2] == b_imag[:2] and a.sizes == b.mT.sizes
    return a_imag[2] * b_imag[2] if is_mirror and min(rows, depth) >= WORTH_A_TRIANGLE else 0


def _beneath(part: Any) -> tuple[int, tuple[int, ...], int]:
    """A node, with the order of its axes and the sign that give this part."""
    op = node_of(part).op
    if not (isinstance(op, Transpose) or op == Pointwise("negative")):
        return part.node, tuple(range(part.ndim)), 1
    node, axes, sign = _beneath(args_of(part)[0])
    return (node, tuple(axes[axis] for axis in op.axes), sign) if isinstance(op, Transpose) else (node, axes, -sign)


def _copying(x: Complex, axis: int) -> int:
    return 0 if x.is_interleaved_along(axis) else 2 * math.prod(x.sizes)


def _times(op: Product, a: Any, b: Any) -> Any:
    return a.sibling(op, a, b)


def _with_a_real_operand(op: Matmul, a: Complex, b: Complex, may_interleave: bool) -> Complex:
    """Two real products, or one of twice the width."""
    real = _times(op, a.parts.real, b.parts.real)
    if a.parts.is_real and b.parts.is_real:
        return Complex.from_real(real)
    if b.parts.is_real:
        return Complex.of(Parts(real, _times(op, a.parts.imag, b.parts.real)))
    found = Complex.of(Parts(real, _times(op, a.parts.real, b.parts.imag)))
    if not (may_interleave and b.is_interleaved_along(-1)):
        return found
    return found._replace(interleaved=_times(op, a.parts.real, b.interleaved), is_conjugated=b.is_conjugated)


def _interleaved(x: Complex, axis: int) -> tuple[Any, bool]:
    """Along -1 or -2, and whether it holds the conjugates. A copy keeps the order that x has in memory."""
    if x.is_interleaved_along(axis):
        return x.interleaved, x.is_conjugated
    if x.axis == x.ndim - 2:
        return _interleaved(x.mT, -2 if axis == -1 else -1)[0].mT, False
    places = [(EVEN,), (ODD,)] if axis == -1 else [(EVEN, WHOLE), (ODD, WHOLE)]
    return stored(doubled(x.sizes, x.ndim + axis), dict(zip(places, x.together(), strict=True))), False


def _by_expanding(ops: Iterable[Product], a: Complex, b: Complex, may_interleave: bool) -> Complex:
    """`ops` are the products for the real and for the imaginary part."""
    op, of_imag = ops
    left, is_conjugated = _interleaved(a, -1)
    columns = b.sizes[-1]
    halves = _expanded(b, is_conjugated, (0, columns, None), (columns, None, None))
    found = Complex.of(Parts(_times(op, left, halves[..., :columns]), _times(of_imag, left, halves[..., columns:])))
    if not may_interleave:
        return found
    return found._replace(interleaved=_times(op, left, _expanded(b, is_conjugated, EVEN, ODD)))


def _expanded(b: Complex, meets_conjugates: bool, for_real: Any, for_imag: Any) -> Any:
    """(2K, 2N), in the order that b has in memory, with these columns for each part of the result."""
    is_k_major = b.axis == b.ndim - 2
    b, flip = b.mT if is_k_major else b, -1 if meets_conjugates else 1
    signs = [[1, -flip], [1, flip]] if is_k_major else [[1, 1], [-flip, flip]]
    rows, columns = ((for_real, for_imag), (EVEN, ODD)) if is_k_major else ((EVEN, ODD), (for_real, for_imag))
    if columns == (EVEN, ODD) and b.is_interleaved_along(-1) and _is_in_memory(b.interleaved):
        pieces = {(row, WHOLE): line for row, line in zip(rows, _whole_lines(b, signs), strict=True)}
    else:
        parts = b.together()
        pieces = {
            (rows[i], columns[j]): parts[i ^ j] if signs[i][j] > 0 else -parts[i ^ j] for i in (0, 1) for j in (0, 1)
        }
    whole = stored(doubled(b.sizes, b.ndim - 2, b.ndim - 1), pieces)
    return whole.mT if is_k_major else whole


def _is_in_memory(value: Any) -> bool:
    nodes = value.scope.nodes
    return isinstance(nodes[without_views(nodes, value.node)].op, Array)


def _whole_lines(b: Complex, signs: list[list[int]]) -> list[Any]:
    """The blocks' upper and lower rows, with no gaps. Storing every other element would take a write for each."""
    line, last = b.interleaved, b.ndim - 1
    exchanged = line.sibling(Take(last), line, line.scope.positions(line.sizes[last], last, b.ndim) ^ 1)
    of_imag = -1 if b.is_conjugated else 1
    return [
        signed(line.ops.beside(line, exchanged), signs[0][0], signs[0][1] * of_imag),
        signed(line.ops.beside(exchanged, line), signs[1][0] * of_imag, signs[1][1]),
    ]


def _as_four_products(op: Matmul, a: Complex, b: Complex) -> Complex:
    (left, a_is_conjugated), (right, b_is_conjugated) = _interleaved(a, -2), _interleaved(b, -1)
    product = _times(op, left, right)
    product = stored(product.sizes, {(WHOLE,): product})

    def term(of_a: int, of_b: int) -> Any:
        value = product[..., of_a::2, of_b::2]
        return -value if (of_a and a_is_conjugated) != (of_b and b_is_conjugated) else value

    return Complex.of(Parts(term(0, 0) - term(1, 1), term(0, 1) + term(1, 0)))
