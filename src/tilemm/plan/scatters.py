"""Plans the launch that adds rows where their indices say, as a gather's gradient does."""

from __future__ import annotations

from tilemm.kernels.auxiliary.config import ScatterConfig
from tilemm.kernels.auxiliary.params import ScatterParams
from tilemm.kernels.common.params import Sizes
from tilemm.plan.epilogues import epilogue_for, epilogue_params
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import matrix, tile_order
from tilemm.plan.problem import Problem
from tilemm.plan.reductions import add_finishes, reserve_partials
from tilemm.plan.tensors import RUN

# Of accumulators. Each block reads all the indices, so it takes as many rows as its registers hold.
_COLUMN_BYTES = 64


def add_scatter(builder: PlanBuilder, problem: Problem) -> None:
    epilogue = epilogue_for(problem, RUN)
    rows = _COLUMN_BYTES // max(4, problem.formula.accumulator_types[0].size)
    config = ScatterConfig(rows, index=problem.a.dtype, element=problem.b.dtype)
    order = tile_order(problem.batch, problem.m, problem.n, config.tile, band=1)
    partials = reserve_partials(builder, problem, config.part)
    own = epilogue_params(epilogue, problem, partials)
    params = ScatterParams(matrix(problem.a), matrix(problem.b), problem.k, Sizes(problem.m, problem.n), order, own)
    why = f"{problem}, which adds each row where its index says, in their order"
    builder.add(config, epilogue, order.count, params, why, config.shared_bytes)
    add_finishes(builder, problem, config.part, partials)
