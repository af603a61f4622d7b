"""Arrays, operands and the order of tiles, as a kernel's parameters describe them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from tilemm.ir.dtypes import DType
from tilemm.kernels.structs import I64, U32, Struct


class Address(NamedTuple):
    """A hole that each call fills in."""

    buffer: int
    offset: int  # in bytes


class ScalarSlot(NamedTuple):
    """Another such hole."""

    number: int  # among the chain's scalars
    dtype: DType


@dataclass
class Batch(Struct):
    """The planner merges a call's batch axes into at most two."""

    outer: U32
    inner: U32


@dataclass
class Sizes(Struct):
    """Each is under 2^31, so a tile that overhangs its matrix still has 32-bit coordinates."""

    alignment = 8
    m: U32
    n: U32


@dataclass
class Strides(Struct):
    """In elements. Any of them can be negative or zero."""

    outer: I64
    inner: I64
    row: I64
    column: I64


@dataclass
class Matrix(Struct):
    data: Annotated[Address | None, "T*"]
    strides: Strides


@dataclass
class Mirror(Struct):
    result: Annotated[Matrix, "Result<T, 1>"]
    square: U32


@dataclass
class Position(Struct):
    start: I64
    strides: Strides


@dataclass
class Table(Struct):
    firsts: Annotated[Matrix, "Matrix<T>"]  # the elements that index 0 reads
    size: I64
    stride: I64


@dataclass
class Scalar(Struct):
    alignment = 8
    value: Annotated[ScalarSlot, "T"]


@dataclass
class Divisor(Struct):
    value: U32
    multiplier: U32
    shift: U32

    @staticmethod
    def of(value: int) -> Divisor:
        """The multiplier's error stays under 1 / value for dividends under 2^31."""
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, -(-(1 << shift) // value), shift)


@dataclass
class TileOrder(Struct):
    alignment = 8
    count: U32
    tile_rows: U32
    tile_columns: U32
    tiles_across: U32
    full_bands: U32
    per_batch: Divisor
    inner_batches: Divisor
    per_head: Divisor  # tiles across
    per_band: Divisor
    band_height: Divisor
    last_band_height: Divisor


@dataclass
class TriangularOrder(Struct):
    tiles: TileOrder
    square: U32  # a power of two
    upper_rows: U32  # those above the rectangle
    last_column: U32  # where its last square starts


@dataclass
class Groups(Struct):
    sizes: Annotated[Address, "const u8*"]
    stride: I64  # in bytes
    are_wide: U32  # 1 for int64, and 0 for int32
    count: U32
    length: U32  # of the axis that they divide


@dataclass
class GroupedOrder(Struct):
    tiles: TileOrder
    groups: Groups
    tile_rows: Divisor


@dataclass
class Operands(Struct):
    a: Annotated[Struct, "SourceA"]  # m x k: a Matrix, unless it is quantised
    b: Annotated[Matrix, "Matrix<typename Cfg::B>"]  # n x k: both have k along their rows, so one loader serves both
    k: U32
    split_length: U32  # under split-K, the outer batch axis counts splits of this length. Otherwise 0.


@dataclass
class PointerParams(Struct):
    operands: Annotated[Sequence[Operands], "Operands<Cfg, SourceA>", "MainLoops"]
    sizes: Sizes
    order: Annotated[Struct, "Order"]
    epilogue: Annotated[Struct, "Epilogue"]
