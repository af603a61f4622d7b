"""Configs of the kernels that run before or after a product."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from tilemm.ir.dtypes import DType, Kind
from tilemm.kernels.common.codings import CodingForm
from tilemm.kernels.common.methods import Form
from tilemm.kernels.kernel import VECTOR_BYTES, WARP_SIZE, KernelConfig, Part
from tilemm.kernels.structs import Constant


@dataclass(frozen=True)
class PointwiseConfig(KernelConfig):
    family = "pointwise"
    header = "auxiliary/pointwise.cuh"
    struct = "Pointwise"
    warps = 4

    warp_rows: int

    @property
    def part(self) -> Part:
        return Part(self.warp_rows, 4 * WARP_SIZE)  # a thread takes a run of 4 columns

    @property
    def tile(self) -> tuple[int, int]:
        return self.warps * self.warp_rows, self.part.columns

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    def constants(self) -> dict[str, Constant]:
        return {"warp_rows": self.warp_rows, "patch_rows": min(4, self.warp_rows)}


@dataclass(frozen=True)
class RowwiseConfig(KernelConfig):
    family = "rowwise"
    header = "auxiliary/rowwise.cuh"
    struct = "Rowwise"
    warps, thread_rows, columns, most_input_registers = 4, 4, 1024, 16

    @property
    def part(self) -> Part:
        return Part(self.thread_rows * WARP_SIZE, self.columns)

    @property
    def tile(self) -> tuple[int, int]:
        return self.warps * self.part.rows, self.columns

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    @property
    def shared_bytes(self) -> int:
        return self.threads * self.most_input_registers * 8  # padding can double a column's bytes

    def constants(self) -> dict[str, Constant]:
        return {"thread_rows": self.thread_rows, "columns": self.columns, "shared_bytes": self.shared_bytes}


@dataclass(frozen=True)
class ScatterConfig(PointwiseConfig):
    family = "scatter"
    header = "auxiliary/scatter.cuh"
    struct = "Scatter"
    warps = 8

    index: DType
    element: DType

    @property
    def tile(self) -> tuple[int, int]:
        return self.warp_rows, self.warps * self.part.columns

    @property
    def shared_bytes(self) -> int:
        return 4 * self.threads

    def constants(self) -> dict[str, Constant]:
        return super().constants() | {"warps": self.warps, "RowIndex": self.index, "Element": self.element}


@dataclass(frozen=True)
class SortConfig(KernelConfig):
    family = "sort"
    header = "auxiliary/sort.cuh"
    struct = "Sort"

    ids: DType

    @property
    def threads(self) -> int:
        return 256

    @property
    def shared_bytes(self) -> int:
        return 4 * (2 * self.threads + self.threads // WARP_SIZE)

    def constants(self) -> dict[str, Constant]:
        return {"Id": self.ids, "shared_bytes": self.shared_bytes}


@dataclass(frozen=True)
class SelectConfig(KernelConfig):
    family = "select"
    header = "auxiliary/select.cuh"
    struct = "Select"

    dtype: DType
    width: int  # the neighbours in one load

    @property
    def threads(self) -> int:
        return WARP_SIZE

    @property
    def candidate_bytes(self) -> int:
        return 2 * max(4, self.dtype.size)

    def constants(self) -> dict[str, Constant]:
        kinds = {"is_float": self.dtype.kind is Kind.FLOAT, "is_signed": self.dtype.numpy.kind == "i"}
        return {"T": self.dtype, "width": self.width, **kinds}


@dataclass(frozen=True)
class FinishConfig(KernelConfig):
    family = "finish"
    header = "auxiliary/finish.cuh"
    struct = "Finish"

    @property
    def threads(self) -> int:
        return 256

    def constants(self) -> dict[str, Constant]:
        return {}


@dataclass(frozen=True)
class RealignConfig(KernelConfig):
    family = "realign"
    header = "auxiliary/realign.cuh"
    struct = "Realign"

    dtype: DType

    @property
    def tile(self) -> tuple[int, int]:
        return 32, WARP_SIZE * VECTOR_BYTES // self.dtype.size

    @property
    def threads(self) -> int:
        return 256

    def constants(self) -> dict[str, Constant]:
        return {"Element": self.dtype, "block_m": self.tile[0], "block_n": self.tile[1]}


@dataclass(frozen=True)
class ExpandConfig(KernelConfig):
    family = "expand"
    header = "auxiliary/expand.cuh"
    struct = "Expand"
    tile = 32, 8 * WARP_SIZE

    dtype: DType
    coding: CodingForm

    @property
    def threads(self) -> int:
        return 256

    def constants(self) -> dict[str, Constant]:
        sizes = {"block_m": self.tile[0], "block_n": self.tile[1]}
        return {"Element": self.dtype, "CodingA": self.coding, "has_levels": self.coding.code.bits == 4, **sizes}


class Along(Enum):
    """The axis along which an operand is in whole, aligned vectors."""

    K = auto()
    ROWS = auto()
    NEITHER = auto()


@dataclass(frozen=True)
class RepackConfig(KernelConfig):
    family = "repack"
    header = "auxiliary/repack.cuh"
    struct = "Repack"

    source: DType
    copy: DType
    form: Form
    k_major: bool  # the source
    aligned: bool = False

    @property
    def patch(self) -> tuple[int, int]:
        return min(4, VECTOR_BYTES // self.source.size), VECTOR_BYTES // self.copy.size

    @property
    def vector_bytes(self) -> int:
        """The alignment that its wide loads need."""
        rows, depth = self.patch
        return min(VECTOR_BYTES, (depth if self.k_major else rows) * self.source.size)

    @property
    def threads_along_k(self) -> int:
        return 8 if self.k_major else 4

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads // self.threads_along_k * self.patch[0], self.threads_along_k * self.patch[1]

    @property
    def threads(self) -> int:
        return 128

    def constants(self) -> dict[str, Constant]:
        along = Along.NEITHER if not self.aligned else Along.K if self.k_major else Along.ROWS
        return {
            "From": self.source,
            "To": self.copy,
            "form": self.form,
            "along": along,
            "patch_rows": self.patch[0],
            "threads_along_k": self.threads_along_k,
        }
