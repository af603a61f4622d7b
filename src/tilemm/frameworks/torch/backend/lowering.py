"""From a region of an FX graph to a Program, through the table of ATen ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilemm.errors import TraceError
from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.activations import activations_in
from tilemm.frameworks.torch.backend.arguments import Arguments, layout_of
from tilemm.frameworks.torch.backend.nodes import CONVERT, prims, shape_of, strides_of, tensors_of, value_of
from tilemm.frameworks.torch.backend.regions import Region
from tilemm.interop import aten
from tilemm.interop.aten.table import in_type, scaled, type_of
from tilemm.interop.torch_dialect import TorchDialect
from tilemm.interop.torch_internals import beneath_autograd
from tilemm.ir.dtypes import FLOAT32
from tilemm.ir.graph import MAX_ARRAYS, Program
from tilemm.ir.primitives import Transpose
from tilemm.ir.values import apply
from tilemm.tracing import making, training
from tilemm.tracing.scope import TracingScope


def axes_in_memory(tensor: Any) -> tuple[int, ...]:
    """The outermost first. The op's results are contiguous, so it gives each with its axes in this order."""
    shape, strides = shape_of(tensor), strides_of(tensor)
    moving = iter(sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis]))
    return tuple(next(moving) if size > 1 else axis for axis, size in enumerate(shape))


def signature_of(region: Region) -> Hashable:
    """Equal for regions that have one program and one plan, as those of identical layers do."""
    numbers = {node: f"%{number}" for number, node in enumerate((*region.inputs, *region.nodes))}

    def form(node: Node) -> Any:
        return tuple((layout_of(tensor), str(tensor.shape)) for tensor in tensors_of(node)) or str(value_of(node))

    steps = [(node.target, repr(map_arg((node.args, node.kwargs), numbers.get)), form(node)) for node in region.nodes]
    return tuple(map(form, region.inputs)), tuple(steps), tuple(map(numbers.get, region.outputs))


def program_of(region: Region, arguments: Arguments) -> Program:
    if len(region.outputs) > MAX_ARRAYS:
        raise TraceError(f"it writes more than {MAX_ARRAYS} tensors")
    with beneath_autograd(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        scope = TracingScope(TorchDialect(device=torch.device("cpu")))
        values = arguments.values([scope.argument("an input", x.dtype, x.shape, None) for x in arguments.layouts])
        activations = {} if torch_compiler.rounds_every_value() else activations_in(region.nodes)
        for node in region.nodes:
            if node in activations:
                function, argument, factor = activations[node]
                found = scaled(apply(function, values[argument]), values[factor] if factor else 1)
            else:
                found = _lowered(scope, node, *map_arg((node.args, node.kwargs), values.get))
            # What follows a stored value must agree with it: a maximum must be one of the stored elements.
            is_rounded = node in region.outputs and not set(node.users).isdisjoint(region.nodes)
            values[node] = _as_declared(found, value_of(node), is_rounded or torch_compiler.rounds_every_value())
        results = [
            _in_memory_order(value, tensor)
            for node in region.outputs
            for value, tensor in zip(_listed(values[node]), tensors_of(node), strict=True)
        ]
        return scope.finish([result.node for result in results])


def _lowered(scope: TracingScope, node: Node, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem or node.target is torch_compiler.SEED:
        return args[0][args[1]]
    if node.target is torch_compiler.RANDOM:
        sizes, seed, _ = args
        matrix = scope.zeros((math.prod(sizes[:-1]), *sizes[-1:]), FLOAT32)  # so that the rows' axes can fold into one
        return training.uniform(matrix, seed).reshaped(sizes)
    if node.target is prims.iota.default:
        start, step = kwargs["start"], kwargs["step"]
        return making.arange(scope, start, start + args[0] * step, step, type_of(kwargs["dtype"]))
    if node.target is CONVERT:  # most of them come from torch's decompositions, and Inductor rounds at none
        return in_type(args[0], type_of(args[1]))
    return aten.lower(scope, node.target, args, dict(kwargs))


def _as_declared(found: Any, declared: Any, is_rounded: bool) -> Any:
    if isinstance(declared, tuple | list):
        return [_as_declared(one, other, is_rounded) for one, other in zip(found, declared, strict=True)]
    if found.sizes != shape_of(declared):
        raise TraceError(f"a value is {found.sizes} here, and {shape_of(declared)} in torch")
    found = in_type(found, dtype := type_of(declared.dtype))
    return found.converted(dtype) if is_rounded else found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _in_memory_order(value: Any, tensor: Any) -> Any:
    axes = axes_in_memory(tensor)
    return value if axes == tuple(range(len(axes))) else value.derived(Transpose(axes))
