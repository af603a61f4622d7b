"""What every backend provides."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tilemm.fusion.chain import Chain
from tilemm.options import Options
from tilemm.plan.tensors import Layout


class Executable(Protocol):
    """A chain, made ready for one set of layouts."""

    workspace_bytes: int  # what the caller must allocate for each run

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        """`addresses` are the arrays', the results' and the workspace's. `scalars` are NumPy scalars."""


class Backend(Protocol):
    """`layouts` are the arrays' and the results'."""

    def prepare(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> Executable: ...

    def explain(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> str: ...


def blank_view(layout: Layout) -> NDArray[Any]:
    """For planning only: a NumPy array with this layout, and no memory behind it."""
    bits = np.empty(16, f"V{layout.dtype.size}")  # as_strided goes by a type's code, and cannot read e5m2's
    return np.lib.stride_tricks.as_strided(bits, layout.shape, layout.byte_strides).view(layout.dtype.numpy)


def host_view(address: int, layout: Layout) -> NDArray[Any]:
    """A NumPy array over memory that someone else keeps alive."""
    start, end = layout.span
    memory: Any = (ctypes.c_char * (end - start)).from_address(address + start) if end else bytearray()
    strides = [stride if end else 0 for stride in layout.byte_strides]
    return np.ndarray(layout.shape, layout.dtype.numpy, memory, -start, strides)
