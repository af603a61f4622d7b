"""Traces a call whose arrays may have no values yet, so that a framework can record its Program and run it later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tilemm.autodiff.derivatives import pullback, pushforward
from tilemm.autodiff.passes import Gradient
from tilemm.backends.base import blank_view
from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.ir.dtypes import ResultTypes
from tilemm.ir.graph import Program
from tilemm.ir.primitives import Array
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.shapes import Shape
from tilemm.ir.values import as_number
from tilemm.plan.tensors import Layout
from tilemm.runtime.binding import Binder, shapes_and_numbers
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.outside import changed_while_traced, selects_trace
from tilemm.tracing.pytree import substituted
from tilemm.tracing.trace import ArraySpec, Trace

Describe = Callable[[Any], ArraySpec | None]  # None for what is not one of the framework's arrays


class Deferred(NamedTuple):
    trace: Trace
    shapes: list[Shape]  # of the program's nodes
    arrays: list[Any]
    numbers: list[Any]  # all of the program's: the call's, and then those of its globals and closure

    @property
    def program(self) -> Program:
        return self.trace.program

    @property
    def array_shapes(self) -> tuple[Shape, ...]:
        nodes = enumerate(self.program.nodes)
        shapes = {node.op.number: self.shapes[position] for position, node in nodes if isinstance(node.op, Array)}
        return tuple(shapes[number] for number in range(len(shapes)))

    def returned(self, results: Sequence[Any]) -> Any:
        return self.trace.returned(results)


def defer(
    binder: Binder, arguments: Any, describe: Describe, library: str, dtype: ResultTypes, dialect: Dialect
) -> Deferred:
    """`arguments` is (args, kwargs)."""
    arrays, with_specs = split(arguments, describe, library)
    trace, shapes = binder.trace(with_specs[0], with_specs[1], dtype, dialect)
    outside = trace.outside_numbers()
    if outside is None:
        raise changed_while_traced()
    return Deferred(trace, shapes, arrays, shapes_and_numbers(with_specs)[1] + outside)


def split(arguments: Any, describe: Describe, library: str) -> tuple[list[Any], Any]:
    """The arrays, and the arguments with a spec in place of each."""
    arrays = []

    def replaced(leaf: Any) -> Any:
        if selects_trace(leaf) or as_number(leaf) is not None:
            return leaf
        if spec := describe(leaf):
            arrays.append(leaf)
            return spec
        raise DTypeError(
            f"This call has {library} arrays, and also a {type(leaf).__module__}.{type(leaf).__qualname__}. "
            "Convert all its arrays to one kind, so that one stream orders them and one allocator makes the result."
        )

    return arrays, substituted(arguments, replaced)


def check_mapped_axes(program: Program, ranks: Sequence[int], axes: Sequence[int | None]) -> None:
    """vmap maps the parts of a quantised array, whose last two axes are not the array's own."""
    nodes = program.nodes
    for part in (nodes[arg].op for node in nodes if isinstance(node.op, Dequantize) for arg in node.args):
        if isinstance(part, Array) and axes[part.number] in (ranks[part.number] - 2, ranks[part.number] - 1):
            raise ShapeError(
                "vmap maps one of the last two axes of a quantised array. Map an axis before those, "
                "or map its .dequantize()."
            )


def refuse_out(out: Any, library: str) -> None:
    if out is not None:
        raise TraceError(f"{library} arrays cannot be written to, so out= is refused. Use the returned array.")


def with_host_arrays(arguments: Any, describe: Describe, library: str) -> Any:
    """For `explain` and `source`: NumPy arrays of the same shapes and types, whose memory is never touched."""

    def blank(leaf: Any) -> Any:
        return blank_view(Layout.contiguous(leaf.shape, leaf.dtype)) if isinstance(leaf, ArraySpec) else leaf

    return substituted(split(arguments, describe, library)[1], blank)


gradient_of = lru_cache(maxsize=1024)(Gradient)
pullback_of = lru_cache(maxsize=1024)(pullback)
pushforward_of = lru_cache(maxsize=1024)(pushforward)
