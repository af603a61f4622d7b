"""An array that is held as codes and scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import ARRAY_TYPES, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from tilemm.ir.formats import FORMATS, Block, Format
from tilemm.ir.primitives.table import primitive
from tilemm.ir.rounding import convert
from tilemm.ir.rules import Argument, AxisMap, Primitive, Typed
from tilemm.ir.subscripts import MAX_DIMENSION, Shape

WEIGHT_TYPES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)


@primitive
@dataclass(frozen=True)
class Dequantize(Primitive):
    """The array (..., N, K) that its arguments stand for. These are its parts, in this order:

    codes       (..., N, K), or two in a byte along K
    scales      (..., blocks down N, blocks along K). The last block of each axis need not be full.
    zeros       like the scales: in each block, the code that means 0. Only with `has_zeros`.
    row_scales  (..., N, 1). Only if the format has them.
    places      (..., 1, K): the column of the codes that holds each k. Only with `has_places`. The codes are then
                sorted by block, and may have columns that no k names.

    An element is `(value - zero) * (scale * row_scale)` in float32, rounded to `original`, and then to the node's type.
    """

    name, arity = "dequantize", range(2, 6)
    format: str
    block: Block
    original: str  # the weight's type
    is_odd: bool = False  # the last byte of each row has only one code
    has_zeros: bool = False
    has_places: bool = False

    @property
    def entry(self) -> Format:
        return FORMATS[self.format]

    @property
    def part_types(self) -> dict[str, tuple[DType, ...]]:
        """The types that each argument may have, by its name."""
        code, scale_code = self.entry.code, self.entry.scale_code
        types = {"codes": (code.dtype,), "scales": (scale_code.dtype,) if scale_code else (FLOAT16, BFLOAT16, FLOAT32)}
        optional = (
            ("zeros", code.dtype, self.has_zeros),
            ("row_scales", FLOAT32, self.entry.has_row_scales),
            ("places", INT32, self.has_places),
        )
        return types | {name: (dtype,) for name, dtype, is_present in optional if is_present}

    def named(self, args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.part_types, args, strict=True))

    @property
    def is_well_formed(self) -> bool:
        if self.format not in FORMATS or ARRAY_TYPES.get(self.original) not in WEIGHT_TYPES:
            return False
        is_pair = isinstance(self.block, tuple) and len(self.block) == 2
        is_block = is_pair and all(
            size is None or (type(size) is int and 0 < size <= MAX_DIMENSION) for size in self.block
        )
        zeros_fit = self.entry.takes_zeros or not self.has_zeros
        packing_fits = self.entry.code.per_byte == 2 or not self.is_odd
        return is_block and zeros_fit and packing_fits

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        if not self.is_well_formed or len(args) != len(self.part_types):
            return False
        typed = all(arg.dtype in self.part_types[name] for name, arg in self.named(args).items())
        return typed and node.dtype in WEIGHT_TYPES and node.ndim > 1 and all(arg.ndim == node.ndim for arg in args)

    def held_columns(self, bytes_in_a_row: Any) -> Any:
        return bytes_in_a_row * self.entry.code.per_byte - int(self.is_odd)

    def blocks(self, rows: Any, columns: Any) -> tuple[Any, ...]:
        pairs = zip((rows, columns), self.block, strict=True)
        return tuple(1 if size is None else (length + (size - 1)) // size for length, size in pairs)

    def shape(self, *args: Argument) -> Shape:
        parts = self.named(args)
        *batch, rows, width = parts["codes"].shape
        blocks = self.blocks(rows, self.held_columns(width))
        columns = parts["places"].shape[-1] if self.has_places else self.held_columns(width)
        expected = {"scales": blocks, "zeros": blocks, "row_scales": (rows, 1), "places": (1, columns)}
        for name, part in parts.items():
            if name in expected and tuple(part.shape) != (*batch, *expected[name]):
                raise ShapeError(
                    f"{part.name} is {part.shape}, but {self.format} codes of shape {parts['codes'].shape} in blocks "
                    f"of {self.block} need {(*batch, *expected[name])}. Use the parts of one quantised array."
                )
        return (*batch, rows, columns)

    def numpy(self, *args: Any) -> Any:
        parts, code, scale_code = self.named(args), self.entry.code, self.entry.scale_code
        values = code.numpy(code.unpacked(parts["codes"]))[..., : self.held_columns(parts["codes"].shape[-1])]

        def of_each_element(of_each_block: Any) -> Any:
            sizes = zip(values.shape[-2:], self.block, strict=True)
            down, along = (np.arange(length) // (size or length or 1) for length, size in sizes)
            return of_each_block[..., down[:, None], along]

        scales = of_each_element(scale_code.numpy(parts["scales"]) if scale_code else parts["scales"].astype("f4"))
        if self.has_zeros:
            values = values - of_each_element(code.numpy(parts["zeros"]))
        with np.errstate(all="ignore"):
            values = values * (scales * parts.get("row_scales", 1))
        if self.has_places:
            values = np.take_along_axis(values, parts["places"], -1)
        return convert(values, ARRAY_TYPES[self.original])

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        batch, rows = {axis: axis for axis in range(len(shape) - 2)}, len(shape) - 2
        divided = {1: ("codes", "scales", "zeros", "row_scales"), None: ("codes", "row_scales")}.get(self.block[0], ())
        return [batch | {rows: rows} if name in divided else batch for name in self.part_types]

    def part_keys(self, batch: tuple[Any, ...], rows: slice, row_count: Any) -> dict[str, tuple[Any, ...]] | None:
        """The subscripts of each part that select `array[*batch, rows]`. None if that would cut through a block."""
        height, everything = self.block[0], slice(None)
        if height is None or height == 1 or rows == everything:
            blocks = rows if height else everything
        else:
            taken = range(row_count)[rows]
            if taken.step != 1 or taken.start % height:
                return None
            blocks = slice(taken.start // height, -(-taken.stop // height) if taken else 0)
        by_name = {"scales": blocks, "zeros": blocks, "places": everything}
        return {name: (*batch, by_name.get(name, rows)) for name in self.part_types}


@dataclass(frozen=True)
class Coded(Primitive):
    """A Dequantize that only products read, and that is never stored.

    Only the cut sees it, so it is not in the table: see fusion/rewrites/decoding.py.
    """

    name, arity = "coded", range(2, 5)
    op: Dequantize

    def shape(self, *args: Argument) -> Shape:
        return self.op.shape(*args)
