"""Plans the launches that sort ids by their experts."""

from __future__ import annotations

from tilemm.ir.dtypes import UINT32
from tilemm.kernels.auxiliary.config import SortConfig
from tilemm.kernels.auxiliary.params import SortParams
from tilemm.kernels.common.params import Divisor
from tilemm.kernels.kernel import ceil_div
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import address_of, matrix
from tilemm.plan.problem import Problem

_ONE_LAUNCH_UP_TO = 1024  # ids. Walking so many twice takes as long as a launch.


def add_sort(builder: PlanBuilder, problem: Problem) -> None:
    assert problem.sorts_among is not None
    (ids,), experts, choices = problem.inputs, problem.sorts_among, problem.m * problem.n
    config = SortConfig(ids.dtype)
    # Each block adds up the counts of all chunks, so there are no more of those than SMs.
    chunk = ceil_div(choices, config.threads * builder.target.sms) * config.threads
    chunk = choices if choices <= _ONE_LAUNCH_UP_TO else chunk
    chunks = ceil_div(choices, chunk)
    counts = address_of(builder.reserve(UINT32, chunks * (experts + 1), (0,) * 4)) if chunks > 1 else None
    row_of_choice, choice_of_row, token_of_row, expert_of_row, sizes = map(address_of, problem.results)
    arrays = matrix(ids), row_of_choice, choice_of_row, token_of_row, expert_of_row, sizes, counts
    for only_counts in (True, False) if chunks > 1 else (False,):
        params = SortParams(*arrays, Divisor.of(problem.n), choices, chunk, chunks, experts, only_counts)
        why = f"{'counts' if only_counts else 'sorts'} {choices} ids by their {experts} experts"
        builder.add(config, None, chunks, params, why, config.shared_bytes)
