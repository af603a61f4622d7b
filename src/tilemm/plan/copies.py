"""Plans the launches that copy an operand into the workspace, in the form in which a kernel reads it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilemm.fusion.formula import Formula, Output, Reduced, Step
from tilemm.ir.dtypes import BOOL, FLOAT32, DType
from tilemm.kernels.auxiliary.config import RealignConfig, RepackConfig
from tilemm.kernels.auxiliary.params import RealignParams, RepackParams
from tilemm.kernels.common.methods import LINE_BYTES, Form
from tilemm.kernels.common.params import Sizes
from tilemm.kernels.kernel import VECTOR_BYTES, round_up
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import matrix, tile_order
from tilemm.plan.pointwise import add_pointwise
from tilemm.plan.problem import Merging, Problem
from tilemm.plan.tensors import Tensor

_LONG_ROW_BYTES = 8 * LINE_BYTES  # from here on, padding a row to whole cache lines adds an eighth at most
_PURPOSES = {
    Form.SAME: "K-major {}",
    Form.TF32: "values rounded to tf32",
    Form.HALVES: "scaled high and low halves",
    Form.BYTES: "planes of bytes",
}
_AMAX = Formula(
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
_ALONG_ROWS = False, False, False, True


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

    def reserve(self, builder: PlanBuilder, dtype: DType, pitch: int) -> Tensor:
        return builder.reserve_dense(dtype, (*self.batch, self.rows, pitch))


def pitch_for(length: int, dtype: DType) -> int:
    unit = (LINE_BYTES if length * dtype.size >= _LONG_ROW_BYTES else VECTOR_BYTES) // dtype.size
    return round_up(length, unit)


def add_realign(builder: PlanBuilder, lines: Lines) -> Tensor:
    source, batch, count, length = lines
    pitch, config = pitch_for(length, source.dtype), RealignConfig(source.dtype)
    copy = lines.reserve(builder, source.dtype, pitch)
    order = tile_order(batch, count, length, config.tile, band=1)
    params = RealignParams(matrix(source), matrix(copy), Sizes(count, length), order)
    why = f"copies a {count}x{length} operand to a pitch of {pitch}, since its lines are not dense and on 16 bytes"
    builder.add(config, None, order.count, params, why)
    return copy


def plane_length(depth: int, form: Form) -> int:
    """The k of one plane. Those of a split operand are filled up to whole lines."""
    if form is Form.HALVES:
        return 2 * round_up(depth, LINE_BYTES // FLOAT32.size)  # the two halves share their lines
    return round_up(depth, LINE_BYTES) if form is Form.BYTES else depth


def add_repack(builder: PlanBuilder, lines: Lines, form: Form, dtype: DType) -> tuple[Tensor, Tensor | None]:
    """The copy, and for halves the amax of each row."""
    source, batch, count, length = lines
    padded = plane_length(length, form) // (2 if form is Form.HALVES else 1)
    if form in (Form.SAME, Form.TF32):
        padded = pitch = pitch_for(length, dtype)
    else:
        pitch = padded * source.dtype.size // dtype.size
    amax = _add_amax(builder, lines) if form is Form.HALVES else None
    copy = lines.reserve(builder, dtype, pitch)

    config = RepackConfig(source.dtype, dtype, form, source.runs_along_rows)
    dense, extent = (source, length) if config.k_major else (source.transposed(), count)
    config = replace(config, aligned=dense.has_aligned_rows(extent, config.vector_bytes))
    order = tile_order(batch, count, padded, config.tile, band=1)
    params = RepackParams(matrix(source), matrix(copy), matrix(amax), Sizes(count, length), padded, order)
    why = f"copies a {count}x{length} {source.dtype} operand as {_PURPOSES[form].format(dtype)}"
    builder.add(config, None, order.count, params, why)
    return copy, amax


def _add_amax(builder: PlanBuilder, lines: Lines) -> Tensor:
    source, batch, count, length = lines
    amax = lines.reserve(builder, FLOAT32, 1)
    merging = Merging(batch, count, 1, (), (amax,), _AS_REDUCED, (), reduced=_ALONG_ROWS, reductions=(0,))
    problem = Problem(batch, count, length, (source,), (), _AMAX, (), mergings=(merging,))
    with builder.briefly():
        add_pointwise(builder, problem.row_major(), f"finds the amax of each row of a {count}x{length} operand")
    return amax
