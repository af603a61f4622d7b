"""Puts the op in place of a head.

A model often returns its logits beside its loss. torch would then fill a gradient of their size with zeros, and the
backward pass would read it. So they leave the compiled graph detached, and get their place in autograd outside it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from tilemm.errors import TraceError
from tilemm.frameworks.torch.backend.arguments import Arguments
from tilemm.frameworks.torch.backend.heads import Head
from tilemm.frameworks.torch.backend.nodes import operands_of, value_of
from tilemm.interop.aten.table import in_type, type_of
from tilemm.interop.torch_dialect import TorchDialect
from tilemm.interop.torch_internals import without_modes
from tilemm.ir.graph import Program
from tilemm.tracing import functions
from tilemm.tracing.trace import ArraySpec, trace


class Returned(NamedTuple):
    """Logits among the graph's results."""

    places: list[int]
    text: str  # of the program that gives them alone
    arrays: slice  # its arguments, among the results that were added for it


def programs_of(head: Head, arguments: Arguments) -> tuple[Program, Program]:
    """The head's, with its logits detached, and that of the logits alone. They have the same arguments."""

    def run(*given: Any) -> list[Any]:
        values = arguments.values(given)
        for node in head.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            function, args = (
                (getattr(args[0], node.target), args[1:]) if node.op == "call_method" else (node.target, args)
            )
            values[node] = function(*args, **kwargs)
        losses, logits = (
            [in_type(values[node], type_of(value_of(node).dtype)) for node in part]
            for part in (head.losses, head.logits)
        )
        return [*losses, *map(functions.detach, logits), *logits]

    specs = [ArraySpec(layout.dtype, layout.shape) for layout in arguments.layouts]
    product, operands = value_of(head.product), map(value_of, operands_of(head.product))
    is_cast = any(operand.dtype is not product.dtype for operand in operands)
    autocast = torch.autocast(product.device.type, product.dtype if is_cast else None, enabled=is_cast)
    with without_modes(), torch.enable_grad(), autocast:
        traced = trace(run, tuple(specs), {}, None, TorchDialect(device=product.device))
    program, own = traced.program, len(head.losses) + len(head.logits)
    if traced.takes_seed:
        raise TraceError("it draws random numbers")
    return replace(program, results=program.results[:own]), replace(program, results=program.results[own:])


def replace_head(graph: Graph, head: Head, text: str, text_of_logits: str) -> Returned | None:
    (output,) = graph.find_nodes(op="output")
    results = list(output.args[0])
    places = [place for place, node in enumerate(results) if node in head.logits and value_of(node).requires_grad]
    with graph.inserting_before(head.nodes[-1]):
        arrays = Arguments(head.inputs).nodes(lambda op, *args, **kwargs: graph.call_function(op, args, kwargs))
        call = graph.call_function(torch.ops.tilemm.fused.default, (arrays, [], [], text))
        for number, node in enumerate((*head.losses, *head.logits)):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, number)), propagate_meta=True)
    for node in reversed(head.nodes):
        graph.erase_node(node)
    if not places:
        return None
    output.args = ((*output.args[0], *arrays),)
    return Returned(places, text_of_logits, slice(len(results), len(results) + len(arrays)))


def with_logits_attached(compiled: Callable[..., Any], returned: Sequence[Returned]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        results = list(compiled(*args))
        for places, text, arrays in returned:
            logits = _Logits.apply([results[places[0]]], text, *results[arrays])
            for place in places:
                results[place] = logits
        return results[: returned[0].arrays.start]

    return call if returned else compiled


class _Logits(torch.autograd.Function):  # type: ignore[misc]
    """Few programs send them a gradient, so it computes their product again for those that do."""

    @staticmethod
    def forward(ctx: Any, boxed: list[Any], text: str, *arrays: Any) -> Any:
        ctx.text = text
        ctx.save_for_backward(*arrays)
        return boxed[0].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Any) -> Any:
        needs = ctx.needs_input_grad[2:]
        arrays = [array.detach().requires_grad_(need) for array, need in zip(ctx.saved_tensors, needs, strict=True)]
        wanted = [array for array in arrays if array.requires_grad]
        with torch.enable_grad():
            logits = torch.ops.tilemm.fused(arrays, [], [], ctx.text)
        found = iter(torch.autograd.grad(logits, wanted, upstream, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needs)
