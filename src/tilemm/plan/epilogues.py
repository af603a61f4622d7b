"""Plans what every kernel has after its sums: the epilogue's form, and the partials and launches of reductions."""

from __future__ import annotations

import math

from tilemm.ir.dtypes import UINT8
from tilemm.kernels.auxiliary.config import FinishConfig, PointwiseConfig
from tilemm.kernels.epilogue.generator import Epilogue, Input, Reducer, Role
from tilemm.kernels.kernel import CHUNK_BYTES, WARP_SIZE, Kernel, Part, ceil_div
from tilemm.plan.launch import Draft, Launch
from tilemm.plan.parameters import Packer, Partials, TileOrder
from tilemm.plan.problem import Elementwise, Merging, Problem
from tilemm.plan.tensors import Tensor

_FETCHED_BYTES = 8  # an element, over all inputs: more would crowd the stages out of shared memory
_RUN = 4
_PARTS_A_HELPER = 8


def epilogue_for(problem: Elementwise, width: int = 1, fetch: bool = False) -> Epilogue:
    """`width` is the neighbours that a thread holds. The layouts decide whether they can move together."""

    def comes_in_runs(tensor: Tensor, length: int) -> bool:
        aligned = tensor.has_aligned_rows(problem.n, min(length * tensor.dtype.size, CHUNK_BYTES))
        return tensor.buffer is not None and problem.n % length == 0 and aligned

    inputs = []
    room = _FETCHED_BYTES if fetch else 0
    for tensor in problem.inputs:
        role = Role.ROW if tensor.column_stride == 0 else Role.COLUMN if tensor.row_stride == 0 else Role.ELEMENT
        size = tensor.dtype.size
        if role is Role.ELEMENT and size <= room and comes_in_runs(tensor, CHUNK_BYTES // size):
            role, room = Role.FETCHED, room - size
        elif role is Role.ELEMENT and width == _RUN and comes_in_runs(tensor, _RUN):
            role = Role.IN_RUNS
        inputs.append(Input(tensor.dtype, role, is_position=tensor.buffer is None))
    widths = tuple(width if comes_in_runs(result, width) else 1 for result in problem.results)
    reducers = _reducers(problem) if isinstance(problem, Problem) else ()
    return Epilogue(problem.formula, tuple(inputs), widths, reducers)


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


def reserve_partials(draft: Draft, problem: Problem, part: Part) -> list[Partials]:
    """For each reduction, its states as [part][element of the reduced result]."""
    found, reducers, counts = {}, _reducers(problem), _partial_counts(problem, part)
    for merging in problem.mergings:
        strides, states = [0] * 4, 1
        for axis in sorted(range(4), key=lambda axis: (merging.reduced[axis], -axis)):
            strides[axis] = states
            states *= counts[axis] if merging.reduced[axis] else problem.sizes[axis]
        for number in merging.reductions:
            memory = draft.reserve(UINT8, states * reducers[number].state_bytes, tuple(strides))
            found[number] = Partials(memory, merging.reduced)
    return [found[number] for number in sorted(found)]


def add_finishes(draft: Draft, problem: Problem, part: Part, partials: list[Partials]) -> None:
    config, reducers = FinishConfig(), _reducers(problem)
    for merging in problem.mergings:
        parts, elements = _parts(problem, merging, part), math.prod(merging.sizes)
        # Helpers shorten the walk over the parts, but a block should still read whole sectors of each.
        helpers = min(WARP_SIZE, _power_of_two_up_to(max(1, parts // _PARTS_A_HELPER)))
        if elements < _PARTS_A_HELPER and not draft.batch_invariant:
            helpers = min(config.threads, _power_of_two_up_to(parts))
        width = config.threads // helpers

        plain = epilogue_for(merging)
        merged = tuple(Reducer(*reducers[number][:2]) for number in merging.reductions)
        epilogue = Epilogue(plain.formula, plain.inputs, plain.store_widths, partials=merged)
        packer = Packer().long_words(parts, elements).words(width, merging.batch[1], merging.m, merging.n)
        arguments = packer.epilogue(epilogue, merging, [partials[number] for number in merging.reductions]).finish()
        why = f"merges {parts} partials of {' and '.join(r.kind for r in merged)} for each of {elements} elements"
        kernel = Kernel(config, epilogue, draft.target.generation)
        shared_bytes = config.threads * epilogue.state_bytes
        draft.launches.append(Launch(kernel, ceil_div(elements, width), arguments, why, shared_bytes))


def _power_of_two_up_to(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def add_pointwise(draft: Draft, problem: Problem, why: str, sums: Tensor | None = None, slices: int = 0) -> None:
    """The epilogue alone. With `sums`, its product is the sum of these slices."""
    epilogue = epilogue_for(problem, _RUN)
    down = any(reducer.down for reducer in epilogue.reductions)
    config = PointwiseConfig(1 if sums else 16 if down else 4 if epilogue.cost < 32 else 1)
    order = TileOrder.covering(problem.batch, problem.m, problem.n, config.tile, band=1)
    partials = reserve_partials(draft, problem, config.part)
    packer = Packer().matrix(sums or Tensor(None, UINT8, 0, (0, 0, 0, 0))).words(slices).words(problem.m, problem.n)
    arguments = packer.tile_order(order).epilogue(epilogue, problem, partials).finish()
    draft.launches.append(Launch(Kernel(config, epilogue, draft.target.generation), order.count, arguments, why))
    add_finishes(draft, problem, config.part, partials)
