"""The parameters of the Hopper kernel: the choices that are made at launch, and so need no compilation of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tilemm.kernels.common.params import Address, Batch, Divisor, Scalar, Sizes
from tilemm.kernels.quantized.params import CodingParams
from tilemm.kernels.structs import I64, U32, Struct


@dataclass
class TmaLoaderParams(Struct):
    # Of each product: 1 along a batch axis, but 0 if it is broadcast.
    moves: Annotated[Sequence[Batch], "Batch", "larger(Cfg::b_arrays, 2)"]
    box_rows: Divisor
    tile_rows: U32  # of each array
    sharers: U32 = 0  # the bits of the rank in which the blocks differ that need the same rows
    receivers: U32 = 1  # a bit for each of those blocks, if rank 0 is among them
    evict_first: U32 = 0  # 1 if it is soon done with, and so should not displace other data in L2
    blocks_ahead: U32 = 0  # that are brought to L2 while the launch before is ending
    cleared_rows: U32 = 0  # of a stage, that become zeros where they lie outside the matrix


@dataclass
class GatheringLoaderParams(Struct):
    table: Annotated[Address, "const T*"]
    indices: Annotated[Address, "const u32*"]
    index_stride: I64
    pitch: U32
    lines: U32  # of the table
    length: U32  # of each


@dataclass
class CodedLoaderParams(Struct):
    codes: Annotated[Struct, "typename CodeLoader::Params"]
    codings: Annotated[Sequence[CodingParams], "CodingParams", "Cfg::main_loops"]


@dataclass
class JoinedLoaderParams(Struct):
    terms: Annotated[Struct, "typename TermLoader::Params"]
    k_blocks: Annotated[Sequence[int], "u32", "Cfg::a_arrays"]


@dataclass
class DenseParams(Struct):
    order: Annotated[Struct, "Order"]
    first: U32  # of this launch's tiles in that order
    end: U32
    alternates: U32 = 0  # 1 if every second wave takes its k-blocks backwards


@dataclass
class ConditionalParams(Struct):
    inner: Annotated[Struct, "typename Inner::Params"]
    wanted: Annotated[Address, "const bool*"]


@dataclass
class LastWaveParams(Struct):
    dense: Annotated[Struct, "typename Dense::Params"]
    first_tile: U32  # of the last wave
    tiles: Divisor  # in it
    pieces: U32  # of each, that the helpers take
    piece_blocks: U32
    partials: Annotated[Address, "Accumulator*"]
    helps: U32 = 0  # 1 in the first launch


@dataclass
class PlainLoop(Struct):
    unused: U32 = 0


@dataclass
class TrimmedLoop(Struct):
    width: U32


@dataclass
class ScalingLoop(Struct):
    scale: Annotated[Scalar, "Scalar<float>"]
    scaled_blocks: U32


@dataclass
class DecodingLoop(Struct):
    codings: Annotated[Sequence[CodingParams], "CodingParams", "Cfg::main_loops"]
    splits: U32


@dataclass
class BlockScaledLoop(Struct):
    zero: U32 = 0  # which the compiler cannot know


@dataclass
class SplitK(Struct):
    splits: U32
    k_blocks: U32  # of each
    longer_splits: U32  # the first ones, which have one more
    cluster_splits: Divisor  # 1 unless a cluster adds them up


@dataclass
class Multicast(Struct):
    ranks: U32  # the bits of the rank that choose a tile
    down: U32  # those that choose its row, which are the lowest
    across: U32
    column_step: U32  # for each unit of the rank's bits `across`


@dataclass
class WgmmaParams(Struct):
    # Tensor maps lie on 128 bytes, so they come first.
    a_maps: Annotated[Sequence[Any], "TensorMap", "Cfg::a_arrays"]
    b_maps: Annotated[Sequence[Any], "TensorMap", "Cfg::b_arrays"]
    epilogue_maps: Annotated[Sequence[Any], "TensorMap", "larger(TileEpilogue::maps, 1)"]
    a: Annotated[Struct, "typename LoaderA::Params"]
    b: Annotated[Struct, "typename LoaderB::Params"]
    stages: Divisor
    stage_bytes: U32
    stages_at: U32  # in shared memory
    split_k: SplitK
    multicast: Multicast
    second_k_blocks: U32  # of a second main loop, in all its splits
    overlaps_previous: U32  # 1 if it need not wait for the launch before it: see plan/overlaps.py
    holds_next_back: U32  # 1 if the next launch should start only when this one has asked for its last k-block
    main_loop: Annotated[Struct, "MainLoop"]
    sizes: Sizes
    scheduler: Annotated[Struct, "typename Scheduler::Params"]
    epilogue: Annotated[Struct, "typename TileEpilogue::Function"]
