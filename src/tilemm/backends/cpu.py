"""The CPU backend: NumPy's BLAS for the products, in blocks, and the op table's NumPy meanings after them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.backends.base import host_view
from tilemm.backends.cpu_codings import CpuCoded
from tilemm.backends.cpu_groups import CpuGroups
from tilemm.backends.cpu_product import multiply, scatter
from tilemm.errors import OptionError
from tilemm.fusion.chain import Chain, Ragged, Selection
from tilemm.fusion.formula import Formula
from tilemm.fusion.loops import every_window
from tilemm.fusion.pairings import Pairing
from tilemm.fusion.recomputing import within_bounds
from tilemm.fusion.searches import with_searches
from tilemm.ir.dtypes import BOOL, DType, Kind
from tilemm.ir.ops import OPS
from tilemm.ir.primitives.gathers import is_inside
from tilemm.ir.primitives.ranks import first_in_order
from tilemm.ir.primitives.routing import sorted_parts
from tilemm.ir.reductions import REDUCTIONS, State
from tilemm.ir.rounding import convert, round_to_tf32
from tilemm.options import Config, Options
from tilemm.plan.folding import fold
from tilemm.plan.problem import Elementwise, Merging, Operands, Problem
from tilemm.plan.tensors import Layout, Tensor

_BLOCK = 1024  # rows and columns: enough for BLAS to reach its speed, and to pay for converting the operands
_EPILOGUE_ELEMENTS = 1 << 16  # so that the temporaries stay in cache
Block = tuple[slice, ...]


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
            how = "term by term" if problem.pairing else "by NumPy's BLAS"
            notes += [f"summed in {dtype} {how}" for dtype in problem.formula.accumulator_types[:1]]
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
                    _sort(problem, problem.sorts_among, addresses)
                elif problem.selects:
                    _select(problem, problem.selects, addresses)
                elif not problem.only_if or _view(problem.only_if, (1,) * 4, addresses).item():
                    self._run(problem, addresses, scalars)

    def _run(self, problem: Problem, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        maths = _Maths(problem, addresses, scalars)
        running = {
            number: _Running(problem.formula.reductions[number].kind, merging)
            for merging in problem.mergings
            for number in merging.reductions
        }
        operands = [_operands(problem, product, addresses) for product in problem.products]
        groups = problem.groups and CpuGroups(problem, lambda vector: _view(vector, (1,) * 4, addresses)[0, 0, 0, 0])
        if problem.products and not problem.pairing and problem.precision_under(self._options.precision) == "tf32":
            operands = [(_rounded(a), _rounded(b)) for a, b in operands]
        accumulator_types = problem.formula.accumulator_types
        invariance = self._options.batch_invariant, problem.fixed_order

        def dense(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
            return multiply(a, b, accumulator_types[0], *invariance)

        def accumulated(a: NDArray[Any], b: NDArray[Any], block: Block) -> NDArray[Any]:
            if groups:
                return groups.multiply(a, b, block, accumulator_types[0], dense)
            a, b = a[block[:3]], b[(*block[:2], block[3])]
            if problem.pairing:
                return _paired(a, b, problem.pairing)
            return scatter(a, b, accumulator_types[0], block[2], problem.m) if problem.scatters else dense(a, b)

        for block in _blocks(_whole(problem.sizes), _block_of(problem)):
            accumulators = [accumulated(a, b, block) for a, b in operands]
            if problem.joined:
                scale = 1 if problem.joined.scale is None else scalars[problem.joined.scale]
                accumulators = [sum(accumulators[1:], accumulators[0] * scale)]
            for part in _parts(block):
                inside = tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, block, strict=True))
                for number, values in enumerate(maths.run(part, [product[inside] for product in accumulators])):
                    running[number].add(part, values)
        for merging in problem.mergings:
            after, finished = _Maths(merging, addresses, scalars), [running[i].finish() for i in merging.reductions]
            for part in _parts(_whole(merging.sizes)):
                after.run(part, [values[part] for values in finished])


def _operands(problem: Problem, product: Operands, addresses: Sequence[int]) -> tuple[Any, Any]:
    """A gathered one is its whole table."""
    shapes = [[*problem.operand_batch, rows, product.k] for rows in (problem.m, problem.n)]
    if problem.groups and (gather := problem.groups.gather):
        shapes[gather.side][2 if problem.ragged is Ragged.ROWS else 3] = gather.lines
    view = partial(_view, addresses=addresses)
    a, b = (
        CpuCoded(operand, tuple(shape), view) if operand.coding else view(operand, tuple(shape))
        for operand, shape in zip((product.a, product.b), shapes, strict=True)
    )
    return a, b


def _paired(a: NDArray[Any], b: NDArray[Any], pairing: Pairing) -> NDArray[Any]:
    """The terms join in their order, as in the kernel."""
    so_far: list[NDArray[Any]] = []
    for k in range(a.shape[3]):
        formula = pairing.inner_step if k else pairing.term
        values = _evaluate(formula, [a[..., k, None], b[..., None, :, k]], so_far, ())
        so_far = [values[formula.outputs[0].step]]
    return so_far[0]


def _sort(problem: Problem, experts: int, addresses: Sequence[int]) -> None:
    ids = _view(problem.inputs[0], problem.sizes, addresses)[0, 0]
    for result, part in zip(problem.results, sorted_parts(ids, experts).values(), strict=True):
        _view(result._replace(strides=(1,)), (part.size,), addresses)[:] = part.ravel()


def _select(problem: Problem, selection: Selection, addresses: Sequence[int]) -> None:
    rows = _view(problem.inputs[0], problem.sizes, addresses)
    results = [_view(result, (*problem.sizes[:3], 1), addresses)[:, :, :, 0] for result in problem.results]
    columns = selection.first + np.arange(problem.n)
    for part in _blocks(_whole(problem.sizes[:3]), (1, 1, max(1, _EPILOGUE_ELEMENTS // problem.n))):
        own = {"values": rows[part], "indices": np.broadcast_to(columns, rows[part].shape)}
        if selection.first:  # equal values must be in the order of their indices
            in_order = (..., slice(None, None, -1 if selection.last_wins else 1))
            pairs = zip(own.items(), results, strict=True)
            own = {name: np.concatenate([so_far[part][in_order], new], -1) for (name, new), so_far in pairs}
        winners = first_in_order(own["values"], selection.kept, selection.descends, selection.last_wins)
        for name, result in zip(selection.parts, results, strict=True):
            result[part] = np.take_along_axis(own[name], winners, -1)


class _Maths:
    """A formula, on the memory of one call."""

    def __init__(self, problem: Elementwise, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        self._formula, self._scalars = problem.formula, [scalars[number] for number in problem.scalars]
        self._inputs = [(tensor, _view(tensor, problem.sizes, addresses)) for tensor in problem.inputs]
        self._results = [_view(tensor, problem.sizes, addresses) for tensor in problem.results]

    def run(self, part: Block, accumulators: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Stores this part of the results, and returns the values that are to be reduced."""
        formula = self._formula
        values = _evaluate(
            formula, accumulators, [_read(tensor, view, part) for tensor, view in self._inputs], self._scalars
        )
        for result, output in zip(self._results, formula.outputs, strict=True):
            result[part] = convert(values[output.step], output.dtype)
        return [values[reduction.step] for reduction in formula.reductions]


