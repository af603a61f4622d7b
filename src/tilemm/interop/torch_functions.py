"""A `torch.autograd.Function` inside a fused function: its backward is traced too, and takes the derivative's place.

Stand-ins are leaves that require a gradient, so torch itself links such a function's results to its arguments.
"""

from __future__ import annotations

from typing import Any

import torch

from tilemm.interop.torch_internals import count_results, without_subclass_overrides
from tilemm.ir.builder import user_place
from tilemm.ir.primitives import CustomGradient, Detach, Upstream
from tilemm.ir.values import ArrayValue
from tilemm.tracing.functions import conj


def attach_custom_gradients(made: list[Any]) -> None:
    """In the order of their making, so that a function's arguments have their own derivatives already."""
    calls: dict[Any, dict[int, Any]] = {}
    with without_subclass_overrides():
        for stand_in in made:
            if (context := torch.Tensor.grad_fn.__get__(stand_in)) and not hasattr(context, "tilemm_results"):
                calls.setdefault(context, {})[torch.Tensor.output_nr.__get__(stand_in)] = stand_in
    for context, results in calls.items():
        context.tilemm_results = results
        if type(context).__name__ == "CheckpointFunctionBackward":
            _run_again(context, results)
        elif isinstance(context, torch.autograd.function.BackwardCFunction):
            _attach(context, results)


def _run_again(context: Any, results: dict[int, Any]) -> None:
    """A checkpoint changes no derivative."""
    args = list(context.inputs)
    for position, tensor in zip(context.tensor_indices, context.saved_tensors, strict=True):
        args[position] = tensor
    with torch.enable_grad():
        returned = context.run_function(*args)
        for number, result in results.items():
            result.become((returned if isinstance(returned, tuple) else (returned,))[number].node)


def _attach(context: Any, results: dict[int, Any]) -> None:
    edges = (
        source.variable if hasattr(source, "variable") else source.tilemm_results[number]
        for source, number in context.next_functions
        if source
    )
    inputs = {position: next(edges) for position, wanted in enumerate(context.needs_input_grad) if wanted}
    nodes = {}
    for number, result in results.items():
        scope = result.scope
        with torch.no_grad(), scope.uncounted():
            value = scope.add(Detach(), (result.node,), result.type_, result.label)
            upstream = scope.add(Upstream(), (value,), result.type_)
            try:  # torch's complex gradients are the conjugates of those that the IR's rules pass on
                gradients = _backward(context, results, number, conj(scope.wrap(upstream)), inputs)
                links = [(CustomGradient(), x, (upstream, conj(g).node)) for x, g in gradients]
            except Exception as error:  # any code can be there, and a call with no gradient does not need it
                links = [(CustomGradient(_refusal(context, error)), x, ()) for x in inputs.values()]
            for op, x, more in links:
                value = scope.add(op, (value, x.current_node(True), *more), result.type_, result.label)
        nodes[number] = value
    for number, value in nodes.items():
        results[number].become(value)


def _backward(
    context: Any, results: dict[int, Any], number: int, upstream: Any, inputs: dict[int, Any]
) -> list[tuple[Any, Any]]:
    """What one result's gradient sends to each argument. The other results' are zeros."""
    given = [torch.zeros_like(results[i]) if i in results else None for i in range(count_results(context))]
    given[number] = upstream
    returned = context.apply(*given)
    returned = returned if isinstance(returned, tuple | list) else (returned,)
    found = [(x, returned[position]) for position, x in inputs.items() if returned[position] is not None]
    if not all(isinstance(g, ArrayValue) and g.ndim >= x.ndim for x, g in found):
        raise TypeError("it returns something that is not a traced tensor of its argument's shape")
    return found


def _refusal(context: Any, error: Exception) -> str:
    name = type(context).__name__.removesuffix("Backward")
    return (
        f"{user_place()}: a gradient is wanted through {name}, whose backward cannot be traced ({error}). "
        "Write it with what a fused function supports, or apply it outside the call."
    )
