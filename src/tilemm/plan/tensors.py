"""Arrays as a plan sees them: strides and alignment, but no address."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tilemm.fusion.codings import Coding
from tilemm.ir.dtypes import DType
from tilemm.ir.shapes import Shape
from tilemm.kernels.kernel import VECTOR_BYTES

RUN = 4  # the neighbours that a thread of the pointwise and register kernels holds


class Layout(NamedTuple):
    """All that a plan depends on in an array."""

    shape: Shape
    strides: tuple[int, ...]  # in elements
    dtype: DType
    misalignment: int = 0  # its address modulo VECTOR_BYTES
    conjugated: bool = False  # its memory holds the conjugates of its values. No plan sees a complex array.

    @staticmethod
    def contiguous(shape: Shape, dtype: DType) -> Layout:
        return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.size for stride in self.strides)

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte and the one after its last, counted from its address."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride * self.dtype.size for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.size


class Tensor(NamedTuple):
    """A strided view of a buffer. A call's buffers are its arrays, then its results, then its workspace.

    With no buffer it is a position: an element's value is its own offset.
    """

    buffer: int | None
    dtype: DType
    offset: int  # in elements, as the strides are
    strides: tuple[int, ...]  # in a Problem: outer batch, inner batch, row, column; 0 where the size is 1
    misalignment: int = 0  # the buffer's
    indexed: tuple[int, int] | None = None  # of a gather's table: the size and the stride of one more axis
    padded: bool = False  # see fusion/views.py
    has_room_after: bool = False  # its buffer goes on for a run of 4, so a load may pass its last element
    coding: Coding[Tensor] | None = None  # if it has the codes of a quantised operand. Its parts' blocks are `indexed`.

    @property
    def value_type(self) -> DType:
        return self.coding.dtype if self.coding else self.dtype

    def changed(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        """With the arrays of its coding too."""
        return change(self)._replace(coding=self.coding.changed(change)) if self.coding else change(self)

    @property
    def row_stride(self) -> int:
        return self.strides[2]

    @property
    def column_stride(self) -> int:
        return self.strides[3]

    @property
    def runs_along_rows(self) -> bool:
        """Whether neighbours in a row are nearer in memory than neighbouring rows."""
        return self.row_stride == 0 or 0 < abs(self.column_stride) <= abs(self.row_stride)

    def own_batch(self, batch: tuple[int, int]) -> tuple[int, int]:
        """The batch's sizes, but 1 where it is broadcast."""
        return batch[0] if self.strides[0] else 1, batch[1] if self.strides[1] else 1

    def transposed(self) -> Tensor:
        return self._replace(strides=(*self.strides[:2], self.column_stride, self.row_stride))

    def has_aligned_rows(self, columns: int, alignment: int = VECTOR_BYTES) -> bool:
        """Whether each row, of this length, is contiguous and starts on a multiple of `alignment` bytes."""
        size, (outer, inner, row, column) = self.dtype.size, self.strides
        starts = math.gcd(self.misalignment + self.offset * size, outer * size, inner * size, row * size)
        return (column == 1 or columns == 1) and starts % alignment == 0

    def has_aligned_runs(self, columns: int, length: int = RUN) -> bool:
        """Whether a thread can move `length` neighbours of a row with its widest accesses."""
        return self.has_aligned_rows(columns, min(length * self.dtype.size, VECTOR_BYTES))

    def suits_tma(self, rows: int, columns: int) -> bool:
        """Whether a tensor map can describe it, with its rows as the contiguous axis."""
        forwards = min(self.strides) >= 0 and (rows == 1 or self.row_stride >= columns)
        return forwards and self.has_aligned_rows(columns) and max(self.strides) * self.dtype.size < 2**40
