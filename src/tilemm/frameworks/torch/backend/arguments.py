"""The op's arguments for some inputs of a graph. A Program has its sizes from its arrays, and from nothing else."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilemm.errors import TraceError
from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.nodes import aten, shape_of, strides_of, tensors_of, value_of
from tilemm.frameworks.torch.examples import example
from tilemm.interop.aten.table import type_of
from tilemm.ir.dtypes import BOOL
from tilemm.ir.graph import MAX_ARRAYS, Program
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.shapes import infer_shapes
from tilemm.plan.tensors import Layout


def layout_of(tensor: Any) -> Layout:
    return Layout(shape_of(tensor), strides_of(tensor), type_of(tensor.dtype))


class Arguments:
    """The tensors among the inputs, and then a carrier for each size that none of those has."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.tensors = [node for node in inputs if tensors_of(node)]
        self.shapes = [tuple(value_of(node).shape) for node in self.tensors]  # with their symbols
        self.layouts = [layout_of(value_of(node)) for node in self.tensors]
        self._carried: list[Node] = []
        self._axes = {node: self._axes_for(node) for node in inputs if not tensors_of(node)}
        if len(self.shapes) > MAX_ARRAYS:
            raise TraceError(f"it reads more than {MAX_ARRAYS} tensors")

    def _axes_for(self, node: Node) -> Sequence[tuple[int, int]]:
        """Those of which it is the product, each as an argument's number and an axis of that."""
        number = value_of(node)
        axes = [(i, axis) for i, shape in enumerate(self.shapes) for axis, n in enumerate(shape) if type(n) is not int]
        for factors in (*itertools.combinations(axes, 1), *itertools.combinations(axes, 2)):
            if statically_known_true(math.prod(self.shapes[i][axis] for i, axis in factors) == number):
                return factors
        if not statically_known_true(number >= 0):
            raise TraceError(f"it takes the number {number}, which is no size")
        self._carried.append(node)
        self.shapes.append((number,))
        self.layouts.append(Layout((int(example(number)),), (0,), BOOL))
        return [(len(self.shapes) - 1, 0)]

    def values(self, stand_ins: Sequence[Any]) -> dict[Node, Any]:
        """Of the inputs, in a trace that has a stand-in for each argument."""
        sizes = {node: [stand_ins[i].shape[axis] for i, axis in axes] for node, axes in self._axes.items()}
        found = {node: math.prod(others, start=first) for node, (first, *others) in sizes.items()}
        return found | dict(zip(self.tensors, stand_ins, strict=False))

    def nodes(self, add: Callable[..., Node]) -> list[Node]:
        """`add` puts a call into the graph. A carrier takes one byte."""
        if not self._carried:
            return self.tensors
        byte = add(aten.empty.memory_format, [1], dtype=torch.bool, device=value_of(self.tensors[0]).device)
        return [*self.tensors, *(add(aten.expand.default, byte, [size]) for size in self._carried)]

    def check(self, program: Program, may_be_bounded: bool = False) -> None:
        """Raises unless the program holds for all sizes that the graph does, or for all within some bounds.

        torch would have to compile again for each size outside. It learns of bounds only through the op's autograd.
        """
        if all(type(size) is int for shape in self.shapes for size in shape):
            return
        with torch_compiler.watching_guards(value_of(self.tensors[0])) as asked:
            guards_hold(program, infer_shapes(program, self.shapes), ())
        for condition in asked:
            if not (may_be_bounded and getattr(condition, "rel_op", "") in ("<", "<=", ">", ">=")):
                raise TraceError(f"it would hold only while {condition} stays as it is")
