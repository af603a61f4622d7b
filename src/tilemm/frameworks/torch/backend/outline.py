"""An FX graph as Inductor's kernels will divide it.

Products and opaque nodes keep their order. Each other node belongs to the latest of them that it waits for, its
anchor. The nodes of one anchor can run at once after it, so those of a product are its possible epilogue.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from torch.fx import Graph, Node

from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.nodes import Role, elements_of, has_example, is_widening, role_of

_SMALL = 64  # times smaller than the first product


class Outline:
    def __init__(self, graph: Graph) -> None:
        self.position: dict[Node, int] = {node: position for position, node in enumerate(graph.nodes)}
        self.role = {node: role_of(node) for node in self.position}
        self.anchor: dict[Node, Node] = {}
        self.anchored: dict[Node, list[Node]] = defaultdict(list)  # in order, and with the anchor itself
        self.latest_write: dict[Node, Node] = {}  # no read may move across one, although no edge says so
        write = first = next(iter(graph.nodes))
        for node in self.position:
            write = node if torch_compiler.mutates(node) else write
            if self.role[node].is_fusible:
                anchors = (write, *(self.anchor[arg] for arg in node.all_input_nodes))
                anchor = max(anchors, key=self.position.__getitem__)
            else:
                anchor = first if node.op in ("placeholder", "get_attr") else node
            self.anchor[node], self.latest_write[node] = anchor, write
            self.anchored[anchor].append(node)

    @cached_property
    def products(self) -> list[Node]:
        return [node for node, role in self.role.items() if role is Role.PRODUCT]

    def is_read_from_memory(self, node: Node) -> bool:
        """Whether something that no kernel of Inductor's can fuse reads it, or a view of it."""
        return any(
            self.is_read_from_memory(user) if self.role[user] is Role.VIEW else not self.role[user].is_fusible
            for user in node.users
        )

    def is_transparent(self, node: Node) -> bool:
        """It costs nothing to repeat, so each reader has its own, and none is ever stored."""
        return self.role[node] is Role.VIEW or (is_widening(node) and not self.is_read_from_memory(node))

    def source(self, node: Node) -> Node:
        while self.is_transparent(node):
            node = node.args[0]
        return node

    def readers(self, node: Node) -> Iterator[Node]:
        """Those that use its values, through any transparent nodes."""
        for user in node.users:
            if self.is_transparent(user):
                yield from self.readers(user)
            elif self.role[user] is not Role.NUMBER:
                yield user

    def in_order(self, nodes: set[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)


def hoist_early_products(graph: Graph) -> None:
    """Inductor moves each node down to its first reader, and so a rotary embedding's angles to after the first Q.

    A small product that waits for no other goes back up, so that what follows from it can be that Q's epilogue.
    """
    outline = Outline(graph)
    for product in outline.products[1:]:
        first = outline.products[0]
        is_small = has_example(product) and has_example(first) and elements_of(product) * _SMALL <= elements_of(first)
        if is_small and (late := _late_sources(product, first, outline)):
            for node in outline.in_order(late):
                first.prepend(node)


def _late_sources(product: Node, first: Node, outline: Outline) -> set[Node] | None:
    """With the product itself. None if they cannot all move before `first`."""
    found = [product]
    for node in found:
        found += {arg for arg in node.all_input_nodes if outline.position[arg] >= outline.position[first]} - set(found)
        if node is not product and not outline.role[node].is_fusible:
            return None
    return set(found) if outline.latest_write[product] is outline.latest_write[first] else None