class _Running:
    """One reduction's states so far. Parts must come in the order of their positions."""

    def __init__(self, kind: str, merging: Merging) -> None:
        self._kind, self._sizes = REDUCTIONS[kind], merging.sizes
        self._axes = tuple(axis for axis in range(4) if merging.reduced[axis])
        self._states: State = ()

    def add(self, part: Block, values: NDArray[Any]) -> None:
        # NumPy's order of summing follows the layout.
        values = np.ascontiguousarray(np.broadcast_to(values, [cut.stop - cut.start for cut in part]))
        first = sum(part[axis].start for axis in self._axes)
        state = self._kind.of(values, self._axes, first)
        kept = tuple(slice(None) if axis in self._axes else cut for axis, cut in enumerate(part))
        self._states = self._states or tuple(np.empty(self._sizes, array.dtype) for array in state)
        if first:
            state = self._kind.merge(tuple(array[kept] for array in self._states), state)
        for array, merged in zip(self._states, state, strict=True):
            array[kept] = merged

    def finish(self) -> Any:
        return self._kind.finish(self._states)


def _evaluate(
    formula: Formula, accumulators: Sequence[Any], inputs: Sequence[NDArray[Any]], scalars: Sequence[Any]
) -> dict[int, NDArray[Any]]:
    last_use = {arg: position for position, step in enumerate(formula.steps) for arg in step.args}
    last_use |= {step: len(formula.steps) for step, _ in (*formula.outputs, *formula.reductions)}
    given = {"product": accumulators, "reduced": accumulators, "input": inputs, "scalar": scalars}
    values: dict[int, Any] = {}
    for position, step in enumerate(formula.steps):
        args = [values[arg] for arg in step.args]
        value: Any
        if step.op in given:
            value = given[step.op][int(step.detail)]
        elif step.op == "gather":
            value = _gathered(inputs[int(step.detail)], args[0], step.dtype)
        elif step.op == "literal":
            value = step.detail == "True" if step.dtype is BOOL else step.dtype.numpy.type(step.detail)
        else:
            value = convert(args[0], step.dtype) if step.op == "convert" else OPS[step.op].numpy(*args)
        values[position] = np.atleast_1d(np.asarray(value, step.dtype.compute.numpy))
        for arg in set(step.args):
            if last_use[arg] == position:
                del values[arg]
    return values


