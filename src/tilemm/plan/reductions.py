"""Plans a problem's reductions: the workspace for their partials, and the launches that merge those."""

from __future__ import annotations

import math
from dataclasses import replace

from tilemm.ir.dtypes import UINT8
from tilemm.kernels.auxiliary.config import FinishConfig
from tilemm.kernels.auxiliary.params import FinishParams
from tilemm.kernels.common.params import Sizes
from tilemm.kernels.epilogue.description import Epilogue, Reducer
from tilemm.kernels.kernel import WARP_SIZE, Part, ceil_div
from tilemm.plan.epilogues import States, epilogue_for, epilogue_params, reducers_of
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.problem import Merging, Problem

_PARTS_A_THREAD = 8  # as many as it loads at once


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
    found, reducers, counts = {}, reducers_of(problem), _partial_counts(problem, part)
    for merging in problem.mergings:
        strides, states = [0] * 4, 1
        for axis in sorted(range(4), key=lambda axis: (merging.reduced[axis], -axis)):
            size = counts[axis] if merging.reduced[axis] else problem.sizes[axis]
            strides[axis] = states if size > 1 else 0
            states *= size
        for number in merging.reductions:
            memory = builder.reserve(UINT8, states * reducers[number].state_bytes, tuple(strides))
            found[number] = States(memory, merging.reduced)
    return [found[number] for number in sorted(found)]


def add_finishes(builder: PlanBuilder, problem: Problem, part: Part, partials: list[States]) -> None:
    config, reducers = FinishConfig(), reducers_of(problem)
    for merging in problem.mergings:
        parts, elements = _parts(problem, merging, part), math.prod(merging.sizes)
        # More threads for each element shorten the walk over the parts, but a block should still read whole sectors.
        threads_each = min(WARP_SIZE, _power_of_two_up_to(max(1, parts // _PARTS_A_THREAD)))
        if elements < _PARTS_A_THREAD and not builder.batch_invariant:
            threads_each = min(config.threads, _power_of_two_up_to(parts))
        width = config.threads // threads_each

        merged = tuple(Reducer(*reducers[number][:2]) for number in merging.reductions)
        epilogue = replace(epilogue_for(merging), partials=merged)
        own = epilogue_params(epilogue, merging, [partials[number] for number in merging.reductions])
        params = FinishParams(parts, elements, width, merging.batch[1], Sizes(merging.m, merging.n), own)
        why = f"merges {parts} partials of {' and '.join(r.kind for r in merged)} for each of {elements} elements"
        builder.add(config, epilogue, ceil_div(elements, width), params, why, config.threads * epilogue.state_bytes)


def _power_of_two_up_to(count: int) -> int:
    return 1 << (count.bit_length() - 1)
