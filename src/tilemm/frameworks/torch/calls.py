"""Calls that torch must see: on fake or meta tensors and other subclasses, under a dispatch mode, or being compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilemm.errors import ShapeError, TraceError
from tilemm.frameworks.deferred import Staged, stage
from tilemm.frameworks.torch import op as torch_op
from tilemm.frameworks.torch.op import example
from tilemm.interop.torch_tensors import autocast_type
from tilemm.ir.dtypes import resolve
from tilemm.ir.graph import Program, literal_value, sources
from tilemm.ir.host_numbers import number_function
from tilemm.ir.ops import OPS
from tilemm.ir.shapes import infer_shapes
from tilemm.runtime.binding import outs_of, shapes_and_numbers
from tilemm.runtime.dispatch import Dispatcher
from tilemm.tracing.outside import Variable
from tilemm.tracing.trace import ArraySpec, leaves, substituted

LIBRARY = "torch"
_SYMBOLS = (torch.SymInt, torch.SymFloat)


def describe(value: Any) -> ArraySpec | None:
    if not isinstance(value, torch.Tensor):
        return None
    return ArraySpec(resolve(value.dtype, "A tensor"), tuple(int(example(size)) for size in value.shape))


def call(dispatcher: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    staged, results = compute(dispatcher, (args, kwargs), outs_of(out))
    return staged.returned(results if out is None else copied_into(outs_of(out), results))


def copied_into(outs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    return [out.copy_(result) for out, result in zip(outs, results, strict=True)]


def compute(
    dispatcher: Dispatcher, arguments: Any, outs: Sequence[Any], variables: Mapping[tuple[int, str], Any] = {}
) -> tuple[Staged, list[Any]]:
    """`variables` has the symbols, if any, that stand for the numbers in the function's globals and closure."""
    given = leaves(arguments)
    tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
    types = tuple(resolve(out.dtype, "out") for out in outs) or dispatcher.options.out_dtype
    autocast = autocast_type(tensors[0].device.type) if tensors else None
    staged = stage(dispatcher.binder, substituted(arguments, example), describe, LIBRARY, types, autocast)
    if outs and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *outs)):
        raise TraceError("A tensor requires a gradient, and a call with out= records none. Leave out= away.")

    symbols = [leaf for leaf in given if isinstance(leaf, _SYMBOLS) or shapes_and_numbers([leaf])[1]]
    symbols += [variables.get(identity(variable)) for variable, _ in staged.trace.variables]
    numbers = [s if isinstance(s, _SYMBOLS) else number for s, number in zip(symbols, staged.numbers, strict=True)]
    _make_torch_check_guards(staged.program, tensors, numbers)
    if any(type(tensor).__name__ == "DTensor" for tensor in tensors):
        from tilemm.frameworks.torch import dtensors

        results = dtensors.run(staged.program, dispatcher.options, tensors, staged.numbers)
    else:
        results = torch_op.run(staged.program, dispatcher.options, tensors, numbers)
    for out, result in zip(outs, results, strict=False):
        if out.shape != result.shape:
            raise ShapeError(
                f"out is {tuple(out.shape)}, but the result is {tuple(result.shape)}. Pass an out of that shape."
            )
    return staged, results


def identity(variable: Variable) -> tuple[int, str]:
    return id(variable.home), variable.name


def _make_torch_check_guards(program: Program, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
    """Comparing a symbol makes torch check the same before it reuses its graph."""
    if not program.guards:
        return
    shapes = infer_shapes(program, [tuple(tensor.shape) for tensor in tensors])
    guarded = {guard.node for guard in program.guards}
    values: dict[int, Any] = {}
    for position in sorted(sources(program.nodes, guarded)):
        node = program.nodes[position]
        if node.op == "size":
            value = shapes[node.args[0]][node.detail[0]]
        elif node.op in ("number", "literal"):
            value = numbers[node.detail[0]] if node.op == "number" else literal_value(node)
        else:
            function, args = number_function(OPS[node.op]), [values[arg] for arg in node.args]
            value = function(*(args if function.__module__ == "_operator" else map(_fixed, args)))
        values[position] = _fixed(value) if position in guarded else value


def _fixed(value: Any) -> Any:
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return kind(value) if kind else value
