"""Where a region ends: at the cut that sends the fewest bytes through memory.

A value that one side makes and the other reads is written and read once more, or only read if it is stored anyway.
An input that both sides read is read once more. So a norm after a product stays whole with Inductor, which needs
its input in any case, while the residual's sum before that norm comes inside.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import networkx
from torch.fx import Node

from tilemm.frameworks.torch.backend.nodes import Role, bytes_of, has_example
from tilemm.frameworks.torch.backend.outline import Outline

_INSIDE, _OUTSIDE = -1, -2


class _Net(NamedTuple):
    """It costs so much if its nodes are not all on one side."""

    nodes: tuple[int, ...]
    cost: int


def is_stored(node: Node, products: Sequence[Node], outline: Outline) -> bool:
    """Whether it reaches memory whoever computes it: what reads it cannot share a kernel with these products' maths."""
    return any(not shares_a_kernel(reader, products, outline) for reader in outline.readers(node))


def shares_a_kernel(node: Node, products: Sequence[Node], outline: Outline) -> bool:
    return outline.role[node].is_fusible and outline.anchor[node] in products


def cheapest_inside(products: Sequence[Node], possible: set[Node], outline: Outline) -> set[Node]:
    """Of the possible nodes, those that the region should own. It owns no transparent one."""
    nodes = outline.in_order({node for node in possible if not outline.is_transparent(node)})
    numbers = {node: _INSIDE if node in products else number for number, node in enumerate(nodes)}
    values = {outline.source(arg) for node in nodes if node not in products for arg in node.all_input_nodes}
    nets, needs = [], []
    for value in outline.in_order({*nodes, *filter(has_example, values)}):
        readers = [one for one in outline.readers(value) if one in numbers or shares_a_kernel(one, products, outline)]
        sides = {numbers.get(reader, _OUTSIDE) for reader in readers if reader not in products}
        if value in numbers:
            needs += [(side, numbers[value]) for side in sorted(sides - {_OUTSIDE})]
            sides.add(numbers[value])
        is_in_memory = value not in numbers or is_stored(value, products, outline)
        nets.append(_Net(tuple(sorted(sides)), bytes_of(value) * (1 if is_in_memory else 2)))
        if outline.role[value] is Role.REDUCTION and value in numbers:  # so that a tie leaves it to Inductor
            nets.append(_Net((_OUTSIDE, numbers[value]), 1))
    outside = _outside(tuple(net for net in nets if len(net.nodes) > 1), tuple(needs))
    inside = {node for node in nodes if numbers[node] not in outside}
    for node in reversed(nodes):  # a mask that only Inductor's part needs is Inductor's
        if outline.anchor[node] not in products and inside.isdisjoint(outline.readers(node)):
            inside.discard(node)
    return inside


@lru_cache(maxsize=1024)
def _outside(nets: tuple[_Net, ...], needs: tuple[tuple[int, int], ...]) -> frozenset[int]:
    """As few nodes as a minimum cut allows. Each pair of `needs` is a node, and one that must be inside if it is."""
    flow = networkx.DiGraph(needs)  # an edge with no capacity is never cut
    flow.add_nodes_from((_INSIDE, _OUTSIDE))
    for number, net in enumerate(nets):
        entrance, way_out = ("entrance", number), ("exit", number)
        flow.add_edge(entrance, way_out, capacity=net.cost)
        flow.add_edges_from(edge for node in net.nodes for edge in ((node, entrance), (way_out, node)))
    _, (_, outside) = networkx.minimum_cut(flow, _INSIDE, _OUTSIDE)
    return frozenset(node for node in outside if isinstance(node, int))
