"""Whether `out` shares memory with itself or with an input."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilemm.plan.problem import Layout, tensor_of
from tilemm.program.stages import Stage

_MAX_WORK = 10_000  # the exact answer is NP-hard; beyond this effort, assume an overlap


def overlaps_itself(layout: Layout) -> bool:
    """Two different positions first differ along some axis, and only the difference matters."""
    if 0 in layout.shape:
        return False
    for axis, size in enumerate(layout.shape):
        if size > 1:
            rest = layout._replace(shape=layout.shape[axis + 1 :], strides=layout.strides[axis + 1 :])
            later = layout._replace(shape=(size - 1, *rest.shape), strides=layout.strides[axis:])
            base = 1 << 56
            if _share_memory(base, rest, base + layout.strides[axis] * layout.dtype.size, later):
                return True
    return False


class Hazards:
    """Tells at each call whether writing `out` could change an input before it has been read."""

    def __init__(self, stage: Stage, arrays: Sequence[Layout], out: Layout) -> None:
        self._out = out
        out_start, out_end = out.span
        self._reads: list[tuple[int, int, int, Layout, int | None]] = []
        operands = (stage.product.a, stage.product.b) if stage.product else ()
        for number in {access.array for access in (*operands, *stage.inputs)} - {None}:
            assert number is not None
            layout = arrays[number]
            start, end = layout.span
            in_place = None if any(a.array == number for a in operands) else _in_place_distance(stage, arrays, number, out)
            self._reads.append((number, start - out_end, end - out_start, layout, in_place))

    def __call__(self, addresses: Sequence[int], out_address: int) -> bool:
        for number, low, high, layout, in_place in self._reads:
            distance = out_address - addresses[number]
            if low < distance < high and distance != in_place and _share_memory(addresses[number], layout, out_address, self._out):
                return True
        return False


def _in_place_distance(stage: Stage, arrays: Sequence[Layout], number: int, out: Layout) -> int | None:
    """The distance of `out` from this array at which each element is read only by the thread that writes it."""
    tensors = {tensor_of(access, arrays, stage.shape) for access in stage.inputs if access.array == number}
    strides = tuple(stride * (size > 1) for size, stride in zip(out.shape, out.strides, strict=True))
    tensor = tensors.pop()
    same = not tensors and tensor.strides == strides and tensor.dtype.size == out.dtype.size
    return tensor.offset * tensor.dtype.size if same else None


def _share_memory(address: int, layout: Layout, other_address: int, other: Layout) -> bool:
    try:
        return np.shares_memory(_phantom(address, layout), _phantom(other_address, other), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _phantom(address: int, layout: Layout) -> Any:
    """An array that only NumPy's address arithmetic may see. The memory can be a GPU's."""
    size = layout.dtype.size
    interface = {
        "version": 3, "typestr": f"|V{size}", "data": (address or 1, True),
        "shape": layout.shape, "strides": tuple(stride * size for stride in layout.strides),
    }  # fmt: skip
    return np.asarray(SimpleNamespace(__array_interface__=interface))
