"""A kernel's parameter block: its bytes, and the holes that each call fills in.

It is packed from the declarations in each kernel folder's params.py, with C++'s alignment.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import DType
from tilemm.kernels.common.params import (
    Address,
    Batch,
    Divisor,
    Matrix,
    Position,
    ScalarSlot,
    Strides,
    Table,
    TileOrder,
)
from tilemm.kernels.kernel import VECTOR_BYTES, ceil_div, round_up
from tilemm.kernels.structs import Struct
from tilemm.plan.tensors import Tensor

TENSOR_MAP_BYTES = 128
BAND = 8  # rows of tiles that are visited together, so that they share their operands in L2
_ADDRESS_BYTES = 8
_INTEGERS = {"u32": struct.Struct("I"), "u64": struct.Struct("Q"), "i64": struct.Struct("q")}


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
    def of(
        tensor: Tensor,
        batch: tuple[int, int],
        rows: int,
        columns: int,
        box: tuple[int, int],
        rounds_to_tf32: bool = False,
    ) -> TensorMap:
        assert tensor.buffer is not None and tensor.suits_tma(rows, columns)
        size = tensor.dtype.size
        outer, inner = tensor.own_batch(batch)
        # An axis of size 1 is never stepped along, but its stride must be legal too.
        pitch = tensor.row_stride * size or round_up(columns * size, VECTOR_BYTES)
        strides = (pitch, tensor.strides[1] * size or pitch, tensor.strides[0] * size or pitch)
        sizes = columns, rows, inner, outer
        return TensorMap(tensor.buffer, tensor.offset * size, size, sizes, strides, box, rounds_to_tf32)

    @property
    def swizzle_bytes(self) -> int:
        return self.box[0] * self.element_bytes


@dataclass(frozen=True)
class Parameters:
    data: bytes
    pointers: tuple[tuple[int, int, int], ...]  # place in `data`, buffer, byte offset
    maps: tuple[tuple[int, TensorMap], ...]  # place, map
    scalars: tuple[tuple[int, int, DType], ...]  # place, which of the chain's scalars, type


def pack(params: Struct) -> Parameters:
    data, _, holes = _laid_out(params)
    return Parameters(
        data,
        tuple((place, *hole) for place, hole in holes if isinstance(hole, Address)),
        tuple((place, hole) for place, hole in holes if isinstance(hole, TensorMap)),
        tuple((place, *hole) for place, hole in holes if isinstance(hole, ScalarSlot)),
    )


def _laid_out(params: Struct) -> tuple[bytes, int, list[tuple[int, Any]]]:
    """Its bytes, its alignment, and its holes with their places."""
    if integers := _integers_alone(type(params)):  # type: ignore[arg-type]
        packer, alignment = integers
        return packer.pack(*vars(params).values()), alignment, []
    data, alignment, holes = b"", params.alignment, []
    for (_, kind, length), member in params.members():
        for value in member if length else (member,):
            own_holes: Sequence[tuple[int, Any]] = ()
            if integer := _INTEGERS.get(kind):
                own, own_alignment = integer.pack(value), integer.size
            elif isinstance(value, Struct):
                own, own_alignment, own_holes = _laid_out(value)
            else:
                own_alignment = _hole_bytes(value, kind)
                own, own_holes = bytes(own_alignment), [(0, value)]
            if gap := -len(data) % own_alignment:
                data += bytes(gap)
            for place, hole in own_holes:
                holes.append((len(data) + place, hole))
            data += own
            if own_alignment > alignment:
                alignment = own_alignment
    return data + bytes(-len(data) % alignment), alignment, holes


def _hole_bytes(hole: Any, kind: str) -> int:
    return TENSOR_MAP_BYTES if kind == "TensorMap" else _ADDRESS_BYTES if kind.endswith("*") else int(hole.dtype.size)


@cache
def _integers_alone(kind: type[Struct]) -> tuple[struct.Struct, int] | None:
    """Most structs have no other fields, and are packed at once. It also gives their alignment."""
    if kind.members is not Struct.members or any(f.length or f.kind not in _INTEGERS for f in kind.fields()):
        return None
    integers = [_INTEGERS[field.kind] for field in kind.fields()]
    codes, alignment = "".join(one.format for one in integers), max(kind.alignment, *(one.size for one in integers))
    return struct.Struct(f"{codes}{-struct.calcsize(codes) % alignment}x"), alignment


def address_of(tensor: Tensor) -> Address:
    assert tensor.buffer is not None
    return Address(tensor.buffer, tensor.offset * tensor.dtype.size)


def matrix(tensor: Tensor | None) -> Matrix:
    """None is for one that the kernel does not read."""
    return Matrix(address_of(tensor), Strides(*tensor.strides)) if tensor else Matrix(None, Strides(0, 0, 0, 0))


def batch_moves(tensor: Tensor) -> Batch:
    """1 along each batch axis, but 0 where it is broadcast."""
    return Batch(tensor.strides[0] != 0, tensor.strides[1] != 0)


def epilogue_input(tensor: Tensor) -> Matrix | Position | Table:
    if tensor.indexed:
        return Table(matrix(tensor), *tensor.indexed)
    return Position(tensor.offset, Strides(*tensor.strides)) if tensor.buffer is None else matrix(tensor)


def tile_order(
    batch: tuple[int, int], m: int, n: int, tile: tuple[int, int], band: int = BAND, heads: int = 1
) -> TileOrder:
    """See kernels/common/tile_order.cuh. `band` counts rows of tiles. `heads` is 1, or all the inner batches."""
    down, across, inner = ceil_div(m, tile[0]), ceil_div(n, tile[1]) * heads, batch[1] // heads
    count, band = batch[0] * inner * down * across, min(band, down)
    if count >= 2**31:
        raise ShapeError(f"This call has {count} tiles, and the limit is 2^31. Split its batch or its rows.")
    return TileOrder(
        count=count,
        tile_rows=tile[0],
        tile_columns=tile[1],
        tiles_across=across,
        full_bands=down // band,
        per_batch=Divisor.of(down * across),
        inner_batches=Divisor.of(inner),
        per_head=Divisor.of(across // heads),
        per_band=Divisor.of(band * across),
        band_height=Divisor.of(band),
        last_band_height=Divisor.of(down % band or 1),
    )
