"""A large product that only a softmax reduces, with its gradients, in the time of three products and not of four.

The forward kernel saves `E = exp(z - c)`, for a shift c that it knows beforehand. The gradient of z is E with a scale
for each row, and that scale moves past both gradient products, so they read E as it is:

    dx = a * (E @ w.T)            dw = (a * x).T @ E

c is a guess: the largest of a row's first few values. If some row's maximum is too far above it, E is written again.
A gathered element, the label's, is left out of E, and is handled apart and unrounded, since most of it cancels.
float16 lacks the range for E, so there, as beyond the memory budget, the backward pass computes the product again.
"""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tilemm.autodiff.softmax_terms import NoTerms, Term, rows_of, terms_of
from tilemm.errors import OptionError
from tilemm.fusion.rewrites.gathers import axis_taken, is_at, taken, takes_one_a_row
from tilemm.fusion.rewrites.sized import args_of, node_of
from tilemm.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from tilemm.ir.primitives import Array, Assemble, Broadcast, Gram, Guessed, Matmul, Take
from tilemm.ir.subscripts import WHOLE
from tilemm.ir.values import Scope

BUDGET_VARIABLE, _DEFAULT_BUDGET_MIB = "TILEMM_SAVE_MIB", 3072
SMALLEST_BYTES = 32 << 20  # below this, the additional launches cost more than a product
_SAMPLED_COLUMNS = 64
_WIDEST_GAP = 48.0  # between c and the maximum. E and the scales then keep 17 of their 38 decades spare.
_ROW_MULTIPLE = 64  # of elements, to which E's rows are padded


def budget() -> int:
    text = os.environ.get(BUDGET_VARIABLE, str(_DEFAULT_BUDGET_MIB))
    if not text.isdecimal():
        raise OptionError(f"{BUDGET_VARIABLE} is {text!r}. Give a whole number of MiB, or 0 to save no softmax.")
    return int(text) << 20


def candidates(scope: Scope, unsaved: Collection[int], used: Collection[int]) -> dict[int, int | None]:
    """The products whose size and type suit, each with the gather of its labels if it has one."""
    found, room = {}, budget()
    for position in sorted(unsaved):
        z = scope.wrap(position)
        if not isinstance(node_of(z).op, Matmul) or z.type_ not in (BFLOAT16, FLOAT32, FLOAT64):
            continue
        x, w = args_of(z)
        size = math.prod(z.shape) * z.type_.size
        if x.type_ is z.type_ and x.ndim > 1 and w.ndim == 2 and z.sizes[-1] > 1 and SMALLEST_BYTES <= size <= room:
            gathers = (scope.wrap(reader) for reader in sorted(used) if scope.nodes[reader].args[:1] == (position,))
            labels = (one.node for one in gathers if takes_one_a_row(one) and axis_taken(one) == z.ndim - 1)
            found[position], room = next(labels, None), room - size
    return found


