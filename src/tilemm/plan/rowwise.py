"""Plans a formula of rows and columns that is only reduced along its rows, as a kernel sum over points is."""

from __future__ import annotations

from tilemm.kernels.auxiliary.config import RowwiseConfig
from tilemm.kernels.auxiliary.params import RowwiseParams
from tilemm.kernels.common.params import Sizes
from tilemm.kernels.epilogue.description import PER_ELEMENT, Role
from tilemm.plan.epilogues import epilogue_for, epilogue_params
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.parameters import tile_order
from tilemm.plan.problem import Problem
from tilemm.plan.reductions import add_finishes, reserve_partials

_CONFIG = RowwiseConfig()
_FEWEST_TILES = 2  # each way, so that little of them is padding
_FEWEST_BLOCKS_AN_SM = 1


def suits_rowwise(builder: PlanBuilder, problem: Problem) -> bool:
    """The number of rows decides, so `batch_invariant` rules it out."""
    rows, columns = _CONFIG.tile
    is_large = problem.m >= _FEWEST_TILES * rows and problem.n >= _FEWEST_TILES * columns
    blocks = problem.batches * problem.m * problem.n / (rows * columns)
    fills_the_device = blocks >= _FEWEST_BLOCKS_AN_SM * builder.target.sms
    if problem.products or problem.results or builder.batch_invariant or not (is_large and fills_the_device):
        return False
    epilogue = epilogue_for(problem)
    along_rows = all(reducer.across and not reducer.down for reducer in epilogue.reductions)
    is_light = max(epilogue.registers(Role.ROW), epilogue.registers(Role.COLUMN)) <= _CONFIG.most_input_registers
    return bool(epilogue.reductions) and along_rows and is_light and not epilogue.registers(*PER_ELEMENT)


def add_rowwise(builder: PlanBuilder, problem: Problem) -> None:
    epilogue, partials = epilogue_for(problem), reserve_partials(builder, problem, _CONFIG.part)
    order = tile_order(problem.batch, problem.m, problem.n, _CONFIG.tile)
    params = RowwiseParams(Sizes(problem.m, problem.n), order, epilogue_params(epilogue, problem, partials))
    builder.add(_CONFIG, epilogue, order.count, params, f"{problem}, with each row in one thread", _CONFIG.shared_bytes)
    add_finishes(builder, problem, _CONFIG.part, partials)
