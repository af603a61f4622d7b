"""Grows a product into the regions that could take its place."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.boundary import cheapest_inside
from tilemm.frameworks.torch.backend.nodes import (
    CONVERT,
    MAKERS,
    Role,
    aten,
    bytes_of,
    elements_of,
    has_example,
    operands_of,
    shape_of,
    strides_of,
    tensors_of,
    value_of,
)
from tilemm.frameworks.torch.backend.outline import Outline

MOST_PRODUCTS = 4  # that one kernel can sum
_LONGEST_WAIT = 8  # in products and opaque nodes. A product that waits keeps its operands in memory.


@dataclass(frozen=True)
class Region:
    products: tuple[Node, ...]  # in order. The op runs where the last one did.
    own: tuple[Node, ...]  # the nodes that only the op computes from now on
    nodes: tuple[Node, ...]  # those, and the ones that it repeats for itself
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def regions_of(product: Node, outline: Outline, free: Container[Node]) -> Iterator[Region]:
    """The largest first. `free` has the earlier products that could join it."""
    seen = set()
    siblings = _with_siblings(product, outline, free)
    for products in dict.fromkeys((_with_sharers(siblings, outline, free), siblings, (product,))):
        growth = _Growth(products, outline)
        for reduces in (True, False):
            region = growth.region(cheapest_inside(products, growth.epilogue(reduces), outline))
            if region.own not in seen:
                seen.add(region.own)
                yield region


def _with_siblings(product: Node, outline: Outline, free: Container[Node]) -> tuple[Node, ...]:
    """With the earlier products of its size whose results meet its own, as in a gated pair or a sum."""
    found = [product]
    for known in found:
        for node in outline.anchored[known]:
            for anchor in (outline.anchor[arg] for arg in node.all_input_nodes if outline.role[node].is_fusible):
                is_new = anchor in free and anchor not in found and len(found) < MOST_PRODUCTS
                if is_new and _are_alike(anchor, product) and _can_wait(anchor, found, outline):
                    found.append(anchor)
    return tuple(outline.in_order(set(found)))


def _with_sharers(products: tuple[Node, ...], outline: Outline, free: Container[Node]) -> tuple[Node, ...]:
    """With the products just before them that have the same first operand, as Q and K have V's."""
    found, rows = list(reversed(products)), _rows_of(products[-1], outline)
    for other in reversed(outline.products[: outline.products.index(products[0])]):
        if not (other in free and _rows_of(other, outline) == rows and _can_wait(other, found, outline)):
            break
        if len(found) < MOST_PRODUCTS:
            found.append(other)
    return tuple(reversed(found))


def _rows_of(product: Node, outline: Outline) -> Hashable:
    first = operands_of(product)[0]
    return outline.source(first), shape_of(value_of(first)), strides_of(value_of(first))


def _are_alike(one: Node, other: Node) -> bool:
    kinds = {(value_of(node).dtype, value_of(node).device, elements_of(node)) for node in (one, other)}
    return len(kinds) == 1


def _can_wait(product: Node, others: list[Node], outline: Outline) -> bool:
    """Whether it can run with the first of the others, which is the last in the graph."""
    last = outline.position[others[0]]
    between = [anchor for anchor in outline.anchored if outline.position[product] < outline.position[anchor] < last]
    if len(between) > _LONGEST_WAIT or outline.latest_write[product] is not outline.latest_write[others[0]]:
        return False
    return all(
        user not in others and (anchor is product or anchor in others or outline.position[anchor] > last)
        for node in outline.anchored[product]
        for user in node.users
        for anchor in [outline.anchor[user]]
    )


