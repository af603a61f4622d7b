"""What every backend provides."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tilemm.plan.options import Options
from tilemm.plan.problem import Layout
from tilemm.program.stages import Stage


class Executable(Protocol):
    """A stage, made ready for one set of layouts."""

    workspace_bytes: int  # what the caller must allocate for each run

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        """`addresses` are the arrays', the result's and the workspace's. `scalars` are NumPy scalars."""


class Backend(Protocol):
    def prepare(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> Executable: ...

    def explain(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> str: ...


def host_view(address: int, layout: Layout) -> NDArray[Any]:
    """A NumPy array over memory that someone else keeps alive."""
    start, end = layout.span
    memory = (ctypes.c_char * (end - start)).from_address(address + start) if end else bytearray()
    strides = [stride * layout.dtype.size * bool(end) for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype.numpy, memory, -start, strides)