def _gathered(table: NDArray[Any], indices: NDArray[Any], dtype: DType) -> Any:
    """The table's last axis is the indexed one."""
    missing, inside = np.nan if dtype.kind is Kind.FLOAT else 0, is_inside(indices, table.shape[-1])
    if not table.shape[-1]:
        return missing
    if inside.all():
        return _taken(table, indices).astype(dtype.numpy, copy=False)
    return np.where(inside, _taken(table, np.where(inside, indices, 0)).astype(dtype.numpy), dtype.numpy.type(missing))


def _taken(table: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """`take` is far quicker than `take_along_axis`. It serves if all share the table, or all rows the indices."""
    if table.size == table.shape[-1]:
        return table.reshape(-1)[indices]  # type: ignore[no-any-return]
    if indices.size == indices.shape[-1] and table.shape[-2] == 1:
        return np.take(table[..., 0, :], indices.reshape(-1), -1)
    return np.take_along_axis(table, indices.reshape((1,) * (4 - indices.ndim) + (*indices.shape, 1)), -1)[..., 0]


def _block_of(problem: Problem) -> tuple[int, int, int, int]:
    rows, columns = min(problem.m, _BLOCK), min(problem.n, _BLOCK)
    depth = sum(product.k for product in problem.products)
    batches = max(1, _BLOCK * _BLOCK // (rows * columns + (rows + columns) * depth))
    inner = min(problem.batch[1], batches)
    return batches // inner, inner, rows, columns


def _whole(sizes: Sequence[int]) -> Block:
    return tuple(slice(0, size) for size in sizes)


def _blocks(whole: Block, steps: Sequence[int]) -> Iterator[Block]:
    cuts = [
        [slice(start, min(start + step, cut.stop)) for start in range(cut.start, cut.stop, step)]
        for cut, step in zip(whole, steps, strict=True)
    ]
    return itertools.product(*cuts)


def _parts(block: Block) -> Iterator[Block]:
    steps, room = [], _EPILOGUE_ELEMENTS
    for cut in reversed(block):
        steps.append(min(cut.stop - cut.start, room))
        room = max(1, room // steps[-1])
    return _blocks(block, steps[::-1])


def _view(tensor: Tensor, shape: tuple[int, ...], addresses: Sequence[int]) -> NDArray[Any]:
    if tensor.buffer is None:
        return np.broadcast_to(np.int64(0), shape)
    start = addresses[tensor.buffer] + tensor.offset * tensor.dtype.size
    more = tensor.indexed or ()
    return host_view(start, Layout((*shape, *more[:1]), (*tensor.strides, *more[1:]), tensor.dtype))


def _rounded(operand: NDArray[Any]) -> NDArray[Any]:
    distinct = operand[tuple(slice(None if stride else 1) for stride in operand.strides)]
    return np.broadcast_to(round_to_tf32(distinct), operand.shape)


def _read(tensor: Tensor, view: NDArray[Any], part: Block) -> NDArray[Any]:
    """An input's values, with size 1 along the axes where they repeat, so that no work repeats."""
    part = tuple(cut if stride else slice(0, 1) for cut, stride in zip(part, tensor.strides, strict=True))
    if tensor.buffer is not None:
        return view[part]
    steps = zip(np.ogrid[part], tensor.strides, strict=True)
    return np.asarray(tensor.offset + sum(index * stride for index, stride in steps))
