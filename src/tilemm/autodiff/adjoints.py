"""Reverse-mode differentiation: adds the nodes that carry gradients from the results back to the arrays."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

from tilemm.autodiff.saved_softmax import SavedSoftmax
from tilemm.errors import DTypeError
from tilemm.ir.dtypes import Kind
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Array, Assemble, Broadcast, Convert, Detach, Product, Reduce, Top
from tilemm.ir.rules import Piece
from tilemm.ir.subscripts import Shape, are_disjoint
from tilemm.ir.values import ArrayValue, Scope


class Adjoints:
    def __init__(
        self,
        scope: Scope,
        active: Collection[int],
        forward_nodes: int,
        conjugates: bool,
        unsaved: Collection[int] = (),
        softmaxes: Sequence[SavedSoftmax] = (),
        set_aside: Collection[int | None] = (),
    ) -> None:
        """Gradients flow into the `active` nodes. Those of the `unsaved` products are never held whole.

        The first `forward_nodes` are the forward pass's. Gradients of gathers that are `set_aside` go no further.
        With `conjugates`, the gradients that it takes and gives are the conjugates of those that the rules pass on.
        """
        self._scope, self._active, self._unsaved, self._forward_nodes = scope, active, unsaved, forward_nodes
        self._softmaxes, self._set_aside = {softmax.product: softmax for softmax in softmaxes}, set_aside
        self._conjugates = conjugates
        self.totals: dict[int | None, Any] = {}
        self._terms: dict[int, list[ArrayValue]] = {}
        self._pieces: dict[int, list[Piece]] = {}

    def propagate(self, seeds: Sequence[tuple[int, int]]) -> dict[int, int]:
        """From some nodes, each with a gradient, to the gradients of the arrays that they reach, by their numbers."""
        scope, found = self._scope, {}
        for position, seed in seeds:
            if position in self._active:
                self._terms.setdefault(position, []).append(scope.wrap(self._in_convention(seed)))
        for position in range(max(self._terms, default=-1), -1, -1):
            if position not in self._terms:
                continue
            node, gradient = scope.nodes[position], self._total(position)
            self.totals[position] = gradient
            if position in self._set_aside:
                self._terms.setdefault(node.args[0], [])
            elif position in self._softmaxes:
                self._pass_on_from_saved(self._softmaxes[position])
            elif not isinstance(node.op, Array):
                self._pass_on(position, gradient)
            elif gradient is None:
                zeros = scope.add(Broadcast(), (scope.literal(0), position), node.dtype)
                found[node.op.number] = scope.convert(zeros, node.dtype)
            else:
                found[node.op.number] = self._in_convention(scope.convert(gradient.node, node.dtype))
        return found

    def _in_convention(self, gradient: int) -> int:
        return self._scope.pointwise("conj", gradient) if self._conjugates else gradient

    def _total(self, position: int) -> Any:
        value, terms = self._scope.wrap(position), self._terms.pop(position)
        groups: list[list[Piece]] = []
        for piece in self._pieces.pop(position, []):
            disjoint = (g for g in groups if all(are_disjoint(piece.subscripts, other) for other, _ in g))
            if (group := next(disjoint, None)) is None:
                groups.append([piece])
            else:
                group.append(piece)
        for group in groups:
            places, gradients = zip(*group, strict=True)
            terms.append(value.sibling(Assemble(places), value, *gradients))
        return reduce(operator.add, terms) if terms else None

    def _pass_on(self, position: int, gradient: ArrayValue | None) -> None:
        scope, node = self._scope, self._scope.nodes[position]
        out, args = scope.wrap(position), list(map(scope.wrap, node.args))
        if gradient is not None and position in self._unsaved and node.ndim > 1:
            gradient = out.sibling(Convert(chunked=True), gradient)
        for number, arg in enumerate(node.reads):
            if arg not in self._active:
                continue
            terms = self._terms.setdefault(arg, [])  # reached, even if by a derivative of zero
            term = None if gradient is None else node.op.derivative(number, gradient, out, *args)
            if isinstance(term, ArrayValue):
                term = _in_kind_of(term, args[node.args.index(arg)])
            if isinstance(term, Piece):
                self._pieces.setdefault(arg, []).append(term)
            elif term is not None:
                terms.append(_summed_to(self._from_saved(term, scope.shapes[arg]), scope.shapes[arg]))

    def _pass_on_from_saved(self, softmax: SavedSoftmax) -> None:
        given = self.totals[softmax.product], self.totals.get(softmax.gather)
        is_zero = all(gradient is None for gradient in given)
        gradients = (None, None) if is_zero else softmax.operand_gradients(self._scope, self._forward_nodes, *given)
        for arg, gradient in zip(self._scope.nodes[softmax.product].args, gradients, strict=True):
            if arg in self._active:
                terms = self._terms.setdefault(arg, [])  # reached, even if by a derivative of zero
                if gradient is not None:
                    terms.append(gradient)

    def _from_saved(self, term: ArrayValue, wanted: Shape) -> Any:
        """A term that is about to be summed would otherwise need its product again."""
        if term.sizes == wanted:
            return term
        for softmax in self._softmaxes.values():
            if (rebuilt := softmax.rebuilt(self._scope, self._forward_nodes, term)) is not None:
                return rebuilt
        return term


def active_nodes(nodes: Sequence[Node], used: Collection[int], wanted: Collection[int]) -> set[int]:
    """The floats that depend on a wanted array through floats alone. A path that would be lost is refused."""
    active: set[int] = set()
    touched: set[int] = set()  # by a wanted array's values, perhaps converted to integers
    for position in sorted(used):
        node = nodes[position]
        is_wanted = isinstance(node.op, Array) and node.op.number in wanted
        deciding = node.dtype.kind is Kind.BOOL or (isinstance(node.op, Reduce | Top) and not node.dtype.is_inexact)
        if isinstance(node.op, Detach) or deciding or not (is_wanted or touched.intersection(node.reads)):
            continue
        touched.add(position)
        narrow = node.dtype.kind is Kind.FLOAT and node.dtype.size == 1
        if narrow or (isinstance(node.op, Product) and not node.dtype.is_inexact):
            raise DTypeError(
                f"{node.place}: {node.name} is {node.dtype} and depends on an array that requires a gradient, but "
                "gradients do not pass through 8-bit floats or integer products. Detach that array, or use 16 bits."
            )
        if node.dtype.is_inexact and (is_wanted or active.intersection(node.reads)):
            active.add(position)
    return active


def _in_kind_of(term: Any, value: ArrayValue) -> Any:
    """A gradient is complex just where its value is."""
    if value.type_.kind is not Kind.COMPLEX:
        return term.ops.real(term)
    return term if term.type_.kind is Kind.COMPLEX else term.converted(value.type_)


def _summed_to(term: ArrayValue, wanted: Shape) -> ArrayValue:
    """Undoes a broadcast."""
    extra = term.ndim - len(wanted)
    padded = (1,) * extra + wanted
    if axes := tuple(axis for axis, size in enumerate(term.sizes) if size != padded[axis]):
        term = term.reduced("sum", axes)
    return term[(0,) * extra] if extra else term
