"""The CPU backend: NumPy's BLAS for the products, in blocks, and the op table's NumPy meanings after them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.backends.cpu.blocks import Block, blocks_of, first_of, parts_of, view_of, whole
from tilemm.backends.cpu.codings import CpuCoded
from tilemm.backends.cpu.formulas import BoundFormula, RunningReduction, paired
from tilemm.backends.cpu.groups import CpuGroups
from tilemm.backends.cpu.product import multiply, scatter
from tilemm.backends.cpu.sorts import select, sort_by_expert
from tilemm.errors import OptionError
from tilemm.fusion.chain import Chain, Ragged
from tilemm.fusion.loops import every_window
from tilemm.fusion.recomputing import within_bounds
from tilemm.fusion.searches import with_searches
from tilemm.ir.rounding import round_to_tf32
from tilemm.options import Config, Options
from tilemm.plan.folding import fold
from tilemm.plan.problem import Operands, Problem
from tilemm.plan.tensors import Layout

_BLOCK = 1024  # rows and columns: enough for BLAS to reach its speed, and to pay for converting the operands


class CpuBackend:
    def prepare(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> CpuExecutable:
        if options.kernel != Config():
            raise OptionError(
                f"kernel={options.kernel.kernel!r} chooses a GPU kernel, but this call runs on the CPU. "
                "Add device='cuda' or device='emulator', or leave kernel out."
            )
        chain = within_bounds(with_searches(chain, every_window, sieves=False), every_window)
        return CpuExecutable(list(fold(chain, layouts)), options)

    def explain(self, chain: Chain, layouts: Sequence[Layout], options: Options) -> str:
        lines = ["On the CPU, since that is where the arrays are or what was asked for"]
        for number, problem in enumerate(self.prepare(chain, layouts, options).problems, start=1):
            notes = [f"{number}. {problem} in blocks of {'x'.join(map(str, _block_of(problem)[2:]))}"]
            if types := problem.formula.accumulator_types:
                how = "term by term" if problem.pairing else "by NumPy's BLAS"
                notes.append(f"summed in {types[0]} {how}")
            lines.append(", ".join([*notes, *(f"reduced by {kind}" for _, kind in problem.formula.reductions)]))
        return "\n".join(lines)


class CpuExecutable:
    def __init__(self, folded: list[tuple[Problem, int]], options: Options) -> None:
        self.problems = [p if options.batch_invariant or p.fixed_order else p.row_major() for p, _ in folded]
        self.workspace_bytes = max((temporaries for _, temporaries in folded), default=0)
        self._options = options

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        with np.errstate(all="ignore"):
            for problem in self.problems:
                if problem.sorts_among is not None:
                    sort_by_expert(problem, problem.sorts_among, addresses)
                elif problem.selects:
                    select(problem, problem.selects, addresses)
                elif not problem.only_if or first_of(problem.only_if, addresses):
                    self._run(problem, addresses, scalars)

    def _run(self, problem: Problem, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        maths = BoundFormula(problem, addresses, scalars)
        running = {
            number: RunningReduction(problem.formula.reductions[number].kind, merging)
            for merging in problem.mergings
            for number in merging.reductions
        }
        operands = [_operands(problem, product, addresses) for product in problem.products]
        groups = problem.groups and CpuGroups(problem, partial(first_of, addresses=addresses))
        if problem.products and not problem.pairing and problem.precision_under(self._options.precision) == "tf32":
            operands = [(_rounded(a), _rounded(b)) for a, b in operands]
        accumulator_types = problem.formula.accumulator_types

        def dense(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
            return multiply(a, b, accumulator_types[0], self._options.batch_invariant, problem.fixed_order)

        def accumulated(a: NDArray[Any], b: NDArray[Any], block: Block) -> NDArray[Any]:
            if groups:
                return groups.multiply(a, b, block, accumulator_types[0], dense)
            a, b = a[block[:3]], b[(*block[:2], block[3])]
            if problem.pairing:
                return paired(a, b, problem.pairing)
            return scatter(a, b, accumulator_types[0], block[2], problem.m) if problem.scatters else dense(a, b)

        for block in blocks_of(whole(problem.sizes), _block_of(problem)):
            accumulators = [accumulated(a, b, block) for a, b in operands]
            if problem.joined:
                scale = 1 if problem.joined.scale is None else scalars[problem.joined.scale]
                accumulators = [sum(accumulators[1:], accumulators[0] * scale)]
            for part in parts_of(block):
                inside = tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, block, strict=True))
                for number, values in enumerate(maths.run(part, [product[inside] for product in accumulators])):
                    running[number].add(part, values)
        for merging in problem.mergings:
            after, finished = (
                BoundFormula(merging, addresses, scalars),
                [running[i].finish() for i in merging.reductions],
            )
            for part in parts_of(whole(merging.sizes)):
                after.run(part, [values[part] for values in finished])


def _operands(problem: Problem, product: Operands, addresses: Sequence[int]) -> tuple[Any, Any]:
    """A gathered one is its whole table."""
    shapes = [[*problem.operand_batch, rows, product.k] for rows in (problem.m, problem.n)]
    if problem.groups and (gather := problem.groups.gather):
        shapes[gather.side][2 if problem.ragged is Ragged.ROWS else 3] = gather.lines
    view = partial(view_of, addresses=addresses)
    a, b = (
        CpuCoded(operand, tuple(shape), view) if operand.coding else view(operand, tuple(shape))
        for operand, shape in zip((product.a, product.b), shapes, strict=True)
    )
    return a, b


def _block_of(problem: Problem) -> tuple[int, int, int, int]:
    rows, columns = min(problem.m, _BLOCK), min(problem.n, _BLOCK)
    depth = sum(product.k for product in problem.products)
    batches = max(1, _BLOCK * _BLOCK // (rows * columns + (rows + columns) * depth))
    inner = min(problem.batch[1], batches)
    return batches // inner, inner, rows, columns


def _rounded(operand: NDArray[Any]) -> NDArray[Any]:
    distinct = operand[tuple(slice(None if stride else 1) for stride in operand.strides)]
    return np.broadcast_to(round_to_tf32(distinct), operand.shape)
