"""Moves an RMS norm's scale past the products that read its result: `(h * r * gain) @ w` is `r * ((h * gain) @ w)`.

The product that makes h can then store `h * gain` and sum the squares, and no kernel has to read h for the norm.
A result that is saved for a backward pass has to exist, so its norm stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.nodes import (
    CONVERT,
    RESHAPES,
    Role,
    aten,
    has_example,
    is_widening,
    operands_of,
    shape_of,
    value_of,
)
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.frameworks.torch.backend.replacing import added

_WIDE_RANGES = (torch.bfloat16, torch.float32, torch.float64)  # in float16, an h that is not scaled could overflow


class Norm(NamedTuple):
    scaling: Node  # h * r
    values: Node  # h
    scale: Node  # r
    before: Node  # the product that makes h
    after: tuple[Node, ...]  # the products that read the result


def norms_in(graph: Graph) -> Iterator[Norm]:
    scales = graph.find_nodes(op="call_function", target=aten.rsqrt.default)
    if not scales or torch_compiler.rounds_every_value():
        return
    outline = Outline(graph)
    for scale in scales:
        squared = _normalised_by(scale)
        if not squared or outline.role[before := outline.anchor[squared]] is not Role.PRODUCT:
            continue
        for scaling in (user for user in scale.users if user.target is aten.mul.Tensor):
            values = next((arg for arg in scaling.all_input_nodes if _narrow(arg) is _narrow(squared)), None)
            if values and _can_stand_for(values, scaling) and (after := _products_after(scaling)):
                yield Norm(scaling, values, scale, before, tuple(outline.in_order(after)))


def move_scale(graph: Graph, norm: Norm) -> list[Node]:
    """Gives the products that are now in the place of `norm.after`."""
    norm.scaling.replace_all_uses_with(norm.values)
    graph.erase_node(norm.scaling)
    products = []
    for product in norm.after:
        add = partial(added, graph, product)
        with graph.inserting_before(product):
            products.append(bare := add(aten.mm.default, *operands_of(product)))
            result = add(aten.mul.Tensor, bare, add(aten.reshape.default, norm.scale, [-1, 1]))
            if product.target is aten.addmm.default:
                result = add(aten.add.Tensor, result, product.args[0])
            if value_of(result).dtype is not value_of(product).dtype:
                result = add(CONVERT, result, value_of(product).dtype)
        bare.meta = product.meta | bare.meta
        product.replace_all_uses_with(result)
        graph.erase_node(product)
    return products


def _normalised_by(scale: Node) -> Node | None:
    """The h of `rsqrt(mean(h * h) + eps)`. Any other scale could be what keeps the products in range."""
    total = scale.args[0]
    if total.target not in (aten.add.Tensor, aten.add.Scalar) or total.kwargs or isinstance(total.args[1], Node):
        return None
    if (mean := total.args[0]).target is not aten.mean.dim or not has_example(squares := mean.args[0]):
        return None
    is_of_rows = tuple(mean.args[1] or ()) in ((-1,), (value_of(squares).ndim - 1,))
    is_square = squares.target is aten.pow.Tensor_Scalar and squares.args[1] == 2
    is_square |= squares.target is aten.mul.Tensor and _narrow(squares.args[0]) is _narrow(squares.args[1])
    return squares.args[0] if is_square and is_of_rows and value_of(mean).ndim == value_of(squares).ndim else None


def _narrow(value: Any) -> Any:
    """Model code often widens one tensor several times."""
    return value.args[0] if isinstance(value, Node) and is_widening(value) else value


def _can_stand_for(values: Node, scaling: Node) -> bool:
    one, other = value_of(values), value_of(scaling)
    return bool(one.dtype is other.dtype and one.dtype in _WIDE_RANGES and one.is_contiguous())


def _products_after(scaling: Node) -> set[Node]:
    """None of them, unless each way from here leads through gains, casts and reshapes to a product's first operand."""
    found, waiting = set(), [scaling]
    while waiting:
        for user in (node := waiting.pop()).users:
            if user.args.count(node) != 1 or user.kwargs or not has_example(user):
                return set()
            if user.target in (aten.mm.default, aten.addmm.default) and operands_of(user)[0] is node:
                found.add(user)
            elif _keeps_the_scale(user, node):
                waiting.append(user)
            else:
                return set()
    return found


def _keeps_the_scale(user: Node, node: Node) -> bool:
    """Whether a row of its result is one of the node's, and grows in step with that."""
    if user.target not in (*RESHAPES, CONVERT, aten.mul.Tensor) or value_of(user).dtype not in _WIDE_RANGES:
        return False
    if user.target is aten.mul.Tensor:  # by a vector, which so cannot hold the scale again
        others = [value_of(arg) for arg in user.all_input_nodes if arg is not node]
        return all(isinstance(other, torch.Tensor) and other.ndim == 1 < value_of(node).ndim for other in others)
    return shape_of(value_of(user))[-1:] == shape_of(value_of(node))[-1:]
