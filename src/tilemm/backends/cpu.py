"""The CPU backend: NumPy's BLAS for the product, in blocks, and the op table's NumPy meanings after it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.backends.base import host_view
from tilemm.backends.cpu_product import multiply
from tilemm.errors import OptionError
from tilemm.plan.options import Config, Options
from tilemm.plan.problem import Layout, Problem, Tensor, fold
from tilemm.program.formula import Formula
from tilemm.program.ops import OPS
from tilemm.program.rounding import convert
from tilemm.program.stages import Stage

_BLOCK = 1024  # rows and columns: enough for BLAS to reach its speed, and to pay for converting the operands
_EPILOGUE_ELEMENTS = 1 << 16  # so that the temporaries stay in cache
Block = tuple[slice, ...]


class CpuBackend:
    def prepare(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> CpuExecutable:
        if options.kernel != Config():
            raise OptionError(
                f"kernel={options.kernel.kernel!r} chooses a GPU kernel, but this call runs on the CPU. "
                "Add device='cuda' or device='emulator', or leave kernel out."
            )
        problems = fold(stage, arrays, result)
        return CpuExecutable(problems if options.batch_invariant else [p.row_major() for p in problems], options.batch_invariant)

    def explain(self, stage: Stage, arrays: Sequence[Layout], result: Layout, options: Options) -> str:
        executable = self.prepare(stage, arrays, result, options)
        lines = [
            f"{number}. {problem} in blocks of {'x'.join(map(str, executable.block_of(problem)[2:]))}"
            + f", summed in {problem.formula.sum_type} by NumPy's BLAS" * bool(problem.operands)
            for number, problem in enumerate(executable.problems, start=1)
        ]
        return "\n".join(["On the CPU, since that is where the arrays are or what was asked for", *lines])


class CpuExecutable:
    workspace_bytes = 0

    def __init__(self, problems: list[Problem], batch_invariant: bool) -> None:
        self.problems = problems
        self._batch_invariant = batch_invariant

    def block_of(self, problem: Problem) -> tuple[int, int, int, int]:
        rows, columns = min(problem.m, _BLOCK), min(problem.n, _BLOCK)
        batches = max(1, _BLOCK * _BLOCK // (rows * columns + (rows + columns) * problem.k))
        inner = min(problem.batch[1], batches)
        return batches // inner, inner, rows, columns

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int) -> None:
        with np.errstate(all="ignore"):
            for problem in self.problems:
                self._run(problem, addresses, scalars)

    def _run(self, problem: Problem, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        formula, shape = problem.formula, (*problem.batch, problem.m, problem.n)
        result = _view(problem.result, shape, addresses)
        inputs = [_view(tensor, shape, addresses) for tensor in problem.inputs]
        for block in _blocks(shape, self.block_of(problem)):
            target, sums = result[block], None
            if formula.sum_type:
                a = _view(problem.a, (*problem.batch, problem.m, problem.k), addresses)[block[:3]]
                b = _view(problem.b, (*problem.batch, problem.n, problem.k), addresses)[(*block[:2], block[3])]
                sums = multiply(a, b, formula.sum_type, self._batch_invariant)
            rows = max(1, _EPILOGUE_ELEMENTS // target.shape[3])
            inner = max(1, rows // target.shape[2])
            for part in _blocks(target.shape, (max(1, inner // target.shape[1]), inner, rows, _BLOCK)):
                values = [_read(t, view[block][part], block, part) for t, view in zip(problem.inputs, inputs, strict=True)]
                target[part] = evaluate(formula, None if sums is None else sums[part], values, scalars)


def evaluate(formula: Formula, product: Any, inputs: Sequence[NDArray[Any]], scalars: Sequence[Any]) -> NDArray[Any]:
    last_use = {arg: position for position, step in enumerate(formula.steps) for arg in step.args}
    values: dict[int, Any] = {}
    for position, step in enumerate(formula.steps):
        args = [values[arg] for arg in step.args]
        match step.op:
            case "product":
                value = product
            case "input":
                value = inputs[int(step.detail)]
            case "scalar":
                value = scalars[int(step.detail)]
            case "literal":
                value = step.detail == "True" if step.dtype.numpy == bool else step.dtype.numpy.type(step.detail)
            case "convert":
                value = convert(args[0], step.dtype)
            case _:
                value = OPS[step.op].numpy(*args)
        values[position] = np.atleast_1d(np.asarray(value, step.dtype.compute.numpy))
        for arg in set(step.args):
            if last_use[arg] == position and arg != formula.value:
                del values[arg]
    return convert(values[formula.value], formula.result)


def _blocks(shape: Sequence[int], block: Sequence[int]) -> Iterator[Block]:
    cuts = [[slice(start, start + step) for start in range(0, size, step)] for size, step in zip(shape, block, strict=True)]
    return itertools.product(*cuts)


def _view(tensor: Tensor, shape: tuple[int, ...], addresses: Sequence[int]) -> NDArray[Any]:
    if tensor.buffer is None:
        return np.broadcast_to(np.int64(0), shape)
    return host_view(addresses[tensor.buffer] + tensor.offset * tensor.dtype.size, Layout(shape, tensor.strides, tensor.dtype))


def _read(tensor: Tensor, view: NDArray[Any], block: Block, part: Block) -> NDArray[Any]:
    """An input's values, with size 1 along the axes where they repeat, so that no work repeats."""
    view = view[tuple(slice(None if stride else 1) for stride in tensor.strides)]
    if tensor.buffer is not None:
        return view
    steps = zip(np.indices(view.shape, sparse=True), block, part, tensor.strides, strict=True)
    return np.asarray(tensor.offset + sum((index + big.start + small.start) * stride for index, big, small, stride in steps))
