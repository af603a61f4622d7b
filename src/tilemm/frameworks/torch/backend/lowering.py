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
from tilemm.frameworks.torch.backend.nodes import CONVERT, prims, shape_of, strides_of, tensors_of, value_of
from tilemm.frameworks.torch.backend.regions import Region
from tilemm.frameworks.torch.op import example
from tilemm.interop import aten
from tilemm.interop.aten.table import in_type, scaled, type_of
from tilemm.interop.torch_dialect import TorchDialect
from tilemm.interop.torch_internals import beneath_autograd
from tilemm.ir.dtypes import FLOAT32
from tilemm.ir.graph import MAX_ARRAYS, Program
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.primitives import Transpose
from tilemm.ir.shapes import infer_shapes
from tilemm.ir.values import apply
from tilemm.plan.tensors import Layout
from tilemm.tracing import making, training
from tilemm.tracing.scope import TracingScope


def arrays_of(region: Region) -> list[Node]:
    return [node for node in region.inputs if tensors_of(node)]


def numbers_of(region: Region) -> list[Node]:
    return [node for node in region.inputs if not tensors_of(node)]


def layout_of(tensor: Any) -> Layout:
    return Layout(shape_of(tensor), strides_of(tensor), type_of(tensor.dtype))


def axes_in_memory(tensor: Any) -> tuple[int, ...]:
    """The outermost first. The op's results are contiguous, so it gives each with its axes in this order."""
    shape, strides = shape_of(tensor), strides_of(tensor)
    moving = iter(sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis]))
    return tuple(next(moving) if size > 1 else axis for axis, size in enumerate(shape))


def signature_of(region: Region) -> Hashable:
    """Equal for regions that have one program and one plan, as those of identical layers do."""
    numbers = {node: f"%{number}" for number, node in enumerate((*region.inputs, *region.nodes))}

    def form(node: Node) -> Any:
        return tuple(map(layout_of, tensors_of(node))) or example(value_of(node))

    steps = [(node.target, repr(map_arg((node.args, node.kwargs), numbers.get)), form(node)) for node in region.nodes]
    return tuple(map(form, region.inputs)), tuple(steps), tuple(map(numbers.get, region.outputs))


def program_of(region: Region) -> Program:
    if max(len(arrays_of(region)), len(region.outputs)) > MAX_ARRAYS:
        raise TraceError(f"it reads or writes more than {MAX_ARRAYS} tensors")
    with beneath_autograd(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        scope = TracingScope(TorchDialect(device=torch.device("cpu")))
        values: dict[Node, Any] = {}
        for number, node in enumerate(arrays_of(region)):
            shape, _, dtype, _ = layout_of(value_of(node))
            values[node] = scope.argument(f"input {number}", dtype, shape, None)
        for number, node in enumerate(numbers_of(region)):
            values[node] = scope.wrap(scope.number(f"size {number}", int(example(value_of(node)))))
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


def check_symbols(program: Program, region: Region) -> None:
    """Raises unless the program holds for all sizes that the graph does. A new guard would cost the user a compile."""
    tensors = [value_of(node) for node in arrays_of(region)]
    numbers = [value_of(node) for node in numbers_of(region)]
    if not numbers and all(type(size) is int for tensor in tensors for size in tensor.shape):
        return
    with torch_compiler.watching_guards(tensors) as asked:
        guards_hold(program, infer_shapes(program, [tuple(tensor.shape) for tensor in tensors]), numbers)
    if asked:
        raise TraceError(f"it would hold only while {asked[0]} stays as it is")
