"""A quantised operand on the CPU, which is decoded a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.fusion.codings import part_blocks
from tilemm.ir.rounding import convert
from tilemm.kernels.kernel import ceil_div
from tilemm.plan.codings import code_bytes, coding_of
from tilemm.plan.tensors import Tensor

Array = NDArray[Any]


class CpuCoded:
    """Stands for the array of its elements, with two batch axes, where slices of the first three select from it."""

    def __init__(self, operand: Tensor, shape: tuple[int, ...], view: Callable[[Tensor, tuple[int, ...]], Array]):
        *leading, depth = shape
        self._coding = coding = coding_of(operand)
        self._codes = view(operand, (*leading, code_bytes(operand, depth)))
        self._parts = [
            (view(part, (*leading, ceil_div(depth, length or depth))), height)
            for part, (height, length) in zip(coding.parts, part_blocks(coding.op).values(), strict=True)
        ]
        steps = zip(np.ogrid[tuple(map(slice, leading))], coding.rows.strides, strict=False)
        self._rows = np.broadcast_to(coding.rows.offset + sum(at * step for at, step in steps if step), leading)

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        """What repeats along a batch axis is decoded once."""
        arrays = [array[key] for array in (self._codes, self._rows, *(part for part, _ in self._parts))]
        once = tuple(slice(None if any(array.strides[axis] for array in arrays) else 1) for axis in (0, 1))
        codes, rows, *parts = (array[once] for array in arrays)
        for number, (part, (_, height)) in enumerate(zip(parts, self._parts, strict=True)):
            if part.ndim > 4:
                parts[number] = np.take_along_axis(part, rows[..., None, None] // height, -1)[..., 0]
        op = self._coding.op
        values = convert(replace(op, block=(1, op.block[1])).numpy(codes, *parts), self._coding.dtype)
        return np.broadcast_to(values, (*arrays[0].shape[:2], *values.shape[2:]))
