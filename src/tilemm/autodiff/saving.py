"""Chooses which of the forward pass's values the backward pass reads from memory."""

from __future__ import annotations

from collections.abc import Collection

from tilemm.ir.dtypes import DType
from tilemm.ir.graph import pointwise_sources
from tilemm.ir.ops import OPS, Rule
from tilemm.ir.primitives import Array, Pointwise, Product, Reduce, Take
from tilemm.ir.values import Scope


def choose_saved(
    joint: Scope,
    forward_nodes: int,
    gradients: Collection[int],
    results: Collection[int],
    operands: Collection[int],
    unsaved: Collection[int],
    forced: Collection[int],
) -> dict[int, DType]:
    """The forward nodes that the backward pass reads from memory, with their types there. It recomputes the rest.

    `joint` has both passes, the forward one first. The `results` and the products' `operands` are in memory anyway.
    Nothing `unsaved` is chosen, and all that is `forced` is, if the backward pass reads it.
    """
    nodes, shapes = joint.nodes, joint.shapes
    costly: set[int] = set()  # to recompute
    too_large: set[int] = set()  # to save
    for position, node in enumerate(nodes[:forward_nodes]):
        if node.op.sums or costly.intersection(node.reads):
            costly.add(position)
        if position in unsaved or (not node.op.sums and too_large.intersection(node.reads)):
            too_large.add(position)
    # Rounded logits beside their unrounded logsumexp would give probabilities that do not add up to 1.
    reduced = [node.args[0] for node in nodes[:forward_nodes] if isinstance(node.op, Reduce) and node.op.kind != "sum"]
    gathered = [position for position, node in enumerate(nodes[:forward_nodes]) if isinstance(node.op, Take)]
    delicate = {*pointwise_sources(nodes, reduced), *gathered} - set(operands)

    def is_saved(position: int) -> bool:
        node = nodes[position]
        if position in forced:
            return True
        if position >= forward_nodes or position in too_large or isinstance(node.op, Array) or not node.op.is_saved:
            return False
        # Rounding its arguments could change a mask.
        is_mask = isinstance(node.op, Pointwise) and OPS[node.op.function].rule is Rule.COMPARE
        at_hand = position in results and position not in delicate
        return node.op.sums or position in operands or (position in costly and (is_mask or at_hand))

    # The nodes that the backward pass needs, each with its readers. One past the last node stands for the caller.
    readers: dict[int, set[int]] = {gradient: {len(nodes)} for gradient in gradients}
    for position in reversed(range(len(nodes))):
        if position in readers and not is_saved(position):
            for arg in nodes[position].reads:
                readers.setdefault(arg, set()).add(position)

    def latest(position: int) -> int:
        """Of `x @ w + bias`, the sum is saved: the backward pass needs nothing before it."""
        while len(readers[position]) == 1:
            (reader,) = readers[position]
            is_pointwise = reader < forward_nodes and isinstance(nodes[reader].op, Pointwise)
            if not is_pointwise or shapes[reader] != shapes[position]:
                break
            position = reader
        return position

    in_memory_anyway = {*results, *operands}
    movable = {p for p in readers if isinstance(nodes[p].op, Product)} - in_memory_anyway
    saved = {latest(p) if p in movable else p for p in readers if is_saved(p)}
    return {p: nodes[p].dtype.compute if p in delicate else nodes[p].dtype for p in sorted(saved)}
