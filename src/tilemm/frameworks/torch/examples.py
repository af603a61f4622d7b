"""Under torch.compile sizes and numbers can be symbols. A derivative is made for their values in the call at hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilemm.errors import TraceError
from tilemm.ir.graph import Program
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.shapes import Shape, infer_shapes


def example(value: Any) -> Any:
    """A symbol's value in the call that is being traced. Unlike `int`, this does not fix it."""
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    if value.node.hint is None:
        raise TraceError("A size depends on a tensor's values, so it cannot be traced. Call tilemm outside that graph.")
    return value.node.hint


def examples_of(
    program: Program, shapes: Sequence[Shape], numbers: Sequence[Any]
) -> tuple[tuple[Shape, ...], tuple[Any, ...]]:
    if _has_symbols(shapes, ()):
        for shape in infer_shapes(program, shapes):
            for size in shape:  # the derivative depends on this, and asking makes torch check it
                bool(size > 1 or size == 1)
    return tuple(tuple(map(example, shape)) for shape in shapes), tuple(map(example, numbers))


def check_guards(program: Program, shapes: Sequence[Shape], numbers: Sequence[Any]) -> None:
    """Makes torch check the same before it reuses its graph."""
    if _has_symbols(shapes, numbers):
        guards_hold(program, infer_shapes(program, shapes), numbers)


def _has_symbols(shapes: Sequence[Shape], numbers: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.SymInt | torch.SymFloat) for values in (*shapes, numbers) for value in values)
