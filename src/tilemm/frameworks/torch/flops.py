"""Tells torch's FLOP counter, and through it the compiler's estimates, what our ops cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.flop_counter import flop_registry, register_flop_formula

from tilemm.interop.torch_internals import active_dispatch_modes
from tilemm.ir.graph import Program, sources
from tilemm.ir.primitives import GroupedGram, Product
from tilemm.ir.shapes import Shape, infer_shapes


def count_flops(program: Program, array_shapes: Sequence[Shape]) -> Any:
    """Of its products alone, as torch counts. The sizes can be symbols."""
    shapes, total = infer_shapes(program, array_shapes), 0
    for position in sorted(sources(program.nodes, program.results)):
        node = program.nodes[position]
        if isinstance(node.op, Product):
            shape = shapes[position][1:] if isinstance(node.op, GroupedGram) else shapes[position]  # they share K
            total += 2 * math.prod(shape) * math.prod(node.op.depth(shapes[node.args[0]]))
    return total


def register_flops(op: Any, program_of: Callable[[str], Program]) -> None:
    def formula(arrays: Sequence[Any], ints: Any, floats: Any, text: str, out_shape: Any = None) -> Any:
        return count_flops(program_of(text), [tuple(shape) for shape in arrays])

    register_flop_formula(op)(formula)
    # A counter copies the formulas when it is made, and the call that defines the op can be inside one.
    for mode in active_dispatch_modes():
        if (formulas := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
            formulas.setdefault(op, flop_registry[op])
