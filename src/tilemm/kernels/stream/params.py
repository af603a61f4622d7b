"""The parameters of the streaming kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from tilemm.kernels.common.params import Divisor, Sizes, TileOrder
from tilemm.kernels.structs import I64, U32, Struct


@dataclass
class Band(Struct):
    """A row sees the columns from `lowest` to `highest` places to the right of its own number."""

    lowest: I64
    highest: I64
    length: U32  # of the streamed axis


@dataclass
class FeedParams(Struct):
    map: Annotated[Any, "TensorMap"]
    loader: Annotated[Struct, "typename Loader::Params"]
    stages: Divisor
    rows: Sizes


@dataclass
class StreamParams(Struct):
    queries: Annotated[FeedParams, "typename Queries::Params"]
    keys: Annotated[FeedParams, "typename Keys::Params"]
    values: Annotated[FeedParams, "typename Values::Params"]
    order: TileOrder
    band: Band
    split_blocks: U32  # if the outer batch axis counts splits of the streamed axis, the blocks of each. Otherwise 0.
    middle_sizes: Sizes
    sizes: Sizes
    middle: Annotated[Struct, "Middle"]
    epilogue: Annotated[Struct, "Epilogue"]
