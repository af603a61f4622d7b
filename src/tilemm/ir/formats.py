"""The table of quantised formats. In each, an element is its code's value times the scale of its block."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from tilemm.ir import codes
from tilemm.ir.codes import Code

Block = tuple[int | None, int | None]  # the rows and columns that share a scale. None is all of them.
ROW: Block = (1, None)
TENSOR: Block = (None, None)


@dataclass(frozen=True)
class Format:
    name: str
    code: Code  # with its packing, its NumPy meaning and its CUDA decode
    _: KW_ONLY
    block: Block  # the customary one
    # `quantize` divides a block's amax by this to get its scale.
    span: float
    scale_code: Code | None = None  # with None, scales are floats. With a code, the block is part of the standard.
    has_short_scales: bool = False  # `quantize` rounds them to a 16-bit weight's type, and does not keep float32
    has_signed_scales: bool = False  # `quantize` turns each block so that its amax gets the extra negative code
    has_row_scales: bool = False  # a float32 for each row multiplies that row's scales

    @property
    def takes_zeros(self) -> bool:
        return isinstance(self.code, codes.Integer)


FORMATS = {
    entry.name: entry
    for entry in (
        Format("int8", codes.INT8, block=ROW, span=127),
        Format("int4", codes.INT4, block=(1, 128), span=8, has_short_scales=True, has_signed_scales=True),
        Format("nf4", codes.NF4, block=(1, 64), span=1),
        # The OCP standard rounds the scale down, so amax lands from 4 to 8, and is cut off at 6.
        Format("mxfp4", codes.E2M1, block=(1, 32), span=4, scale_code=codes.E8M0),
        Format("nvfp4", codes.E2M1, block=(1, 16), span=6, scale_code=codes.E4M3, has_row_scales=True),
        Format("float8", codes.E4M3, block=ROW, span=448),
    )
}
