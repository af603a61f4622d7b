"""Plans the launch of a top-k or a sort."""

from __future__ import annotations

from tilemm.fusion.formula import SIEVE_COLUMNS
from tilemm.kernels.auxiliary.config import SelectConfig
from tilemm.kernels.auxiliary.params import SelectParams
from tilemm.kernels.kernel import VECTOR_BYTES, WARP_SIZE, ceil_div
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import matrix, tile_order
from tilemm.plan.problem import Problem

_GROUP_BYTES = 4


def add_selection(builder: PlanBuilder, problem: Problem) -> None:
    assert problem.selects
    (rows, *flags), (count, descends, last_wins, parts, first) = problem.inputs, problem.selects
    width = VECTOR_BYTES // rows.dtype.size
    config = SelectConfig(rows.dtype, width if problem.n % width == 0 and rows.has_aligned_rows(problem.n) else 1)
    results = {
        part: result._replace(strides=(*result.strides[:3], result.indexed[1]))
        for part, result in zip(parts, problem.results, strict=True)
        if result.indexed
    }
    order = tile_order(problem.batch, problem.m, 1, (1, 1), band=1)
    sieve = matrix(flags[0] if flags else None)
    values, indices = matrix(results.get("values")), matrix(results.get("indices"))
    capacity = count + WARP_SIZE * (1 + config.width)  # see kernels/auxiliary/ranking.cuh
    params = SelectParams(matrix(rows), sieve, values, indices, order, first, problem.n, count, descends, last_wins)
    shared_bytes = capacity * config.candidate_bytes + len(flags) * ceil_div(problem.n, SIEVE_COLUMNS) * _GROUP_BYTES
    why = f"the {count} {'largest' if descends else 'smallest'} of each row of {problem}"
    if first:
        why += ", and of the winners so far"
    builder.add(config, None, order.count, params, why, shared_bytes)
