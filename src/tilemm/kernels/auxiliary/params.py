"""The parameters of the kernels that run before or after a product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from tilemm.kernels.common.params import Address, Divisor, Matrix, Sizes, TileOrder
from tilemm.kernels.quantized.params import CodingParams
from tilemm.kernels.structs import U32, U64, Struct


@dataclass
class RowwiseParams(Struct):
    sizes: Sizes
    order: TileOrder
    epilogue: Annotated[Struct, "Epilogue"]


@dataclass
class PointwiseParams(Struct):
    # Of split-K. The outer batch axis counts the splits, and rows are padded to whole runs.
    partials: Annotated[Matrix, "Matrix<Accumulator>"]
    splits: U32
    sizes: Sizes
    order: TileOrder
    epilogue: Annotated[Struct, "Epilogue"]


@dataclass
class ScatterParams(Struct):
    indices: Annotated[Matrix, "Matrix<typename Cfg::RowIndex>"]  # 1 x k
    terms: Annotated[Matrix, "Matrix<typename Cfg::Element>"]  # n x k
    k: U32
    sizes: Sizes
    order: TileOrder
    epilogue: Annotated[Struct, "Epilogue"]


@dataclass
class SortParams(Struct):
    ids: Annotated[Matrix, "Matrix<typename Cfg::Id>"]
    row_of_choice: Annotated[Address, "u32*"]
    choice_of_row: Annotated[Address, "u32*"]
    token_of_row: Annotated[Address, "u32*"]
    expert_of_row: Annotated[Address, "u32*"]
    sizes: Annotated[Address, "u32*"]
    counts: Annotated[Address | None, "u32*"]  # [chunk][expert]
    per_token: Divisor
    choices: U32
    chunk: U32
    chunks: U32
    experts: U32
    only_counts: U32


@dataclass
class FinishParams(Struct):
    parts: U64
    elements: U64
    width: U32
    inner_batches: U32
    sizes: Sizes
    epilogue: Annotated[Struct, "Epilogue"]


@dataclass
class RealignParams(Struct):
    source: Annotated[Matrix, "Matrix<T>"]
    copy: Annotated[Matrix, "Matrix<T>"]
    sizes: Sizes
    order: TileOrder


@dataclass
class ExpandParams(Struct):
    codes: Annotated[Matrix, "Matrix<u8>"]
    coding: CodingParams
    copy: Annotated[Matrix, "Matrix<T>"]
    sizes: Sizes
    order: TileOrder


@dataclass
class RepackParams(Struct):
    source: Annotated[Matrix, "Matrix<From>"]
    copy: Annotated[Matrix, "Matrix<To>"]
    amax: Annotated[Matrix, "Matrix<float>"]  # for halves: each row's largest finite magnitude
    sizes: Sizes
    padded_k: U32  # of one plane, which is filled up with zeros
    order: TileOrder


@dataclass
class SelectParams(Struct):
    rows: Annotated[Matrix, "Matrix<T>"]
    flags: Annotated[Matrix, "Matrix<bool>"]  # absent unless the rows were sieved
    values: Annotated[Matrix, "Matrix<T>"]  # either result can be absent
    indices: Annotated[Matrix, "Matrix<i64>"]
    order: TileOrder
    first: U32  # the rows' first column. Beyond 0, the results hold the winners of those before.
    length: U32  # of a row
    count: U32  # of those that are wanted
    descends: U32
    last_wins: U32
