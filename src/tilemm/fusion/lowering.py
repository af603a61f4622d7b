"""How each primitive becomes part of a kernel: the views of its arguments that it needs, and the step that it makes."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilemm.errors import TraceError
from tilemm.fusion import views
from tilemm.fusion.emitter import Emitter, Term
from tilemm.fusion.formula import Step
from tilemm.fusion.pairings import Pairwise
from tilemm.fusion.views import Access, Misfit, View
from tilemm.ir import primitives
from tilemm.ir.dtypes import INT64, DType
from tilemm.ir.graph import MAX_OPERATIONS, Node
from tilemm.ir.ops import OPS
from tilemm.ir.reductions import REDUCTIONS
from tilemm.ir.rules import Primitive, missing_rule
from tilemm.ir.shapes import Shape

_MAX_TERMS = 16 * MAX_OPERATIONS


class Lowering(NamedTuple):
    # From the primitive, the node's view and shape, and the shape of an argument that it reads, to that one's view.
    # None if it takes no argument from the registers of its own launch.
    argument_view: Callable[[Any, View, Shape, Shape], View] | None
    # From the emitter, the primitive, the node's type, its view and those arguments, to the step that has its value.
    emit: Callable[[Emitter, Any, DType, View, list[Term]], int]


def _broadcast(op: Primitive, view: View, own: Shape, shape: Shape) -> View:
    return views.broadcast(view, shape)


def _unchanged(emitter: Emitter, op: Primitive, dtype: DType, view: View, args: list[Term]) -> int:
    return emitter.emitted[args[0]]


def _pointwise(emitter: Emitter, op: primitives.Pointwise, dtype: DType, view: View, args: list[Term]) -> int:
    types, result = OPS[op.function].types([(emitter.nodes[arg].dtype, emitter.nodes[arg].ndim) for arg, _ in args])
    values = tuple(emitter.value(arg, wanted.compute) for arg, wanted in zip(args, types, strict=True))
    return emitter.step(Step(op.function, values, result.compute))


_ZEROS = Lowering(None, lambda emitter, op, dtype, view, args: emitter.literal(0, dtype.compute))

LOWERINGS: dict[type[Primitive], Lowering] = {
    primitives.Array: Lowering(None, lambda emitter, op, dtype, view, _: emitter.input(Access(op.number, dtype, view))),
    primitives.Position: Lowering(
        None, lambda emitter, op, dtype, view, _: emitter.input(Access(None, INT64, (view[op.axis],)))
    ),
    primitives.Pointwise: Lowering(_broadcast, _pointwise),
    primitives.Convert: Lowering(_broadcast, lambda emitter, op, dtype, _, args: emitter.converted(args[0], dtype)),
    primitives.Broadcast: Lowering(
        _broadcast, lambda emitter, op, dtype, _, args: emitter.value(args[0], dtype.compute)
    ),
    primitives.Guessed: Lowering(_broadcast, _unchanged),  # but jobs.py stores it in two steps
    primitives.Upstream: _ZEROS,
    primitives.Zeros: _ZEROS,
    primitives.Reshape: Lowering(lambda op, view, own, shape: views.reshaped(shape, own, view), _unchanged),
    primitives.Transpose: Lowering(lambda op, view, *_: tuple(view[axis] for axis in op.inverse.axes), _unchanged),
    primitives.Index: Lowering(lambda op, view, _, shape: views.subscripted(op.subscripts, shape, view), _unchanged),
    # A product or a reduction is the kernel's own work, and is given to `emit_terms`. One over no elements is here.
    primitives.Matmul: _ZEROS,
    primitives.Gram: _ZEROS,
    primitives.Symmetric: _ZEROS,
    Pairwise: _ZEROS,
    **dict.fromkeys((primitives.GroupedMatmul, primitives.GroupedGram, primitives.Gathering), _ZEROS),
    primitives.Sorted: _ZEROS,
    primitives.Top: _ZEROS,
    primitives.Scatter: _ZEROS,
    primitives.ProductSum: _ZEROS,
    primitives.Reduce: Lowering(
        None, lambda emitter, op, dtype, view, _: emitter.literal(REDUCTIONS[op.kind].empty or 0, dtype)
    ),
}
LOWERED_ELSEWHERE = (
    *(primitives.Number, primitives.Literal, primitives.Size),  # on the host
    *(primitives.Detach, primitives.CustomGradient),  # rewrites/gradient_marks.py drops them
    primitives.Assemble,  # jobs.py stores it piece by piece
    primitives.Dequantize,  # rewrites/quantized.py expands it
    *(primitives.Dispatch, primitives.Combine),  # rewrites/routes.py expands them
    primitives.OneExpert,  # tracing/all_experts.py replaces it
    primitives.Take,  # `emit_terms` is given its table
)


def _lowering(op: Primitive) -> Lowering:
    if type(op) not in LOWERINGS:
        raise missing_rule(op, "lowering")
    return LOWERINGS[type(op)]


def arguments_of(nodes: Sequence[Node], shapes: Sequence[Shape], term: Term) -> list[Term]:
    node, view = nodes[term[0]], term[1]
    if isinstance(node.op, primitives.Take):
        return [(node.args[1], views.broadcast(view, shapes[node.args[1]]))]
    if not (argument_view := _lowering(node.op).argument_view):
        return []
    try:
        return [(arg, argument_view(node.op, view, shapes[term[0]], shapes[arg])) for arg in node.reads]
    except Misfit as misfit:
        misfit.position = term[0]
        raise


def expand(nodes: Sequence[Node], shapes: Sequence[Shape], root: Term, in_memory: Callable[[int], bool]) -> list[Term]:
    """The terms that the root is computed from, arguments first. It stops at nodes that are in memory."""
    wanted: dict[int, dict[View, None]] = {root[0]: {root[1]: None}}
    waiting, terms = [-root[0]], []
    while waiting:
        position = -heapq.heappop(waiting)
        for view in wanted.pop(position):
            terms.append((position, view))
            for arg, arg_view in () if in_memory(position) else arguments_of(nodes, shapes, (position, view)):
                if not nodes[arg].dtype.is_number:
                    if arg not in wanted:
                        heapq.heappush(waiting, -arg)
                    wanted.setdefault(arg, {})[arg_view] = None
        if len(terms) > _MAX_TERMS:
            raise TraceError("This function uses too many different slices of its values. Split it.")
    return terms[::-1]


def emit_terms(
    emitter: Emitter, shapes: Sequence[Shape], terms: Sequence[Term], given: Mapping[Term, Access | Step]
) -> None:
    """`given` has the terms that are read from memory, the tables of gathers, and the products and reductions."""
    for term in terms:
        if term in emitter.emitted:
            continue
        source, node = given.get(term), emitter.nodes[term[0]]
        if isinstance(source, Access) and source.indexed is not None:
            emitter.emitted[term] = emitter.gather(source, *arguments_of(emitter.nodes, shapes, term))
        elif isinstance(source, Access):
            emitter.emitted[term] = emitter.input(source)
        elif source:
            emitter.emitted[term] = emitter.step(source)
        else:
            args = arguments_of(emitter.nodes, shapes, term)
            emitter.emitted[term] = _lowering(node.op).emit(emitter, node.op, node.dtype, term[1], args)
