"""Puts the op in place of a region."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.arguments import Arguments
from tilemm.frameworks.torch.backend.lowering import axes_in_memory
from tilemm.frameworks.torch.backend.nodes import aten, has_example, strides_of, tensors_of, value_of
from tilemm.frameworks.torch.backend.regions import Region
from tilemm.kernels.kernel import VECTOR_BYTES


def replace(graph: Graph, region: Region, text: str) -> None:
    """Later regions must be replaced first, since their inputs can be this one's outputs."""
    place, before = region.products[-1], region.products[-1].prev
    add = partial(added, graph, place)
    with graph.inserting_before(place):
        call = add(torch.ops.tilemm.fused.default, Arguments(region.inputs).nodes(add), [], [], text)
        _keep_layouts(call)
        results = iter([add(operator.getitem, call, i) for i in range(len(value_of(call)))])
        for output in region.outputs:
            parts = [_in_torchs_order(add, next(results), tensor) for tensor in tensors_of(output)]
            if isinstance(value_of(output), torch.Tensor):
                output.replace_all_uses_with(parts[0])
            else:
                for item in list(output.users):
                    item.replace_all_uses_with(parts[item.args[1]])

    made = _reached([call], lambda node: node.users, lambda node: call < node < place)
    late_inputs = _reached([call], lambda node: node.all_input_nodes, lambda node: node > before)
    early_readers = _reached(made, lambda node: node.users, lambda node: node < call)
    for node in sorted(late_inputs, key=lambda node: (node < place, node)):  # the carriers come last
        call.prepend(node)
    for node in sorted(early_readers):
        place.prepend(node)
    items = {item for output in region.outputs for item in output.users}  # of several results
    for node in sorted({*region.nodes, *items}, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _keep_layouts(call: Node) -> None:
    """Those that the region was planned for. Inductor would be free to transpose an input that it computes.

    Where a pitch is odd it stays free, since it may pad that.
    """
    pitches = (stride * x.itemsize for x in map(value_of, call.args[0]) for stride in strides_of(x) if stride > 1)
    if all(map(has_example, call.args[0])) and all(pitch % VECTOR_BYTES == 0 for pitch in pitches):
        torch_compiler.hold_to_strides(call, map_arg(call.args, value_of))


def added(graph: Graph, model: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new call, with its fake value."""
    node = graph.call_function(function, args, kwargs)
    with torch_compiler.fake_mode_of(value_of(model)), torch.no_grad():
        node.meta["val"] = function(*map_arg(args, value_of), **kwargs)
    if trace := model.meta.get("stack_trace"):
        node.meta["stack_trace"] = trace
    return node


def _in_torchs_order(add: Callable[..., Node], result: Node, declared: Any) -> Node:
    axes = axes_in_memory(declared)
    back = [axes.index(axis) for axis in range(len(axes))]
    return result if back == sorted(back) else add(aten.permute.default, result, back)


def _reached(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]], test: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(starts)
    while waiting:
        waiting += (new := set(filter(test, step(waiting.pop()))) - found)
        found |= new
    return found
