"""Plans what every family shares: the epilogue's form, and the launches before and after a product."""

from __future__ import annotations

from dataclasses import replace

from tilemm.kernels.epilogue import Epilogue, Input, Role
from tilemm.kernels.kernel import CHUNK_BYTES, Kernel, ceil_div
from tilemm.kernels.passes import PointwiseConfig, RealignConfig
from tilemm.plan.arguments import Packer, TileOrder
from tilemm.plan.launch import Draft, Launch
from tilemm.plan.problem import Problem, Tensor

_LINE_BYTES = 128  # of the caches
_FETCHED_BYTES = 8  # an element, over all inputs: more would crowd the stages out of shared memory


def epilogue_for(problem: Problem, store_width: int = 1, fetch: bool = False) -> Epilogue:
    """`store_width` and `fetch` are what the kernel would like. The layouts decide what it gets."""
    inputs = []
    room = _FETCHED_BYTES if fetch else 0
    for tensor in problem.inputs:
        role = Role.ROW if tensor.column_stride == 0 else Role.COLUMN if tensor.row_stride == 0 else Role.ELEMENT
        if role is Role.ELEMENT and tensor.dtype.size <= room and tensor.has_aligned_rows(problem.n):
            role, room = Role.FETCHED, room - tensor.dtype.size
        inputs.append(Input(tensor.dtype, role, is_position=tensor.buffer is None))
    alignment = min(store_width * problem.result.dtype.size, CHUNK_BYTES)
    wide = problem.n % store_width == 0 and problem.result.has_aligned_rows(problem.n, alignment)
    return Epilogue(problem.formula, tuple(inputs), store_width if wide else 1)


def add_pointwise(draft: Draft, problem: Problem, why: str, partials: Tensor | None = None, slices: int = 0) -> None:
    config, epilogue = PointwiseConfig(), epilogue_for(problem, store_width=4)
    order = TileOrder.covering(problem.batch, problem.m, problem.n, config.tile, band=1)
    packer = Packer().matrix(partials or Tensor(None, problem.result.dtype, 0, (0, 0, 0, 0)))
    arguments = packer.words(problem.m, problem.n, slices).tile_order(order).epilogue(epilogue, problem).finish()
    draft.launches.append(Launch(Kernel(config, epilogue, draft.target.generation), order.count, arguments, why))


def is_k_major(operand: Tensor, rows: int, depth: int) -> bool:
    """Whether to treat k as the operand's contiguous axis."""
    if operand.suits_tma(rows, depth):
        return True
    if operand.transposed().suits_tma(depth, rows):
        return False
    return operand.row_stride == 0 or 0 < abs(operand.column_stride) <= abs(operand.row_stride)


def with_aligned_operands(draft: Draft, problem: Problem) -> Problem:
    """The problem on operands that suit the tensor-core kernels. One that does not is copied first."""
    a, b = (
        _aligned(draft, operand, problem.batch, rows, problem.k)
        for operand, rows in ((problem.a, problem.m), (problem.b, problem.n))
    )
    return replace(problem, operands=(a, b))


def _aligned(draft: Draft, operand: Tensor, batch: tuple[int, int], rows: int, depth: int) -> Tensor:
    k_major = is_k_major(operand, rows, depth)
    source, lines, length = (operand, rows, depth) if k_major else (operand.transposed(), depth, rows)
    if source.suits_tma(lines, length):
        return operand
    size = operand.dtype.size
    unit = (_LINE_BYTES if length * size >= 8 * _LINE_BYTES else CHUNK_BYTES) // size
    pitch = ceil_div(length, unit) * unit
    outer, inner = (count if stride else 1 for count, stride in zip(batch, operand.strides[:2], strict=True))
    strides = (inner * lines * pitch * (outer > 1), lines * pitch * (inner > 1), pitch * (lines > 1), 1)
    copy = draft.reserve(operand.dtype, outer * inner * lines * pitch, strides)

    config = RealignConfig(operand.dtype)
    order = TileOrder.covering((outer, inner), lines, length, config.tile, band=1)
    arguments = Packer().matrix(source).matrix(copy).words(lines, length, 0).tile_order(order).finish()
    why = f"copies a {lines}x{length} operand to a pitch of {pitch}, since its lines are not dense and on 16 bytes"
    draft.launches.append(Launch(Kernel(config, None, draft.target.generation), order.count, arguments, why))
    return copy if k_major else copy.transposed()
