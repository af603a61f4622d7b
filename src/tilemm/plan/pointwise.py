"""Plans a launch that runs an epilogue alone: on its inputs, or on the sum of the splits of K."""

from __future__ import annotations

from tilemm.kernels.auxiliary.config import PointwiseConfig
from tilemm.kernels.auxiliary.params import PointwiseParams
from tilemm.kernels.common.params import Sizes
from tilemm.plan.epilogues import epilogue_for, epilogue_params
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import matrix, tile_order
from tilemm.plan.problem import Problem
from tilemm.plan.reductions import add_finishes, reserve_partials
from tilemm.plan.tensors import RUN, Tensor

# The rows that a warp of the pointwise kernel takes. Many make few partials of a reduction down columns. A few keep
# more loads in flight, where the maths is so light that memory sets the pace.
_ROWS_WHEN_REDUCING_DOWN, _ROWS_WHEN_LIGHT, _LIGHT_COST = 16, 4, 32


def add_pointwise(
    builder: PlanBuilder, problem: Problem, why: str, partial_sums: Tensor | None = None, splits: int = 0
) -> None:
    """With `partial_sums`, its product is the sum of that many splits of K."""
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
