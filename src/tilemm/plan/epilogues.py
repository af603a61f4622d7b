"""Plans what every kernel has after its main loop: how the epilogue reads and stores its arrays, and its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.kernels.common.params import Batch, Mirror, Scalar, ScalarSlot
from tilemm.kernels.epilogue.description import Epilogue, Input, Reducer, Role
from tilemm.kernels.epilogue.params import Generated, Partials, Reduction
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.plan.parameters import address_of, epilogue_input, matrix
from tilemm.plan.problem import Elementwise, Problem
from tilemm.plan.tensors import RUN, Tensor

_FETCHED_BYTES = 8  # an element, over all inputs: more would crowd the stages out of shared memory


class States(NamedTuple):
    """One reduction's partials in the workspace."""

    tensor: Tensor  # its offset counts bytes, and its strides count states
    reduced: tuple[bool, ...]


def epilogue_params(
    epilogue: Epilogue, problem: Elementwise, states: Sequence[States] = (), square: int = 0
) -> Generated:
    """`states` are those that it writes, or for a finishing kernel merges. For `square`, see triangles.py."""
    own = len(problem.results) - epilogue.mirrors
    written, merged = (states, ()) if epilogue.reductions else ((), states)
    return epilogue.params(
        result=[*map(matrix, problem.results[:own]), *(Mirror(matrix(x), square) for x in problem.results[own:])],
        input=list(map(epilogue_input, problem.inputs)),
        reduction=[Reduction(matrix(tensor), Batch(*reduced[:2])) for tensor, reduced in written],
        partials=[Partials(address_of(tensor)) for tensor, _ in merged],
        scalar=[Scalar(ScalarSlot(*slot)) for slot in zip(problem.scalars, epilogue.scalars, strict=True)],
    )


def epilogue_for(problem: Elementwise, width: int = 1, fetch: bool = False) -> Epilogue:
    """`width` is the neighbours that a thread holds. The layouts decide whether they can move together."""

    def comes_in_runs(tensor: Tensor, length: int, overruns: bool = False) -> bool:
        aligned = tensor.has_aligned_runs(problem.n, length)
        return tensor.buffer is not None and not tensor.indexed and (problem.n % length == 0 or overruns) and aligned

    def is_read_in_runs(tensor: Tensor, role: Role) -> bool:
        if tensor.indexed:
            return role is Role.COLUMN and _rows_come_in_runs(tensor, problem.n)
        return role is Role.ELEMENT and comes_in_runs(tensor, RUN, tensor.has_room_after)

    if isinstance(problem, Problem) and problem.ragged is Ragged.COLUMNS:  # a tile starts on any column
        width, fetch = 1, False
    inputs, has_whole_rows = [], bool(problem.formula.row_reductions)
    room = _FETCHED_BYTES if fetch and not has_whole_rows else 0  # a fetched panel can be read only once
    for tensor in problem.inputs:
        role = Role.ROW if tensor.column_stride == 0 else Role.COLUMN if tensor.row_stride == 0 else Role.ELEMENT
        size = tensor.dtype.size
        fetchable = role is Role.ELEMENT and size <= room and comes_in_runs(tensor, VECTOR_BYTES // size)
        if fetchable and tensor.suits_tma(problem.m, problem.n):
            role, room = Role.FETCHED, room - size
        elif width == RUN and is_read_in_runs(tensor, role):
            role = Role.IN_RUNS
        inputs.append(Input(tensor.dtype, role, tensor.buffer is None, bool(tensor.indexed)))
    widths = tuple(width if comes_in_runs(result, width) else 1 for result in problem.results)
    if has_whole_rows:
        widths = tuple(own if result.column_stride else 0 for own, result in zip(widths, problem.results, strict=True))
    if not isinstance(problem, Problem):
        return Epilogue(problem.formula, tuple(inputs), widths)
    return Epilogue(problem.formula, tuple(inputs), widths, reducers_of(problem), mirrors=problem.mirrors)


def _rows_come_in_runs(table: Tensor, columns: int) -> bool:
    """Of a gather that takes whole rows."""
    assert table.indexed
    rows = table._replace(strides=(*table.strides[:2], table.indexed[1], table.column_stride))
    return table.indexed[0] > 0 and columns % RUN == 0 and rows.has_aligned_runs(columns)


def reducers_of(problem: Problem) -> tuple[Reducer, ...]:
    steps = problem.formula.steps
    in_tile = {number: merging.reduced[2:] for merging in problem.mergings for number in merging.reductions}
    return tuple(
        Reducer(kind, steps[step].dtype.compute, *in_tile[number])
        for number, (step, kind) in enumerate(problem.formula.reductions)
    )
