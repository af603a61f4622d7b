"""Plans a symmetric product, such as `x @ x.T`, in half the work.

A kernel visits one triangle of squares, and runs the epilogue twice for each accumulator: for its own element, and
with the inputs and the results transposed for its mirror. So the epilogue need not be symmetric.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilemm.fusion.formula import Formula, Step
from tilemm.kernels.common.params import TriangularOrder
from tilemm.kernels.kernel import ceil_div, round_up
from tilemm.plan.parameters import tile_order
from tilemm.plan.problem import Problem

_MOST_RESULTS, _MOST_INPUTS = 2, 6  # each counts twice
_FEWEST_ROWS = 65


def mirrored(problem: Problem) -> Problem | None:
    """None unless it is symmetric. A reduction would need a second set of partials, so it stays dense."""
    signs = problem.symmetry or [int(a == b) for a, b, _ in problem.products]
    reduces = problem.mergings or problem.formula.row_reductions
    is_plain = not (reduces or problem.groups or problem.only_if or problem.fixed_order or problem.is_coded)
    is_light = len(problem.results) <= _MOST_RESULTS and len(problem.inputs) <= _MOST_INPUTS
    if not (all(signs) and problem.m == problem.n >= _FEWEST_ROWS and is_plain and is_light) or problem.interleaved:
        return None
    formula, inputs = _twice(problem.formula, len(problem.inputs), signs)
    return replace(
        problem,
        formula=formula,
        inputs=(*problem.inputs, *(problem.inputs[number].transposed() for number in inputs)),
        results=(*problem.results, *(result.transposed() for result in problem.results)),
        mirrors=len(problem.results),
    )


def _twice(formula: Formula, input_count: int, signs: Sequence[int]) -> tuple[Formula, list[int]]:
    """With the inputs that the mirror reads. What follows from symmetric products alone is worked out once."""
    steps, inputs = list(formula.steps), list[int]()
    mirrors: dict[int, int] = {}

    def mirror_of(number: int) -> int:
        step = formula.steps[number]
        if number not in mirrors:
            own = step if step.op == "product" else step._replace(args=tuple(map(mirror_of, step.args)))
            if step.op in ("input", "gather"):
                inputs.append(int(step.detail))
                own = own._replace(detail=input_count + len(inputs) - 1)
            elif step.op == "product" and signs[int(step.detail)] < 0:
                own = Step("negative", (number,), step.dtype)
            if own == step:
                mirrors[number] = number
            else:
                mirrors[number] = len(steps)
                steps.append(own)
        return mirrors[number]

    outputs = [output._replace(step=mirror_of(output.step)) for output in formula.outputs]
    return replace(formula, steps=tuple(steps), outputs=(*formula.outputs, *outputs)), inputs


def can_tile(tile: tuple[int, int]) -> bool:
    """A square is as long as the tile's longer side, and the shorter one divides it."""
    return all(side & (side - 1) == 0 for side in tile)


def folded_sizes(rows: int, tile: tuple[int, int]) -> tuple[int, int]:
    """Of the rectangle into which the triangle folds: see kernels/common/triangle.cuh."""
    square = max(tile)
    count = ceil_div(rows, square)
    return ceil_div(count, 2) * square, (count | 1) * square


def triangular_order(problem: Problem, tile: tuple[int, int], band: int) -> TriangularOrder:
    (height, width), square = folded_sizes(problem.m, tile), max(tile)
    tiles = tile_order(problem.batch, height, width, tile, band)
    upper_rows = round_up(problem.m, square) - height
    return TriangularOrder(tiles, square, upper_rows, width - square)
