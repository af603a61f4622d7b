"""A kernel's parameter block: its bytes, and the places that each call fills in.

The methods follow the structs of kernels/cuda, with C++'s alignment. The emulator checks the total size.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import DType
from tilemm.kernels.epilogue.generator import Epilogue
from tilemm.kernels.kernel import CHUNK_BYTES, ceil_div
from tilemm.plan.problem import Elementwise
from tilemm.plan.tensors import Tensor

TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class TensorMap:
    """An array as TMA sees it: four axes, the contiguous one first. A box's line is one swizzle wide."""

    buffer: int
    offset: int  # in bytes, as the strides are
    element_bytes: int
    sizes: tuple[int, int, int, int]
    strides: tuple[int, int, int]
    box: tuple[int, int]
    rounds_to_tf32: bool = False  # as it loads

    @staticmethod
    def of(tensor: Tensor, batch: tuple[int, int], rows: int, columns: int, box: tuple[int, int]) -> TensorMap:
        assert tensor.buffer is not None and tensor.suits_tma(rows, columns)
        size = tensor.dtype.size
        outer, inner = tensor.own_batch(batch)
        # An axis of size 1 is never stepped along, but its stride must be legal too.
        pitch = tensor.row_stride * size or ceil_div(columns * size, CHUNK_BYTES) * CHUNK_BYTES
        strides = (pitch, tensor.strides[1] * size or pitch, tensor.strides[0] * size or pitch)
        return TensorMap(tensor.buffer, tensor.offset * size, size, (columns, rows, inner, outer), strides, box)

    @property
    def swizzle_bytes(self) -> int:
        return self.box[0] * self.element_bytes


class Partials(NamedTuple):
    states: Tensor  # its offset counts bytes, and its strides count states
    reduced: tuple[bool, ...]


@dataclass(frozen=True)
class Arguments:
    data: bytes
    pointers: tuple[tuple[int, int, int], ...]  # place in `data`, buffer, byte offset
    maps: tuple[tuple[int, TensorMap], ...]  # place, map
    scalars: tuple[tuple[int, int, DType], ...]  # place, which of the chain's scalars, type


class Packer:
    def __init__(self) -> None:
        self._data = bytearray()
        self._alignment = 8
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[int, TensorMap]] = []
        self._scalars: list[tuple[int, int, DType]] = []

    def finish(self) -> Arguments:
        self._align(self._alignment)
        return Arguments(bytes(self._data), tuple(self._pointers), tuple(self._maps), tuple(self._scalars))

    def tensor_map(self, tensor_map: TensorMap | None) -> Packer:
        self._alignment = TENSOR_MAP_BYTES
        place = self._align(TENSOR_MAP_BYTES)
        if tensor_map:
            self._maps.append((place, tensor_map))
        self._data += bytes(TENSOR_MAP_BYTES)
        return self

    def words(self, *values: int) -> Packer:
        """A struct of u32."""
        self._align(8)
        self._data += struct.pack(f"{len(values)}I", *values)
        return self

    def long_words(self, *values: int) -> Packer:
        self._align(8)
        self._data += struct.pack(f"{len(values)}q", *values)
        return self

    def pointer(self, tensor: Tensor) -> Packer:
        assert tensor.buffer is not None
        self._pointers.append((self._align(8), tensor.buffer, tensor.offset * tensor.dtype.size))
        return self.long_words(0)

    def matrix(self, tensor: Tensor) -> Packer:
        """A Matrix, or a Position."""
        start = self.long_words(tensor.offset) if tensor.buffer is None else self.pointer(tensor)
        return start.long_words(*tensor.strides)

    def tile_order(self, order: TileOrder) -> Packer:
        band = min(order.band, order.down)
        counts = (order.count, *order.tile, order.across, order.down // band)
        divisors = (order.down * order.across, order.batch[1], band * order.across, band, order.down % band or 1)
        return self.words(*counts, *(word for value in divisors for word in divisor(value)))

    def epilogue(self, epilogue: Epilogue, problem: Elementwise, partials: Sequence[Partials] = ()) -> Packer:
        for tensor in (*problem.results, *problem.inputs):
            self.matrix(tensor)
        for states, reduced in partials:
            if epilogue.reductions:
                self.matrix(states).words(*reduced[:2])
            else:
                self.pointer(states)
        for number, dtype in zip(problem.scalars, epilogue.scalars, strict=True):
            self._scalars.append((self._align(8), number, dtype))
            self._data += bytes(8)
        return self

    def _align(self, alignment: int) -> int:
        self._data += bytes(-len(self._data) % alignment)
        return len(self._data)


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a Divisor. The multiplier's error stays under 1 / value for dividends under 2^31."""
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


@dataclass(frozen=True)
class TileOrder:
    """See kernels/cuda/tile_order.cuh."""

    batch: tuple[int, int]
    down: int
    across: int
    tile: tuple[int, int]
    band: int

    @staticmethod
    def covering(batch: tuple[int, int], m: int, n: int, tile: tuple[int, int], band: int = 8) -> TileOrder:
        order = TileOrder(batch, ceil_div(m, tile[0]), ceil_div(n, tile[1]), tile, band)
        if order.count >= 2**31:
            raise ShapeError(f"This call has {order.count} tiles, and the limit is 2^31. Split its batch or its rows.")
        return order

    @property
    def count(self) -> int:
        return self.batch[0] * self.batch[1] * self.down * self.across
