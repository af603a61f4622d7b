"""The table of primitives: every kind of node, with its attributes and its rules. rules.py describes the rules.

fusion/lowering.py has the one thing that is not here: how each becomes part of a kernel.
"""

from tilemm.ir.primitives.elementwise import (
    Broadcast,
    Convert,
    CustomGradient,
    Detach,
    Elementwise,
    Guessed,
    Pointwise,
    Position,
    Upstream,
)
from tilemm.ir.primitives.gathers import Scatter, Take
from tilemm.ir.primitives.groups import Gathering, Grouped, GroupedGram, GroupedMatmul
from tilemm.ir.primitives.inputs import Array, Input, Literal, Number, Size, Zeros
from tilemm.ir.primitives.places import Assemble, Index, Reshape, Transpose
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.primitives.ranks import Top
from tilemm.ir.primitives.routing import Combine, Dispatch, OneExpert, Sorted
from tilemm.ir.primitives.sums import PRECISIONS, Gram, Matmul, Product, ProductSum, Reduce, Symmetric
from tilemm.ir.primitives.table import PRIMITIVES

__all__ = [
    "PRECISIONS",
    "PRIMITIVES",
    "Array",
    "Assemble",
    "Broadcast",
    "Combine",
    "Convert",
    "CustomGradient",
    "Dequantize",
    "Detach",
    "Dispatch",
    "Elementwise",
    "Gathering",
    "Gram",
    "Grouped",
    "GroupedGram",
    "GroupedMatmul",
    "Guessed",
    "Index",
    "Input",
    "Literal",
    "Matmul",
    "Number",
    "OneExpert",
    "Pointwise",
    "Position",
    "Product",
    "ProductSum",
    "Reduce",
    "Reshape",
    "Scatter",
    "Size",
    "Sorted",
    "Symmetric",
    "Take",
    "Top",
    "Transpose",
    "Upstream",
    "Zeros",
]