class SavedSoftmax(NamedTuple):
    """Its fields are nodes of the forward pass, but for the form."""

    product: int
    gather: int | None
    form: Any  # of the terms that E serves
    exponentials: int  # E, with its padding
    shift: int
    at_label: int | None  # what E would be there

    @property
    def saved(self) -> list[int]:
        return [node for node in (self.exponentials, self.shift, self.at_label) if node is not None]

    @staticmethod
    def of(forward: Scope, forward_nodes: int, product: int, gather: int | None, gradient: Any) -> SavedSoftmax | None:
        """Adds its nodes to `forward`, if the product's gradient has the form. That is in a scope which began as
        the first `forward_nodes` of `forward`."""
        z = forward.wrap(product)
        try:
            dense = [term for term in terms_of(gradient, forward_nodes) if term.logits is not None or term.factors]
            if len({_form(term, forward_nodes) for term in dense}) != 1 or dense[0].logits is None:
                return None
            logits, largest, *factors = (
                _copied(x, forward, forward_nodes) for x in (dense[0].logits, dense[0].largest, *dense[0].factors)
            )
        except NoTerms:
            return None
        logits, *factors = (x.reshaped(z.shape) if _is_in_other_rows(x, z) else x for x in (logits, *factors))
        if logits.sizes != z.sizes:
            return None
        largest = _in_shape(largest, rows_of(z))
        f, last = z.ops, z.ndim - 1
        guess = logits[..., :_SAMPLED_COLUMNS].reduced("max", (last,))
        is_near = f.abs(largest - guess) <= _WIDEST_GAP
        shift = f.where(is_near, guess, largest).retyped(z.type_.compute)
        exact, guessed = (reduce(operator.mul, factors, f.exp(logits - c)) for c in (shift, guess))
        at_label = None
        if gather is not None:
            index = args_of(forward.wrap(gather))[1]
            at_label = taken(exact, index, last).retyped(z.type_.compute).node
            exact, guessed = (f.where(is_at(index, z, last), 0, x) for x in (exact, guessed))
        is_wrong = (~is_near).reduced("max", tuple(range(z.ndim))).reshaped(())
        saved = z.sibling(Guessed(), exact.retyped(z.type_), guessed.retyped(z.type_), is_wrong, name="exponentials")
        return SavedSoftmax(product, gather, _form(dense[0], forward_nodes), _padded(saved).node, shift.node, at_label)

    def operand_gradients(self, scope: Scope, forward_nodes: int, gradient: Any, of_label: Any) -> tuple[Any, Any]:
        """From the gradient of the product, without its gather's, and from that. Either can be None."""
        z = scope.wrap(self.product)
        (x, w), op = args_of(z), node_of(z).op
        assert isinstance(op, Matmul)
        scale, constant = self._scales(scope, forward_nodes, gradient)
        dx, dw = [], []
        if scale is not None:
            exponentials = self._exponentials(scope)
            dx.append(scale * z.sibling(op, exponentials, w.mT))
            dw.append(z.sibling(Gram(op.precision), (scale * x).converted(z.type_), exponentials))
            if self.at_label is not None:
                of_label = _sum([of_label, scale * scope.wrap(self.at_label)])
        if of_label is not None:
            index = self._index(scope)
            dx.append(of_label * z.sibling(Take(z.ndim - 2), w.mT[(None,) * (z.ndim - 2)], index))
            rows = (of_label * x).converted(z.type_).reshaped((-1, x.shape[-1]))
            # Ignored tokens all name one row, and would be added to it one after the other.
            places = z.ops.where(of_label != 0, index, w.shape[-1])
            sums = Take(0).scattered(rows, places.reshaped((-1, 1)), w.mT, rounded=True)
            dw.append(sums.mT)
        if constant is not None:
            dx.append(constant * w.reduced("sum", (1,)).mT)
            dw.append((constant * x).reduced("sum", tuple(range(x.ndim - 1))).reshaped((-1, 1)))
        return tuple(arg.sibling(Broadcast(), _sum(terms), arg) for arg, terms in ((x, dx), (w, dw)))

    def rebuilt(self, scope: Scope, forward_nodes: int, gradient: Any) -> Any:
        """The same values from what is saved, for a sum such as a bias's gradient. None if they have another form."""
        z = scope.wrap(self.product)
        if gradient.sizes[-1:] != z.sizes[-1:] or math.prod(gradient.sizes) != math.prod(z.sizes):
            return None
        try:
            scale, constant = self._scales(scope, forward_nodes, gradient.reshaped(z.shape))
        except NoTerms:
            return None
        if scale is None:
            return None
        values = self._exponentials(scope)
        if self.at_label is not None:
            values = z.ops.where(is_at(self._index(scope), z, z.ndim - 1), scope.wrap(self.at_label), values)
        return _sum([scale * values, constant]).reshaped(gradient.shape)

    def _scales(self, scope: Scope, forward_nodes: int, gradient: Any) -> tuple[Any, Any]:
        """Each row's factor for E, and its constant."""
        shift, scales, constants = scope.wrap(self.shift), [], []
        for term in () if gradient is None else terms_of(gradient, forward_nodes):
            if term.logits is None and not term.factors:
                constants.append(term.row)
            elif _form(term, forward_nodes) == self.form:
                scales.append(term.row * shift.ops.exp(shift - _in_shape(term.largest, shift.shape)))
            else:
                raise NoTerms
        return _sum(scales), _sum(constants)

    def _exponentials(self, scope: Scope) -> Any:
        saved = scope.wrap(self.exponentials)
        return saved[..., : scope.shapes[self.product][-1]] if isinstance(node_of(saved).op, Assemble) else saved

    def _index(self, scope: Scope) -> Any:
        assert self.gather is not None
        return args_of(scope.wrap(self.gather))[1]


def _sum(values: Sequence[Any]) -> Any:
    given = [value for value in values if value is not None]
    return reduce(operator.add, given) if given else None


def _is_in_other_rows(value: Any, z: Any) -> bool:
    return bool(math.prod(value.sizes) == math.prod(z.sizes) and value.shape != z.shape)


def _in_shape(value: Any, shape: Any) -> Any:
    return value if value.shape == shape else value.reshaped(shape)


def _padded(value: Any) -> Any:
    """The tensor cores then read it where it is."""
    if value.shape[-1] % _ROW_MULTIPLE == 0:
        return value
    length, leading = operator.index(value.shape[-1]), (WHOLE,) * (value.ndim - 1)
    added = -length % _ROW_MULTIPLE
    whole, zeros = (value.scope.zeros((*value.shape[:-1], width), value.type_) for width in (length + added, added))
    places = (*leading, (None, length, None)), (*leading, (length, None, None))
    return whole.sibling(Assemble(places), whole, value, zeros)


def _form(term: Term, forward_nodes: int) -> Any:
    """Equal for equal values, although each backward pass makes its own nodes."""

    def key(value: Any) -> Any:
        return value.node if value.node < forward_nodes else (node_of(value).op, value.type_, *map(key, args_of(value)))

    return None if term.logits is None else key(term.logits), *sorted(map(key, term.factors), key=repr)


def _copied(value: Any, scope: Scope, forward_nodes: int) -> Any:
    """Into another scope that has the same first nodes."""
    if value.node < forward_nodes:
        return scope.wrap(value.node)
    if isinstance(node_of(value).op, Array):  # a result's gradient, which lends its shape
        raise NoTerms
    node, args = node_of(value), tuple(_copied(arg, scope, forward_nodes).node for arg in args_of(value))
    position = scope.add(node.op, args, node.dtype, node.name)
    if node.dtype.is_number:
        scope.values[position] = value.scope.values[value.node]
    return scope.wrap(position)
