"""A complex value as real ones, in the two forms that kernels can use.

Its parts serve any maths. Where both parts get the same treatment, one real array in which they alternate is better:
it is the memory of a complex array as it lies, and the result of one plain product.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilemm.ir.ops.on_parts import Parts
from tilemm.ir.primitives import Assemble, Broadcast, Index, Transpose
from tilemm.ir.subscripts import WHOLE, Shape, Slice, selected, whole_axes

EVEN: Slice = (0, None, 2)
ODD: Slice = (1, None, 2)


class Complex(NamedTuple):
    parts: Parts  # each has the value's own shape
    axis: int  # along which its neighbours in memory lie, as far as that is known
    interleaved: Any = None  # with twice the size along that axis, if it can be had for nothing
    is_conjugated: bool = False  # `interleaved` holds the conjugates

    @staticmethod
    def of(parts: Parts) -> Complex:
        return Complex(parts, parts.real.ndim - 1)

    @staticmethod
    def from_real(value: Any) -> Complex:
        return Complex.of(Parts(value, value.scope.zeros(value.sizes, value.type_), is_real=True))

    @property
    def sizes(self) -> Shape:
        shape: Shape = self.parts.real.sizes
        return shape

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def is_interleaved_along(self, axis: int) -> bool:
        return self.interleaved is not None and self.axis == axis % self.ndim

    def conjugate(self) -> Complex:
        parts = self.parts._replace(imag=-self.parts.imag)
        return self._replace(parts=parts, is_conjugated=not self.is_conjugated)

    def _viewed(self, op: Any, *more: int) -> Complex:
        real, imag, is_real = self.parts
        return Complex.of(Parts(real.derived(op, more=more), imag.derived(op, more=more), is_real))

    def transposed(self, op: Transpose) -> Complex:
        parts, axis = self._viewed(op).parts, op.axes.index(self.axis) if op.axes else self.axis
        return self._replace(
            parts=parts, axis=axis, interleaved=None if self.interleaved is None else self.interleaved.derived(op)
        )

    @property
    def mT(self) -> Complex:
        return self.transposed(Transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2)))

    def indexed(self, op: Index) -> Complex:
        found, entries = self._viewed(op), list(op.subscripts)
        places = [place for place, entry in enumerate(entries) if entry is not None]
        if not places or not isinstance(entry := entries[places[self.axis]], tuple):
            return found
        taken, entries[places[self.axis]] = selected(entry, self.sizes[self.axis]), WHOLE
        axis = next(new for new, old in whole_axes(tuple(entries)).items() if old == self.axis)
        if self.interleaved is None or taken.step != 1:
            return found._replace(axis=axis)
        entries[places[self.axis]] = entry if entry == WHOLE else (2 * taken.start, 2 * taken.stop, None)
        return Complex(found.parts, axis, self.interleaved.derived(Index(tuple(entries))), self.is_conjugated)

    def with_new_axis(self, axis: int) -> Complex:
        return self.indexed(Index((*[WHOLE] * axis, None, *[WHOLE] * (self.ndim - axis))))

    def without_axis(self, axis: int) -> Complex:
        return self.indexed(Index(tuple(0 if own == axis % self.ndim else WHOLE for own in range(self.ndim))))

    def reshaped(self, sizes: Shape) -> Complex:
        real, imag, is_real = self.parts
        found = Complex.of(Parts(real.reshaped(sizes), imag.reshaped(sizes), is_real))
        if not (sizes and self.is_interleaved_along(-1)):
            return found
        interleaved = self.interleaved.reshaped(doubled(sizes, len(sizes) - 1))
        return found._replace(interleaved=interleaved, is_conjugated=self.is_conjugated)

    def together(self) -> tuple[Any, Any]:
        """Its parts, such that one kernel stores or reduces both."""
        real, imag, _ = self.parts
        return real.ops.beside(real, imag), real.ops.beside(imag, real)


def doubled(sizes: Shape, *axes: int) -> Shape:
    return tuple(2 * size if axis in axes else size for axis, size in enumerate(sizes))


def spread(value: Any, sizes: Shape) -> Any:
    if value.sizes == sizes:
        return value
    return value.sibling(Broadcast(), value, value.scope.zeros(sizes, value.type_))


def signed(interleaved: Any, even: int, odd: int) -> Any:
    """With these signs at the even and the odd places of its last axis."""
    is_even = interleaved.scope.positions(interleaved.sizes[-1]) & 1 == 0
    choices = [interleaved if sign > 0 else -interleaved for sign in (even, odd)]
    return choices[0] if even == odd else interleaved.ops.where(is_even, *choices)


def stored(sizes: Shape, pieces: Mapping[Any, Any]) -> Any:
    """Pieces in memory, in row-major order. Each is keyed by its place along the last axes."""
    model = next(iter(pieces.values()))
    # With slices that only equal WHOLE, no rewrite takes it for a join and moves a transpose inside.
    places = tuple(
        tuple((0, None, None) if entry == WHOLE else entry for entry in (*[WHOLE] * (len(sizes) - len(key)), *key))
        for key in pieces
    )
    return model.sibling(Assemble(places), model.scope.zeros(sizes, model.type_), *pieces.values())
