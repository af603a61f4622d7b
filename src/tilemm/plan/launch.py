"""Plans and their launches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilemm.errors import OptionError, counted
from tilemm.ir.dtypes import DType
from tilemm.ir.shapes import Shape
from tilemm.kernels.epilogue.description import Epilogue
from tilemm.kernels.kernel import Kernel, KernelConfig, round_up
from tilemm.kernels.structs import Struct
from tilemm.options import Config
from tilemm.plan.folding import WORKSPACE_ALIGNMENT
from tilemm.plan.parameters import Parameters, pack
from tilemm.plan.problem import Problem
from tilemm.plan.target import Target
from tilemm.plan.tensors import Layout, Tensor


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    parameters: Parameters
    description: str
    shared_bytes: int = 0
    cluster: int = 1
    overlaps_previous: bool = False
    starts_early: bool = True  # its blocks take their SMs, and set up, while the launch before still runs

    def __str__(self) -> str:
        grid = f"{self.blocks} blocks of {self.kernel.config.threads} threads"
        if self.cluster > 1:
            grid += f" in clusters of {self.cluster}"
        return f"{self.kernel.config.family}: {self.description}\n   {grid}, {self.shared_bytes} bytes of shared memory"


@dataclass(frozen=True)
class Plan:
    target: Target
    launches: tuple[Launch, ...]
    workspace_bytes: int

    def source(self) -> str:
        kernels = dict.fromkeys(launch.kernel for launch in self.launches)
        return "\n".join(f"// ======== {k.name}: a translation unit of its own\n{k.source()}" for k in kernels)

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{counted(len(self.launches), 'launch', 'launches')} on {self.target.name} ({self.target.arch}), "
                f"with {self.workspace_bytes} bytes of workspace",
                *(f"{number}. {launch}" for number, launch in enumerate(self.launches, start=1)),
            ]
        )


@dataclass
class PlanBuilder:
    """A plan while it is being made."""

    target: Target
    workspace_buffer: int
    batch_invariant: bool = False
    launches: list[Launch] = field(default_factory=list)
    overlapping: list[Problem] = field(default_factory=list)  # those of the latest launches that run together
    overlapping_end: int = 0  # the count of launches after the last of them
    following: Problem | None = None  # the one after the problem that is being added
    _reserved: int = 0
    _peak: int = 0

    def add(
        self,
        config: KernelConfig,
        epilogue: Epilogue | None,
        blocks: int,
        params: Struct,
        description: str,
        shared_bytes: int = 0,
    ) -> None:
        """A launch with no clusters, which waits for the one before it."""
        kernel = Kernel(config, epilogue, self.target.generation)
        self.launches.append(Launch(kernel, blocks, pack(params), description, shared_bytes))

    def reserve(self, dtype: DType, elements: int, strides: tuple[int, ...]) -> Tensor:
        offset = self._reserved
        self._reserved += round_up(elements * dtype.size, WORKSPACE_ALIGNMENT)
        self._peak = max(self._peak, self._reserved)
        return Tensor(self.workspace_buffer, dtype, offset // dtype.size, strides)

    def reserve_dense(self, dtype: DType, shape: Shape) -> Tensor:
        dense = zip(shape, Layout.contiguous(shape, dtype).strides, strict=True)
        return self.reserve(dtype, math.prod(shape), tuple(stride if size > 1 else 0 for size, stride in dense))

    def release_workspace(self, keep: int) -> None:
        """Later launches run after the earlier ones have ended, so they can reuse all but the first `keep` bytes."""
        self._reserved, self._peak = keep, max(self._peak, keep)

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """What is reserved inside is needed only by the launches that are added inside."""
        before = self._reserved
        yield
        self.release_workspace(before)

    def finish(self) -> Plan:
        return Plan(self.target, tuple(self.launches), self._peak)


def refusal(config: Config, family: str, target: Target, limit: str) -> OptionError:
    pinned = "".join(f", {name}={value}" for name, value in (("tile", config.tile), ("stages", config.stages)) if value)
    return OptionError(
        f"kernel={family!r}{pinned} cannot run on {target.name} ({target.arch}): {limit}. "
        "Change it, or use kernel='auto' and leave the choice to the planner."
    )


def shared_memory_limit(needed: int, target: Target) -> str | None:
    if needed > target.shared_bytes:
        return f"it needs {needed} bytes of shared memory, and the limit is {target.shared_bytes}"
    return None
