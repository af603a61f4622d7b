"""Folds a stage and its arrays' strides into the one form that kernels know: a batch of M x N x K products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilemm.kernels.kernel import CHUNK_BYTES
from tilemm.program.dtypes import DType
from tilemm.program.formula import Formula
from tilemm.program.shapes import MAX_DIMENSION, Shape
from tilemm.program.stages import Access, Stage


class Layout(NamedTuple):
    """All that a plan depends on in an array."""

    shape: Shape
    strides: tuple[int, ...]  # in elements
    dtype: DType
    misalignment: int = 0  # its address modulo CHUNK_BYTES

    @staticmethod
    def contiguous(shape: Shape, dtype: DType) -> Layout:
        return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte and the one after its last, counted from its address."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride * self.dtype.size for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.size


@dataclass(frozen=True)
class Tensor:
    """A strided view of a buffer. A call's buffers are its arrays, then its result, then its workspace.

    With no buffer it is a position: an element's value is its own offset.
    """

    buffer: int | None
    dtype: DType
    offset: int  # in elements, as the strides are
    strides: tuple[int, ...]  # in a Problem: outer batch, inner batch, row, column; 0 where the size is 1
    misalignment: int = 0  # the buffer's

    @property
    def row_stride(self) -> int:
        return self.strides[2]

    @property
    def column_stride(self) -> int:
        return self.strides[3]

    def transposed(self) -> Tensor:
        return replace(self, strides=(*self.strides[:2], self.column_stride, self.row_stride))

    def has_aligned_rows(self, columns: int, alignment: int = CHUNK_BYTES) -> bool:
        """Whether each row, of this length, is contiguous and starts on a multiple of `alignment` bytes."""
        size = self.dtype.size
        starts = (self.misalignment + self.offset * size, *(stride * size for stride in self.strides[:3]))
        return (self.column_stride == 1 or columns == 1) and all(start % alignment == 0 for start in starts)

    def suits_tma(self, rows: int, columns: int) -> bool:
        """Whether a tensor map can describe it, with its rows as the contiguous axis."""
        forwards = min(self.strides) >= 0 and (rows == 1 or self.row_stride >= columns)
        return forwards and self.has_aligned_rows(columns) and max(self.strides) * self.dtype.size < 2**40


@dataclass(frozen=True)
class Problem:
    batch: tuple[int, int]
    m: int
    n: int
    k: int
    operands: tuple[Tensor, Tensor] | None  # m x k and n x k
    inputs: tuple[Tensor, ...]
    result: Tensor
    formula: Formula

    @property
    def batches(self) -> int:
        return self.batch[0] * self.batch[1]

    @property
    def a(self) -> Tensor:
        assert self.operands
        return self.operands[0]

    @property
    def b(self) -> Tensor:
        assert self.operands
        return self.operands[1]

    def transposed(self) -> Problem:
        """The same work, written as the transposed result of the swapped operands."""
        inputs = tuple(tensor.transposed() for tensor in self.inputs)
        operands = (self.b, self.a) if self.operands else None
        return Problem(self.batch, self.n, self.m, self.k, operands, inputs, self.result.transposed(), self.formula)

    def row_major(self) -> Problem:
        """Kernels store along rows, so a column-major result is computed as its transpose."""
        return self.transposed() if self.result.row_stride == 1 and self.n > 1 else self

    def __str__(self) -> str:
        return f"{self.batches} of " * (self.batches > 1) + f"{self.m}x{self.n}" + f"x{self.k}" * bool(self.operands)


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor


def fold(stage: Stage, arrays: Sequence[Layout], result: Layout) -> list[Problem]:
    """One problem, unless the result is empty, or has more than two batch axes that cannot be merged."""
    if 0 in stage.shape:
        return []
    product = stage.product
    operands = (product.a, product.b) if product else ()
    sizes = (*stage.shape, product.depth if product else 1)
    tensors = [tensor_of(access, arrays, sizes) for access in (*operands, *stage.inputs)]
    tensors.append(Tensor(len(arrays), result.dtype, 0, (*result.strides, 0), result.misalignment))
    unit = _Axis(1, (0,) * len(tensors))
    *axes, depth = [_Axis(size, tuple(t.strides[i] for t in tensors)) if size > 1 else unit for i, size in enumerate(sizes)]

    row_axis, column_axis = (product.row_axis, product.column_axis) if product else (None, len(axes) - 1)
    numbered = {number: axis for number, axis in enumerate(axes) if axis.size > 1}
    row, column = (unit if number is None else numbered.pop(number, unit) for number in (row_axis, column_axis))
    row, batch = _choose_rows(row, list(numbered.values()), shared_operand=1 if product else None)
    *looped, outer, inner = [unit, unit, *sorted(batch, key=lambda axis: axis.size)]

    problems = []
    for position in itertools.product(*(range(axis.size) for axis in looped)):
        folded = []
        for i, tensor in enumerate(tensors):
            last_two = ((row, depth), (column, depth))[i] if i < len(operands) else (row, column)
            offset = tensor.offset + sum(at * axis.strides[i] for at, axis in zip(position, looped, strict=True))
            folded.append(replace(tensor, offset=offset, strides=tuple(a.strides[i] for a in (outer, inner, *last_two))))
        problems.append(
            Problem(
                (outer.size, inner.size), row.size, column.size, product.depth if product else 0,
                (folded[0], folded[1]) if product else None, tuple(folded[len(operands) : -1]), folded[-1], stage.formula,
            )
        )  # fmt: skip
    return problems


def tensor_of(access: Access, arrays: Sequence[Layout], sizes: Shape) -> Tensor:
    """What the access reads, with a stride for each of the stage's axes."""
    layout = Layout((), (1,), access.dtype) if access.array is None else arrays[access.array]
    strides = [0] * len(sizes)
    for walk, stride in zip(access.view, layout.strides, strict=True):
        if walk.axis is not None and sizes[walk.axis] > 1:
            strides[walk.axis] += walk.step * stride
    offset = sum(walk.start * stride for walk, stride in zip(access.view, layout.strides, strict=True))
    return Tensor(access.array, access.dtype, offset, tuple(strides), layout.misalignment)


def _choose_rows(row: _Axis, batch: list[_Axis], shared_operand: int | None) -> tuple[_Axis, list[_Axis]]:
    """Merges what axes it can. Any axis along which B stays the same can serve as M."""

    def can_be_rows(axis: _Axis) -> bool:
        return shared_operand is None or axis.strides[shared_operand] == 0

    merged: list[_Axis] = []
    for axis in sorted(batch, key=lambda axis: abs(axis.strides[-1])):
        if can_be_rows(axis) and (both := _merge(axis, row)):
            row = both
        elif merged and (both := _merge(axis, merged[-1])):
            merged[-1] = both
        else:
            merged.append(axis)
    longest = max(filter(can_be_rows, merged), key=lambda axis: axis.size, default=row)
    if row.size < min(64, longest.size):
        merged[merged.index(longest)], row = row, longest
    return row, merged


def _merge(outer: _Axis, inner: _Axis) -> _Axis | None:
    if inner.size == 1:
        return outer
    follows = all(o == i * inner.size for o, i in zip(outer.strides, inner.strides, strict=True))
    return _Axis(outer.size * inner.size, inner.strides) if follows and outer.size * inner.size <= MAX_DIMENSION else None
