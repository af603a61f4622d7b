"""Calls that torch must see: on fake or meta tensors and other subclasses, under a dispatch mode, or being compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilemm.errors import ShapeError, TraceError
from tilemm.frameworks.deferred import Deferred, defer
from tilemm.frameworks.torch import op as torch_op
from tilemm.frameworks.torch.op import example
from tilemm.interop.torch_tensors import autocast_type
from tilemm.ir.dtypes import resolve
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.shapes import infer_shapes
from tilemm.runtime.binding import outs_of, shapes_and_numbers
from tilemm.runtime.dispatch import Dispatcher
from tilemm.tracing.outside import Variable
from tilemm.tracing.pytree import leaves, substituted
from tilemm.tracing.trace import ArraySpec

LIBRARY = "torch"
_SYMBOLS = (torch.SymInt, torch.SymFloat)


def describe(value: Any) -> ArraySpec | None:
    if not isinstance(value, torch.Tensor):
        return None
    return ArraySpec(resolve(value.dtype, "A tensor"), tuple(int(example(size)) for size in value.shape))


def call(dispatcher: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    deferred, results = compute(dispatcher, (args, kwargs), outs_of(out))
    return deferred.returned(results if out is None else copied_into(outs_of(out), results))


def copied_into(outs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    return [out.copy_(result) for out, result in zip(outs, results, strict=True)]


def compute(
    dispatcher: Dispatcher, arguments: Any, outs: Sequence[Any], variables: Mapping[tuple[int, str], Any] = {}
) -> tuple[Deferred, list[Any]]:
    """`variables` has the symbols, if any, that stand for the numbers in the function's globals and closure."""
    given = leaves(arguments)
    tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
    types = tuple(resolve(out.dtype, "out") for out in outs) or dispatcher.options.out_dtype
    autocast = autocast_type(tensors[0].device.type) if tensors else None
    deferred = defer(dispatcher.binder, substituted(arguments, example), describe, LIBRARY, types, autocast)
    if outs and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *outs)):
        raise TraceError("A tensor requires a gradient, and a call with out= records none. Leave out= away.")

    symbols = [leaf for leaf in given if isinstance(leaf, _SYMBOLS) or shapes_and_numbers([leaf])[1]]
    symbols += [variables.get(identity(variable)) for variable, _ in deferred.trace.variables]
    numbers = [s if isinstance(s, _SYMBOLS) else number for s, number in zip(symbols, deferred.numbers, strict=True)]
    if deferred.program.guards:  # on symbols, this makes torch check the same before it reuses its graph
        guards_hold(
            deferred.program, infer_shapes(deferred.program, [tuple(tensor.shape) for tensor in tensors]), numbers
        )
    if any(type(tensor).__name__ == "DTensor" for tensor in tensors):
        from tilemm.frameworks.torch import dtensors

        results = dtensors.run(deferred.program, dispatcher.options, tensors, deferred.numbers)
    else:
        results = torch_op.run(deferred.program, dispatcher.options, tensors, numbers)
    for out, result in zip(outs, results, strict=False):
        if out.shape != result.shape:
            raise ShapeError(
                f"out is {tuple(out.shape)}, but the result is {tuple(result.shape)}. Pass an out of that shape."
            )
    return deferred, results


def identity(variable: Variable) -> tuple[int, str]:
    return id(variable.home), variable.name
