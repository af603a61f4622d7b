"""Plans the passes that copy an operand into the workspace, in the form in which a kernel reads it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilemm.fusion.formula import Formula, Output, Reduced, Step
from tilemm.ir.dtypes import BOOL, FLOAT32, DType
from tilemm.kernels.auxiliary.config import RealignConfig, RepackConfig
from tilemm.kernels.common.methods import LINE_BYTES, Form
from tilemm.kernels.kernel import CHUNK_BYTES, Kernel, ceil_div
from tilemm.plan.epilogues import add_pointwise
from tilemm.plan.launch import Draft, Launch
from tilemm.plan.parameters import Packer, TileOrder
from tilemm.plan.problem import Merging, Problem
from tilemm.plan.tensors import Tensor

_PURPOSES = {
    Form.SAME: "K-major {}",
    Form.TF32: "values rounded to tf32",
    Form.HALVES: "scaled high and low halves",
    Form.BYTES: "planes of bytes",
}
_LARGEST_FINITE_SIZE = Formula(
    (
        Step("input", (), FLOAT32),
        Step("abs", (0,), FLOAT32),
        Step("literal", (), FLOAT32, "inf"),
        Step("less", (1, 2), BOOL),
        Step("literal", (), FLOAT32, "0.0"),
        Step("where", (3, 1, 4), FLOAT32),
    ),
    (),
    (Reduced(5, "max"),),
)
_AS_REDUCED = Formula((Step("reduced", (), FLOAT32),), (Output(0, FLOAT32),))


class Lines(NamedTuple):
    """A batch of matrices, whose rows are to be the contiguous lines of the copy."""

    tensor: Tensor
    batch: tuple[int, int]
    rows: int
    length: int

    @staticmethod
    def of(tensor: Tensor, batch: tuple[int, int], rows: int, length: int) -> Lines:
        """What is broadcast over a batch is copied once."""
        return Lines(tensor, tensor.own_batch(batch), rows, length)

    def reserve(self, draft: Draft, dtype: DType, pitch: int) -> Tensor:
        (outer, inner), matrix = self.batch, self.rows * pitch
        strides = (inner * matrix * (outer > 1), matrix * (inner > 1), pitch * (self.rows > 1), int(pitch > 1))
        return draft.reserve(dtype, outer * inner * matrix, strides)


def _pitch(length: int, dtype: DType) -> int:
    unit = (LINE_BYTES if length * dtype.size >= 8 * LINE_BYTES else CHUNK_BYTES) // dtype.size
    return ceil_div(length, unit) * unit


def add_realign(draft: Draft, lines: Lines) -> Tensor:
    source, batch, count, length = lines
    pitch, config = _pitch(length, source.dtype), RealignConfig(source.dtype)
    copy = lines.reserve(draft, source.dtype, pitch)
    order = TileOrder.covering(batch, count, length, config.tile, band=1)
    arguments = Packer().matrix(source).matrix(copy).words(count, length).tile_order(order).finish()
    why = f"copies a {count}x{length} operand to a pitch of {pitch}, since its lines are not dense and on 16 bytes"
    draft.launches.append(Launch(Kernel(config, None, draft.target.generation), order.count, arguments, why))
    return copy


def plane_length(depth: int, form: Form) -> int:
    """The k of one plane. Those of a split operand are filled up to whole lines."""
    if form is Form.HALVES:
        return ceil_div(depth, LINE_BYTES // 4) * LINE_BYTES // 2  # the two halves share their lines
    return ceil_div(depth, LINE_BYTES) * LINE_BYTES if form is Form.BYTES else depth


def add_repack(draft: Draft, lines: Lines, form: Form, dtype: DType) -> tuple[Tensor, Tensor]:
    """The copy, and for halves the peak of each row."""
    source, batch, count, length = lines
    padded = plane_length(length, form) // (1 + (form is Form.HALVES))
    if form in (Form.SAME, Form.TF32):
        padded = pitch = _pitch(length, dtype)
    else:
        pitch = padded * source.dtype.size // dtype.size
    peaks = _add_peaks(draft, lines) if form is Form.HALVES else Tensor(None, FLOAT32, 0, (0, 0, 0, 0))
    copy = lines.reserve(draft, dtype, pitch)

    config = RepackConfig(source.dtype, dtype, form, source.runs_along_rows)
    dense, extent = (source, length) if config.k_major else (source.transposed(), count)
    config = replace(config, aligned=dense.has_aligned_rows(extent, config.vector_bytes))
    order = TileOrder.covering(batch, count, padded, config.tile, band=1)
    packer = Packer().matrix(source).matrix(copy).matrix(peaks).words(count, length).words(padded).tile_order(order)
    why = f"copies a {count}x{length} {source.dtype} operand as {_PURPOSES[form].format(dtype)}"
    draft.launches.append(Launch(Kernel(config, None, draft.target.generation), order.count, packer.finish(), why))
    return copy, peaks


def _add_peaks(draft: Draft, lines: Lines) -> Tensor:
    source, batch, count, length = lines
    peaks = lines.reserve(draft, FLOAT32, 1)
    merging = Merging(batch, count, 1, (), (peaks,), _AS_REDUCED, (), (False, False, False, True), (0,))
    problem = Problem(batch, count, length, (source,), (), _LARGEST_FINITE_SIZE, (), mergings=(merging,))
    with draft.briefly():
        add_pointwise(draft, problem.row_major(), f"finds the peak of each row of a {count}x{length} operand")
    return peaks
