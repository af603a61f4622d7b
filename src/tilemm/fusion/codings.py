"""What a product needs beside the codes of a quantised operand, which it reads as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from tilemm.ir.dtypes import DType
from tilemm.ir.primitives.quantized import Dequantize

Array = TypeVar("Array")  # an Access, or in a plan a Tensor
BLOCK_SCALED_DEPTH = 128  # of a float8 k-block


class Coding(NamedTuple, Generic[Array]):
    """Along k, the codes step from byte to byte, and the parts from block to block.

    Where several rows share a block, the parts do not move with the rows. They have one more axis, of blocks, and
    `rows` tells which row of the quantised array each is.
    """

    op: Dequantize
    dtype: DType  # of its elements
    parts: tuple[Array, ...]  # the op's arguments after the codes
    rows: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (*self.parts, self.rows)

    def changed(self, change: Callable[[Array], Any]) -> Coding[Any]:
        return Coding(self.op, self.dtype, tuple(map(change, self.parts)), change(self.rows))


def part_blocks(op: Dequantize) -> dict[str, tuple[int | None, int | None]]:
    """The rows and the k that share an element of each part."""
    return {name: (1, None) if name == "row_scales" else op.block for name in list(op.part_types)[1:]}


def is_block_scaled(op: Dequantize) -> bool:
    """Whether float8 tensor cores can take its codes, with one scale for each row of a k-block."""
    return op.format == "float8" and not op.has_places and (op.block[1] or 0) % BLOCK_SCALED_DEPTH == 0
