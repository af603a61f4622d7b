"""Plans a product with few rows or few columns for the ordinary cores. It is all reading one operand."""

from __future__ import annotations

from functools import partial

from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.simt.config import VECTOR_THREADS, VectorConfig
from tilemm.options import Config, Options
from tilemm.plan import ladder
from tilemm.plan.epilogues import epilogue_for
from tilemm.plan.launch import PlanBuilder
from tilemm.plan.operands import pointer_operands
from tilemm.plan.problem import NO_SPLIT, Problem, SplitK
from tilemm.plan.split_k import add_split_k, most_splits
from tilemm.plan.tensors import RUN
from tilemm.plan.tiles import tile_count

_MOST_ROWS = 16
_STEPS_IN_FLIGHT = {1: 4, 4: 2, 8: 1}  # by a tile's rows, whose values of A take registers too
_LEAST_DEPTH = 256  # which gives each thread a run
_BLOCKS_AN_SM = 2


def suits_vectors(problem: Problem, options: Options) -> bool:
    """It adds along k in an order of its own, so it serves only where the bits may depend on the sizes."""
    if options.kernel != Config() or options.batch_invariant or problem.fixed_order or problem.groups:
        return False
    if problem.interleaved or problem.is_coded or problem.formula.accumulator_types[0].size != 4:
        return False
    flat = _flat(problem)
    return flat.m <= _MOST_ROWS and flat.k >= _LEAST_DEPTH and pointer_operands(flat)[1].wide


def add_vectors(builder: PlanBuilder, problem: Problem) -> None:
    tile = _tile(_flat(problem))
    idle = _BLOCKS_AN_SM * builder.target.sms // tile_count(_flat(problem), tile)
    splits = min(idle if idle > _BLOCKS_AN_SM else 1, problem.k // tile[2], most_splits(problem))
    length = ceil_div(problem.k, max(1, splits) * RUN) * RUN
    split_k = SplitK(ceil_div(problem.k, length), length=length) if splits > 1 else NO_SPLIT
    add_split_k(builder, problem, split_k, partial(_add_main, builder))


def _add_main(builder: PlanBuilder, problem: Problem) -> None:
    problem = _flat(problem)
    epilogue, accumulator_type = epilogue_for(problem), problem.formula.accumulator_types[0]
    config = VectorConfig(_tile(problem), *pointer_operands(problem), accumulator_type, epilogue.state_bytes)
    ladder.add_tiled(builder, problem, config, epilogue, Config(), 1, "so few rows that reading B is all the work")


def _flat(problem: Problem) -> Problem:
    return problem.transposed() if problem.n < problem.m else problem


def _tile(problem: Problem) -> ladder.Tile:
    rows = next((rows for rows in _STEPS_IN_FLIGHT if rows >= problem.m), max(_STEPS_IN_FLIGHT))
    steps = _STEPS_IN_FLIGHT[rows]
    columns = 32 if steps > 1 and not pointer_operands(problem)[1].k_major else 16  # 32 are a whole line
    return rows, columns, VECTOR_THREADS * RUN * RUN // columns * steps
