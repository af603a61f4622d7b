"""Calls that torch must see: on fake tensors and other subclasses, under a mode or a transform, or being compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.frameworks.deferred import Deferred, defer
from tilemm.frameworks.torch import op as torch_op
from tilemm.frameworks.torch.examples import example
from tilemm.interop.torch_dialect import TorchDialect, class_of, current_modes
from tilemm.interop.torch_internals import is_in_forward_mode, without_transforms
from tilemm.interop.torch_tensors import run_and_write, seed_beside
from tilemm.ir.dtypes import ResultTypes, resolve
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.shapes import infer_shapes
from tilemm.runtime.binding import shapes_and_numbers
from tilemm.runtime.dispatch import Dispatcher
from tilemm.runtime.effects import shared_memory
from tilemm.runtime.outs import check_types, outs_of
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.outside import changed_while_traced
from tilemm.tracing.pytree import leaves, substituted
from tilemm.tracing.trace import ArraySpec

LIBRARY = "torch"
_SYMBOLS = (torch.SymInt, torch.SymFloat)


def describe(value: Any) -> ArraySpec | None:
    if not isinstance(value, torch.Tensor):
        return None
    return ArraySpec(
        resolve(value.dtype, "A tensor"), tuple(int(example(size)) for size in value.shape), class_of(value)
    )


def dialect(arguments: Any) -> Dialect:
    devices = (leaf.device for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor))
    return TorchDialect(device=next(devices, torch.device("cpu")), modes=current_modes())


def call(dispatcher: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    deferred, results = compute(dispatcher, (args, kwargs), outs_of(out))
    return deferred.returned(results if out is None else copied_into(outs_of(out), results))


def copied_into(outs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    return [out.copy_(result) for out, result in zip(outs, results, strict=False)]


def compute(
    dispatcher: Dispatcher, arguments: Any, outs: Sequence[Any], variables: Mapping[tuple[int, str], Any] = {}
) -> tuple[Deferred, list[Any]]:
    """`variables` has the numbers in the function's globals and closure, as torch.compile knows them."""
    given = leaves(arguments)
    tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
    types = _result_types(outs, dispatcher.options.out_dtype)
    # Tangents pass through no_grad, and a transform would wrap the stand-ins.
    with torch.enable_grad() if is_in_forward_mode() else nullcontext(), without_transforms():
        deferred = defer(
            dispatcher.binder, substituted(arguments, example), describe, LIBRARY, types, dialect(arguments)
        )
    program, trace = deferred.program, deferred.trace
    if trace.pauses_gradients and is_in_forward_mode():
        raise TraceError(
            "The function uses torch.no_grad(), which stops gradients but not tangents, and in tilemm would stop both. "
            "For forward mode, write .detach() where both are to stop."
        )
    if outs and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *outs)):
        raise TraceError("A tensor requires a gradient, and a call with out= records none. Omit out=.")
    for write in trace.writes:
        if any(_base_of(tensors[write.array]) is _base_of(tensors[other]) for other in write.read_later):
            raise shared_memory("an argument", "another")

    numbers = _numbers(deferred, given, variables)
    if program.guards:  # on symbols, this makes torch check the same before it reuses its graph
        shapes = infer_shapes(program, [*(tuple(tensor.shape) for tensor in tensors), ()])
        if not guards_hold(program, shapes, numbers):
            raise changed_while_traced()

    def run(arrays: Sequence[Any]) -> list[Any]:
        if any(type(tensor).__name__ == "DTensor" for tensor in arrays):
            from tilemm.frameworks.torch import dtensors

            # Converting a symbol makes torch check its value before it reuses its graph.
            fixed = [type(value)(number) for number, value in zip(numbers, deferred.numbers, strict=True)]
            return dtensors.run(program, dispatcher.options, arrays, fixed, trace.takes_seed)
        arrays = [*arrays, seed_beside(arrays[0])] if trace.takes_seed else arrays
        return torch_op.run(program, dispatcher.options, arrays, numbers)

    with torch.enable_grad() if trace.enables_gradients else nullcontext():
        results = run_and_write(trace.writes, lambda arrays: _fitting(outs, run(arrays)), tensors)
    return deferred, results


def _result_types(outs: Sequence[Any], asked: ResultTypes) -> ResultTypes:
    if not outs:
        return asked
    for out in outs:
        if not isinstance(out, torch.Tensor):
            raise DTypeError(f"out is a {type(out).__name__}. Pass a tensor of the result's shape, or a tuple of them.")
    types = tuple(resolve(out.dtype, "out") for out in outs)
    check_types(types, asked)
    return types


def _numbers(deferred: Deferred, given: Sequence[Any], variables: Mapping[tuple[int, str], Any]) -> list[Any]:
    """The program's. A variable that the compiled code has assigned to still holds its old number."""
    own = [leaf for leaf in given if isinstance(leaf, _SYMBOLS) or shapes_and_numbers([leaf])[1]]
    numbers = [s if isinstance(s, _SYMBOLS) else number for s, number in zip(own, deferred.numbers, strict=False)]
    for (variable, _), held in zip(deferred.trace.variables, deferred.numbers[len(own) :], strict=True):
        numbers.append(variables.get(variable.identity, held))
        if type(example(numbers[-1])) is not type(held):
            raise changed_while_traced()
    return numbers


def _base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _fitting(outs: Sequence[Any], results: list[Any]) -> list[Any]:
    for out, result in zip(outs, results, strict=False):
        if out.shape != result.shape:
            raise ShapeError(
                f"out is {tuple(out.shape)}, but the result is {tuple(result.shape)}. Pass an out of that shape."
            )
    return results
