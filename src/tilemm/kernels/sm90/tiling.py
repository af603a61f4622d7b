"""A tile of the Hopper kernel: its shape, the products that fill it, and the ways in which its results leave."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

from tilemm.ir.dtypes import DType
from tilemm.kernels.common.methods import LINE_BYTES
from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.sm90.registers import FITS_EVEN_SHARE

GROUP_ROWS = 64  # of one wgmma
N_STEP = 8  # wgmma's N is a multiple of this
GROUP_WARPS = 4
PANEL_ROWS, PANEL_COLUMNS = 16, 64
LARGE_AREA = 128 * 128  # of a tile that the tensor cores pace, and not its loads


class Store(Enum):
    """How a result leaves, the best way first: see panels.cuh."""

    TMA = auto()
    ROWS = auto()
    TRANSPOSED = auto()  # by TMA too, from a trimmed tile: see transposing_epilogue.cuh
    DIRECT = auto()  # from registers, with no panel


class Products(Enum):
    """How a tile's accumulators are filled: see parts.cuh."""

    ONE = auto()
    STACKED = auto()
    INTERLEAVED = auto()
    IN_TURN = auto()

    @property
    def count(self) -> int:
        return 1 if self is Products.ONE else 2

    @property
    def loops(self) -> int:
        return 2 if self is Products.IN_TURN else 1

    @property
    def b_arrays(self) -> int:
        return 2 if self in (Products.STACKED, Products.IN_TURN) else 1


class Terms(NamedTuple):
    """Of a product that is joined along K: see joined.cuh."""

    number: int = 1
    first_is_scaled: bool = False


class Heads(NamedTuple):
    """Of a matrix that is tiled across its heads: see common/tile_order.cuh."""

    columns: int = 0
    share_fetches: bool = False  # all the panels of a strip have the same fetched inputs

    @property
    def piece(self) -> int:
        """Tiles and slabs start on multiples of this."""
        return math.gcd(self.columns, PANEL_COLUMNS)


ONE_TERM, NO_HEADS = Terms(), Heads()


class Tiling(NamedTuple):
    """A block's accumulators, of all its products side by side, and how its consumer warpgroups share the work."""

    m: int
    n: int
    consumers: int
    ping_pong: bool = False

    @property
    def strips(self) -> int:
        """The wgmmas that a warpgroup issues for each step of k."""
        return self.m // GROUP_ROWS // (1 if self.ping_pong else self.consumers)

    @property
    def accumulators(self) -> int:
        """A thread's accumulators."""
        return self.strips * self.n // 2

    def panels(self, products: Products) -> int:
        """A warp's, in one tile."""
        return self.strips * ceil_div(self.n // products.count, PANEL_COLUMNS)

    def fetches(self, products: Products, heads: Heads) -> int:
        return self.strips if heads.share_fetches else self.panels(products)

    @property
    def widths(self) -> range:
        """To which it can be trimmed."""
        return range(self.n, self.n - PANEL_COLUMNS, -N_STEP)

    @property
    def warps(self) -> int:
        return self.consumers * GROUP_WARPS

    @property
    def splits_in_cluster(self) -> bool:
        """Whether the kernel has the code to add the splits of K within a cluster. Large tiles never need it."""
        return not self.ping_pong and self.accumulators <= FITS_EVEN_SHARE

    def __str__(self) -> str:
        style = "ping-pong" if self.ping_pong else "cooperative" if self.consumers > 1 else "one consumer"
        return f"{self.m}x{self.n} {style}"


def slab_length(length: int, dtype: DType) -> int:
    """The elements along a line of one swizzled slab, as in common/swizzle.cuh."""
    return (LINE_BYTES if length * dtype.size % LINE_BYTES == 0 else LINE_BYTES // 2) // dtype.size
