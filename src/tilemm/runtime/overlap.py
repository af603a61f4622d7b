"""Whether `out` shares memory with itself or with an input."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilemm.fusion.chain import Chain
from tilemm.plan.folding import places_of, tensor_of
from tilemm.plan.tensors import Layout

_MAX_WORK = 10_000  # the exact answer is NP-hard; beyond this effort, assume an overlap
_ANYWHERE = 1 << 56  # an address from which no negative stride reaches 0


def overlaps_itself(layout: Layout) -> bool:
    """Two different positions first differ along some axis, and only the difference matters."""
    if 0 in layout.shape:
        return False
    for axis, size in enumerate(layout.shape):
        if size > 1:
            rest = layout._replace(shape=layout.shape[axis + 1 :], strides=layout.strides[axis + 1 :])
            later = layout._replace(shape=(size - 1, *rest.shape), strides=layout.strides[axis:])
            if _share_memory(_ANYWHERE, rest, _ANYWHERE + layout.strides[axis] * layout.dtype.size, later):
                return True
    return False


def any_overlap(addresses: Sequence[int], layouts: Sequence[Layout]) -> bool:
    """Whether any two of these arrays overlap."""
    pairs = itertools.combinations(zip(addresses, layouts, strict=True), 2)
    return any(_share_memory(*first, *second) for first, second in pairs)


class Hazards:
    """Tells at each call whether writing an `out` could change an input before it has been read."""

    def __init__(self, chain: Chain, layouts: Sequence[Layout]) -> None:
        self._layouts = layouts
        # An array and an out, the distances between which their spans meet, and the one at which that is harmless.
        self._pairs: list[tuple[int, int, int, int, int | None]] = []
        used = {access.buffer for fusion in chain.fusions for access in fusion.accesses}
        for array, out in itertools.product(range(chain.arrays), range(chain.arrays, len(layouts))):
            if array in used:
                (start, end), (out_start, out_end) = layouts[array].span, layouts[out].span
                in_place = _in_place_distance(chain, layouts, array, out)
                self._pairs.append((array, out, start - out_end, end - out_start, in_place))

    def __call__(self, addresses: Sequence[int]) -> bool:
        layouts = self._layouts
        for array, out, low, high, in_place in self._pairs:
            distance = addresses[out] - addresses[array]
            could_meet = low < distance < high and distance != in_place
            if could_meet and _share_memory(addresses[array], layouts[array], addresses[out], layouts[out]):
                return True
        return False


def _in_place_distance(chain: Chain, layouts: Sequence[Layout], array: int, out: int) -> int | None:
    """The distance of `out` from the array at which each element is read only by the thread that then writes it."""
    fusion = chain.fusions[-1]
    if chain.squares or len(fusion.maths.outputs) != 1 or fusion.finishes or fusion.maths.outputs[0].buffer != out:
        return None
    reads = [access for access in fusion.accesses if access.buffer == array]
    written_earlier = any(access.buffer == out for earlier in chain.fusions[:-1] for access in earlier.accesses)
    # The launch before may be joined with it: see fusion/whole_rows.py.
    reads += [x for earlier in chain.fusions[-2:-1] if earlier.finishes for x in earlier.accesses if x.buffer == array]
    if len(reads) != 1 or reads[0] not in fusion.maths.inputs or reads[0].indexed is not None or written_earlier:
        return None
    read, write = (tensor_of(access, places_of(layouts), fusion.shape) for access in (reads[0], *fusion.maths.outputs))
    same = read.strides == write.strides and read.dtype.size == write.dtype.size
    return (read.offset - write.offset) * read.dtype.size if same else None


def _share_memory(address: int, layout: Layout, other_address: int, other: Layout) -> bool:
    try:
        return np.shares_memory(_phantom(address, layout), _phantom(other_address, other), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _phantom(address: int, layout: Layout) -> Any:
    """An array that only NumPy's address arithmetic may see. The memory can be a GPU's."""
    interface = {
        "version": 3, "typestr": f"|V{layout.dtype.size}", "data": (address or 1, True),
        "shape": layout.shape, "strides": layout.byte_strides,
    }  # fmt: skip
    return np.asarray(SimpleNamespace(__array_interface__=interface))