class _Growth:
    def __init__(self, products: tuple[Node, ...], outline: Outline) -> None:
        self._products, self._outline = products, outline
        self._device, self._elements = value_of(products[0]).device, max(map(elements_of, products))
        self._after = outline.in_order({node for product in products for node in outline.anchored[product]})

    def epilogue(self, reduces: bool) -> set[Node]:
        """All that could run on the products' tiles, or on the results of reductions of those."""
        outline, found = self._outline, set(self._products)
        reduced: set[Node] = set()
        for node in self._after:
            role = outline.role[node]
            args = [arg for arg in node.all_input_nodes if outline.anchor[arg] in self._products]
            if node in found or role is Role.NUMBER or not found.issuperset(args) or not self._suits(node):
                continue
            if role is Role.REDUCTION:
                fits = reduces and reduced.isdisjoint(args)
            elif role is Role.VIEW:
                fits = True
            elif node.target is aten.cat.default:
                fits = len(args) == len(node.all_input_nodes) and reduced.isdisjoint(args)
            else:
                sizes = [elements_of(outline.source(arg)) for arg in args]
                largest = max(*sizes, elements_of(outline.anchor[node]))
                fits = elements_of(node) <= (min(sizes) if reduced.intersection(args) else largest)
            if fits:
                found.add(node)
                reduced |= {node} if role is Role.REDUCTION or reduced.intersection(args) else set()
        return found | {one for node in found for arg in node.all_input_nodes for one in self._drawing_of(arg)}

    def _suits(self, node: Node) -> bool:
        nodes = (node, *node.all_input_nodes)
        are_plain = all(tensors_of(one) or isinstance(value_of(one), torch.SymInt | int) for one in nodes)
        tensors = [tensor for one in nodes for tensor in tensors_of(one)]
        return are_plain and all(map(has_example, nodes)) and all(tensor.device == self._device for tensor in tensors)

    def _drawing_of(self, mask: Node) -> list[Node]:
        """The nodes that draw a dropout's mask, if the region can be the only one to draw it.

        Our generator is not Inductor's, so nothing else may draw the same mask again, as a checkpoint does.
        """
        outline, chain = self._outline, [mask]
        last = outline.position[self._products[-1]]
        if mask.target is not aten.gt.Scalar or outline.anchor[mask] in self._products:
            return []
        while chain[-1].target is not torch_compiler.RANDOM:
            chain.append(chain[-1].args[0])
            if chain[-1].target not in (CONVERT, torch_compiler.RANDOM) or len(chain[-1].users) > 1:
                return []
        _, seed, distribution = chain[-1].args
        if distribution != "rand" or seed.target is not torch_compiler.SEED or len(seed.users) > 1:
            return []
        seeds = seed.args[0]
        is_fresh = seeds.target is torch_compiler.SEEDS and all(use.target is seed.target for use in seeds.users)
        is_used_later = all(outline.position[outline.anchor[user]] >= last for user in mask.users)
        return [*chain, seed] if is_fresh and is_used_later and all(map(self._suits, chain)) else []

    def region(self, own: set[Node]) -> Region:
        outline, nodes = self._outline, set(own)
        waiting = [(arg, node) for node in own for arg in node.all_input_nodes]
        while waiting:
            arg, reader = waiting.pop()
            if arg in nodes:
                continue
            is_operand = outline.role[reader] is Role.PRODUCT and arg in reader.args[-2:]
            if self._is_a_view(arg) or (not is_operand and self._is_worth_repeating(arg)):
                nodes.add(arg)
                waiting += [(one, reader if is_operand else arg) for one in arg.all_input_nodes]
        outputs = {node for node in own if not own.issuperset(outline.readers(node))}
        ordered = outline.in_order(nodes)
        inputs = dict.fromkeys(arg for node in ordered for arg in node.all_input_nodes if arg not in nodes)
        return Region(self._products, *map(tuple, (outline.in_order(own), ordered, inputs, outline.in_order(outputs))))

    def _is_a_view(self, node: Node) -> bool:
        """An item of a reduction's results is none, since repeating it would repeat the reduction."""
        if self._outline.role[node] is not Role.VIEW or not self._suits(node):
            return False
        return self._outline.role[node.args[0]] is not Role.REDUCTION or self._outline.anchor[node] in self._products

    def _is_worth_repeating(self, node: Node) -> bool:
        if self._outline.is_transparent(node) and node.target is CONVERT:
            return self._suits(node)
        return self._can_repeat(node) and sum(map(bytes_of, self._reads_to_repeat(node))) < 2 * max(1, bytes_of(node))

    def _can_repeat(self, node: Node) -> bool:
        outline = self._outline
        if outline.role[node] is not Role.POINTWISE or node.target in (torch_compiler.RANDOM, torch_compiler.SEED):
            return False
        if outline.latest_write[node] is not outline.latest_write[self._products[-1]] or not self._suits(node):
            return False
        if node.target in MAKERS:
            return True
        # A small value would be worked out again for each element that it is broadcast to.
        is_cheap = node.target is CONVERT or 2 * elements_of(node) >= self._elements
        is_anothers = outline.role[outline.anchor[node]] is Role.PRODUCT
        return is_cheap and not is_anothers and not outline.is_read_from_memory(node)

    def _reads_to_repeat(self, node: Node) -> set[Node]:
        found, seen, waiting = set(), set(), list(node.all_input_nodes)
        while waiting:
            if (arg := self._outline.source(waiting.pop())) not in seen:
                seen.add(arg)
                waiting += arg.all_input_nodes if self._can_repeat(arg) else ()
                found |= set() if self._can_repeat(arg) else {arg}
        return found
