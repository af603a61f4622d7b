"""A problem's tensors as NumPy arrays, and its positions in blocks for BLAS and in parts for the maths after it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.backends.base import host_view
from tilemm.plan.tensors import Layout, Tensor

PART_ELEMENTS = 1 << 16  # so that the temporaries stay in cache
Block = tuple[slice, ...]


def whole(sizes: Sequence[int]) -> Block:
    return tuple(slice(0, size) for size in sizes)


def blocks_of(block: Block, steps: Sequence[int]) -> Iterator[Block]:
    cuts = [
        [slice(start, min(start + step, cut.stop)) for start in range(cut.start, cut.stop, step)]
        for cut, step in zip(block, steps, strict=True)
    ]
    return itertools.product(*cuts)


def parts_of(block: Block) -> Iterator[Block]:
    steps, room = [], PART_ELEMENTS
    for cut in reversed(block):
        steps.append(min(cut.stop - cut.start, room))
        room = max(1, room // steps[-1])
    return blocks_of(block, steps[::-1])


def view_of(tensor: Tensor, shape: tuple[int, ...], addresses: Sequence[int]) -> NDArray[Any]:
    if tensor.buffer is None:
        return np.broadcast_to(np.int64(0), shape)
    start = addresses[tensor.buffer] + tensor.offset * tensor.dtype.size
    more = tensor.indexed or ()
    return host_view(start, Layout((*shape, *more[:1]), (*tensor.strides, *more[1:]), tensor.dtype))


def first_of(tensor: Tensor, addresses: Sequence[int]) -> Any:
    """At a problem's first position: one element, or all of an indexed axis."""
    return view_of(tensor, (1, 1, 1, 1), addresses)[0, 0, 0, 0]
