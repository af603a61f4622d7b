"""Looks at the joint graph of both passes, before torch divides it and decides what the forward pass saves."""

from __future__ import annotations

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from tilemm.frameworks.torch.backend.nodes import EXTREMES, Role, aten, bytes_of, has_example
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.frameworks.torch.backend.policy import LEFT_BECAUSE, Policy


def prepare(graph: Graph, policy: Policy) -> None:
    outline = Outline(graph)
    if not any(node.op == "placeholder" and "tangents" in node.name for node in graph.nodes):
        return
    for product in outline.products:
        if any(_is_compared(node, outline) for node in outline.anchored[product] if node.target in EXTREMES):
            # A backward pass that computes the product again must find the very same bits.
            product.meta[LEFT_BECAUSE] = "the backward pass looks for its maximum or minimum by value"
        elif not policy.refusal(product):
            _save_the_sum_instead(product, outline)


def _is_compared(extreme: Node, outline: Outline) -> bool:
    return any(reader.target is aten.eq.Tensor for reader in outline.readers(extreme))


def _save_the_sum_instead(product: Node, outline: Outline) -> None:
    """torch may save a product, and add its residual again in the backward pass. The op would then store both."""
    last = product
    while len(readers := list(outline.readers(last))) == 1 and outline.anchor[readers[0]] is product:
        if outline.role[last := readers[0]] is not Role.POINTWISE or not has_example(last):
            return
    is_a_sum = last.target is aten.add.Tensor and bytes_of(last) <= bytes_of(product)
    if is_a_sum and "recompute" not in last.meta:  # as a checkpoint's nodes have
        last.meta["recompute"] = CheckpointPolicy.MUST_SAVE
