"""Moves slices from a product's result to its operands, ahead of differentiation.

`(x @ w)[:, :n]` becomes `x @ w[:, :n]`. So the halves of a gated unit are products of their own, which the forward
kernel can save and the backward pass can write straight into the halves of the weight's gradient. And a loss on
`logits[:, :-1]` needs no gradient of the whole logits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilemm.ir.builder import Builder
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Convert, Detach, GroupedMatmul, Index, Matmul, Pointwise, Reduce, Top
from tilemm.ir.shapes import Shape
from tilemm.ir.subscripts import WHOLE

Cut = tuple[Any, ...]  # a (start, stop, step) for each axis


def push_slices(builder: Builder, results: Sequence[int]) -> list[int]:
    """Adds the rewritten nodes to the builder, and returns the new results."""
    nodes, shapes = list(builder.nodes), builder.shapes

    def whole(position: int) -> Cut:
        return (WHOLE,) * nodes[position].ndim

    def passes_on(node: Node) -> bool:
        return isinstance(node.op, Pointwise | Convert | Detach | Matmul | GroupedMatmul)

    def needs(position: int, cut: Cut) -> list[tuple[int, Cut] | None]:
        """What it takes of each argument. None for a number, and for a node that only lends its shape."""
        node = nodes[position]
        if isinstance(node.op, Index) and passes_on(nodes[node.args[0]]):
            return [(node.args[0], tuple(_as_slice(entry) for entry in node.op.subscripts if entry is not None))]
        pointwise = passes_on(node) and not isinstance(node.op, Matmul | GroupedMatmul)
        return [
            (arg, _broadcast(cut, shapes[position], shapes[arg]) if pointwise else whole(arg))
            if not nodes[arg].dtype.is_number and (arg in node.reads or isinstance(node.op, Reduce | Top))
            else None
            for arg in node.args
        ]

    wanted = {result: {whole(result): None} for result in results}
    for position in reversed(range(len(nodes))):
        for cut in wanted.get(position, ()):
            for arg, part in filter(None, needs(position, cut)):
                wanted.setdefault(arg, {})[part] = None

    def sliced(position: int, cut: Cut) -> int:
        node = builder.nodes[position]
        return position if set(cut) <= {WHOLE} else builder.add(Index(cut), (position,), node.dtype, node.name)

    made: dict[tuple[int, Cut], int] = {}
    for position in sorted(wanted):
        node = nodes[position]
        for cut in wanted[position]:
            args = [made[need] if need else arg for arg, need in zip(node.args, needs(position, cut), strict=True)]
            if isinstance(node.op, Index) and passes_on(nodes[node.args[0]]):
                rest = tuple(map(_after_its_slice, node.op.subscripts))
                made[position, cut] = sliced(sliced(args[0], rest), cut)
                continue
            if isinstance(node.op, Matmul):
                args = list(map(sliced, args, _operand_cuts(cut, shapes[position], *(shapes[arg] for arg in args))))
            if isinstance(node.op, GroupedMatmul):  # its groups count from the first row, so only columns can move
                args[1] = sliced(args[1], (WHOLE, WHOLE, cut[1]))
            remade = builder.add(node.op, tuple(args), node.dtype, node.name)
            remade = sliced(remade, (cut[0], WHOLE)) if isinstance(node.op, GroupedMatmul) else remade
            made[position, cut] = remade if passes_on(node) else sliced(remade, cut)
    return [made[result, whole(result)] for result in results]


def _as_slice(entry: Any) -> Any:
    return entry if isinstance(entry, tuple) else (entry, entry + 1 or None, None)


def _after_its_slice(entry: Any) -> Any:
    """What is left to do of a subscript, once `_as_slice` has been taken."""
    if entry is None:
        return None
    return WHOLE if isinstance(entry, tuple) else 0


def _broadcast(cut: Cut, shape: Shape, argument: Shape) -> Cut:
    skipped = len(shape) - len(argument)
    axes = zip(cut[skipped:], shape[skipped:], argument, strict=True)
    return tuple(entry if own == size else WHOLE for entry, size, own in axes)


def _operand_cuts(cut: Cut, shape: Shape, a: Shape, b: Shape) -> tuple[Cut, Cut]:
    batch = list(cut)
    column = (batch.pop(),) if len(b) > 1 else ()
    row = (batch.pop(),) if len(a) > 1 else ()
    a_batch, b_batch = (_broadcast(tuple(batch), shape[: len(batch)], operand[:-2]) for operand in (a, b))
    return (*a_batch, *row, WHOLE), (*b_batch, WHOLE, *column)
