"""Plans what every kernel has after its main loop: the epilogue's form, and the partials and launches of reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import UINT8
from tilemm.kernels.auxiliary.config import FinishConfig, PointwiseConfig
from tilemm.kernels.auxiliary.params import FinishParams, PointwiseParams
from tilemm.kernels.common.params import Batch, Mirror, Scalar, ScalarSlot, Sizes
from tilemm.kernels.epilogue.description import Epilogue, Input, Reducer, Role
from tilemm.kernels.epilogue.params import Generated, Partials, Reduction
from tilemm.kernels.kernel import VECTOR_BYTES, WARP_SIZE, Part, ceil_div
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import address_of, epilogue_input, matrix, tile_order
from tilemm.plan.problem import Elementwise, Merging, Problem
from tilemm.plan.tensors import RUN, Tensor

_FETCHED_BYTES = 8  # an element, over all inputs: more would crowd the stages out of shared memory
_PARTS_A_HELPER = 8  # as many as it loads at once
# The rows that a warp of the pointwise kernel takes. Many make few partials of a reduction down columns. A few keep
# more loads in flight, where the maths is so light that memory sets the pace.
_ROWS_WHEN_REDUCING_DOWN, _ROWS_WHEN_LIGHT, _LIGHT_COST = 16, 4, 32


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
    return Epilogue(problem.formula, tuple(inputs), widths, _reducers(problem), mirrors=problem.mirrors)


def _rows_come_in_runs(table: Tensor, columns: int) -> bool:
    """Of a gather that takes whole rows."""
    assert table.indexed
    rows = table._replace(strides=(*table.strides[:2], table.indexed[1], table.column_stride))
    return table.indexed[0] > 0 and columns % RUN == 0 and rows.has_aligned_runs(columns)


def _reducers(problem: Problem) -> tuple[Reducer, ...]:
    steps = problem.formula.steps
    in_tile = {number: merging.reduced[2:] for merging in problem.mergings for number in merging.reductions}
    return tuple(
        Reducer(kind, steps[step].dtype.compute, *in_tile[number])
        for number, (step, kind) in enumerate(problem.formula.reductions)
    )


def _partial_counts(problem: Problem, part: Part) -> tuple[int, ...]:
    return (*problem.batch, ceil_div(problem.m, part.rows) * part.warps, ceil_div(problem.n, part.columns))


def _parts(problem: Problem, merging: Merging, part: Part) -> int:
    return math.prod(n for n, reduced in zip(_partial_counts(problem, part), merging.reduced, strict=True) if reduced)


def partial_bytes(problem: Problem, epilogue: Epilogue, part: Part) -> int:
    return sum(
        _parts(problem, merging, part) * math.prod(merging.sizes) * epilogue.reductions[number].state_bytes
        for merging in problem.mergings
        for number in merging.reductions
    )


def reserve_partials(builder: PlanBuilder, problem: Problem, part: Part) -> list[States]:
    """For each reduction, its states as [part][element of the reduced result]."""
    found, reducers, counts = {}, _reducers(problem), _partial_counts(problem, part)
    for merging in problem.mergings:
        strides, states = [0] * 4, 1
        for axis in sorted(range(4), key=lambda axis: (merging.reduced[axis], -axis)):
            size = counts[axis] if merging.reduced[axis] else problem.sizes[axis]
            strides[axis], states = states * (size > 1), states * size
        for number in merging.reductions:
            memory = builder.reserve(UINT8, states * reducers[number].state_bytes, tuple(strides))
            found[number] = States(memory, merging.reduced)
    return [found[number] for number in sorted(found)]


def add_finishes(builder: PlanBuilder, problem: Problem, part: Part, partials: list[States]) -> None:
    config, reducers = FinishConfig(), _reducers(problem)
    for merging in problem.mergings:
        parts, elements = _parts(problem, merging, part), math.prod(merging.sizes)
        # Helpers shorten the walk over the parts, but a block should still read whole sectors of each.
        helpers = min(WARP_SIZE, _power_of_two_up_to(max(1, parts // _PARTS_A_HELPER)))
        if elements < _PARTS_A_HELPER and not builder.batch_invariant:
            helpers = min(config.threads, _power_of_two_up_to(parts))
        width = config.threads // helpers

        plain = epilogue_for(merging)
        merged = tuple(Reducer(*reducers[number][:2]) for number in merging.reductions)
        epilogue = Epilogue(plain.formula, plain.inputs, plain.store_widths, partials=merged)
        own = epilogue_params(epilogue, merging, [partials[number] for number in merging.reductions])
        params = FinishParams(parts, elements, width, merging.batch[1], Sizes(merging.m, merging.n), own)
        why = f"merges {parts} partials of {' and '.join(r.kind for r in merged)} for each of {elements} elements"
        builder.add(config, epilogue, ceil_div(elements, width), params, why, config.threads * epilogue.state_bytes)


def _power_of_two_up_to(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def add_pointwise(
    builder: PlanBuilder, problem: Problem, why: str, partial_sums: Tensor | None = None, splits: int = 0
) -> None:
    """The epilogue alone. With `partial_sums`, its product is the sum of that many splits of K."""
    epilogue = epilogue_for(problem, RUN)
    if partial_sums:
        config = PointwiseConfig(warp_rows=1)
    elif any(reducer.down for reducer in epilogue.reductions):
        config = PointwiseConfig(_ROWS_WHEN_REDUCING_DOWN)
    else:
        config = PointwiseConfig(_ROWS_WHEN_LIGHT if epilogue.cost < _LIGHT_COST else 1)
    order = tile_order(problem.batch, problem.m, problem.n, config.tile, band=1)
    partials = reserve_partials(builder, problem, config.part)
    own = epilogue_params(epilogue, problem, partials)
    params = PointwiseParams(matrix(partial_sums), splits, Sizes(problem.m, problem.n), order, own)
    builder.add(config, epilogue, order.count, params, why)
    add_finishes(builder, problem, config.part, partials)
