"""Has products read the parts of a concatenation where they lie, so that it is never written.

Where one product makes Q, K and V, attention's backward pass gives three gradients, and torch copies them side by side
for that product's own. Instead the input's gradient becomes a sum of three products, and the weight's three results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tilemm.frameworks.torch.backend.arguments import layout_of
from tilemm.frameworks.torch.backend.costs import cublas_time
from tilemm.frameworks.torch.backend.nodes import RESHAPES, Role, aten, bytes_of, operands_of, value_of
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.frameworks.torch.backend.regions import MOST_PRODUCTS
from tilemm.frameworks.torch.backend.replacing import added
from tilemm.interop.torch_internals import without_modes
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.plan.estimates import BYTES_A_MICROSECOND, SHORTEST_KERNEL

_KERNELS_OF_A_SUM = 2  # Inductor sums long columns in two steps


class Part(NamedTuple):
    node: Node
    views: tuple[tuple[Any, list[int]], ...]  # the ops that turn it into its columns of the matrix, with their argument
    example: Any  # of those columns, with no memory

    def then(self, op: Any, argument: list[int]) -> Part:
        return Part(self.node, (*self.views, (op, argument)), op(self.example, argument))


class Join(NamedTuple):
    steps: list[Node]  # from the concatenation to the matrix that the products read
    parts: list[Part]
    readers: list[Node]


def read_parts_in_place(graph: Graph, policy: Policy) -> None:
    with without_modes():
        joins = [join for join in _joins_in(graph) if _is_taken(join, policy)]
    replaced: set[Node] = set()
    for join in joins:
        if replaced.isdisjoint(join.readers):  # a product can read two of them
            replaced.update(join.readers)
            _dissolve(graph, join)


def _is_taken(join: Join, policy: Policy) -> bool:
    products = [reader for reader in join.readers if reader.target is aten.mm.default]
    return bool(products) and not any(map(policy.refusal, products)) and _pays(join, policy)


def _joins_in(graph: Graph) -> Iterator[Join]:
    """Of parts that are in memory anyway. Inductor's own kernels write theirs straight into place."""
    concatenations = filter(_has_plain_parts, graph.find_nodes(op="call_function", target=aten.cat.default))
    joins = list(filter(None, map(_follow, concatenations)))
    if not joins:  # an outline takes long to make
        return
    outline = Outline(graph)
    for join in joins:
        cat = join.steps[0]
        sources = (outline.source(part.node) for part in join.parts)
        are_stored = all(outline.role[x] is Role.OPAQUE and value_of(x).dtype is value_of(cat).dtype for x in sources)
        if are_stored and all(outline.latest_write[reader] is outline.latest_write[cat] for reader in join.readers):
            yield join


def _has_plain_parts(cat: Node) -> bool:
    """A few, of its own type and of fixed sizes."""
    tensors = list(map(value_of, cat.args[0]))
    numbers = (number for tensor in tensors for number in (*tensor.shape, *tensor.stride()))
    has_fixed_sizes = all(isinstance(number, int) and number > 0 for number in numbers)
    has_one_type = all(tensor.dtype is value_of(cat).dtype for tensor in tensors)
    return 1 < len(tensors) <= MOST_PRODUCTS and has_fixed_sizes and has_one_type


def _follow(cat: Node) -> Join | None:
    """Through views and copies, as far as a matrix in which each part is some columns."""
    steps, axis = [cat], (cat.args[1] if len(cat.args) > 1 else 0) % value_of(cat).ndim
    parts = [Part(node, (), _without_memory(value_of(node))) for node in cat.args[0]]
    while not (value_of(last := steps[-1]).ndim == 2 and axis == 1 and (readers := _readers_of(last))):
        if len(last.users) != 1:
            return None
        steps.append(step := next(iter(last.users)))
        if step.target is aten.permute.default:
            order = [one % value_of(last).ndim for one in step.args[1]]
            parts, axis = [part.then(step.target, order) for part in parts], order.index(axis)
        elif step.target in RESHAPES and (reshaped := _reshaped(parts, axis, list(value_of(step).shape))):
            parts, axis = reshaped
        elif step.target is not aten.clone.default:
            return None
    return Join(steps, parts, readers) if all(_suits_a_product(part.example) for part in parts) else None


def _without_memory(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _reshaped(parts: Sequence[Part], axis: int, shape: list[int]) -> tuple[list[Part], int] | None:
    """With the axis along which they then lie. None where they would interleave, or need a copy."""
    outer = math.prod(parts[0].example.shape[:axis])
    axes = [one for one, size in enumerate(shape) if size > 1 and math.prod(shape[:one]) == outer]
    if not axes:
        return None
    try:
        return [part.then(aten.view.default, [*shape[: axes[0]], -1, *shape[axes[0] + 1 :]]) for part in parts], axes[0]
    except (RuntimeError, ValueError):
        return None


def _suits_a_product(matrix: Any) -> bool:
    pitch, step = matrix.stride()
    return bool(step == 1 and math.gcd(pitch, matrix.shape[1]) * matrix.itemsize % VECTOR_BYTES == 0)


def _readers_of(matrix: Node) -> list[Node]:
    """None of them, unless each multiplies it or its transpose by something else, or sums its columns."""
    found = []
    for user in matrix.users:
        is_transpose = user.target is aten.permute.default and [axis % 2 for axis in user.args[1]] == [1, 0]
        for reader in user.users if is_transpose else [user]:
            others = [arg for arg in reader.all_input_nodes if arg is not matrix and arg not in matrix.users]
            sums_columns = reader.target is aten.sum.dim_IntList and list(reader.args[1] or ()) == [0]
            if not ((reader.target is aten.mm.default and others) or (sums_columns and not is_transpose)):
                return []
            found.append(reader)
    return found


def _side_of(product: Node, matrix: Node) -> tuple[int, bool]:
    """The operand that is the matrix or its transpose, and whether the product sums over the matrix's columns."""
    side = next(side for side, arg in enumerate(product.args) if arg is matrix or arg in matrix.users)
    return side, (side == 0) == (product.args[side] is matrix)


def _pays(join: Join, policy: Policy) -> bool:
    """The sum of products takes as long as the whole did. A result in parts takes more launches, and a copy."""
    matrix, more = join.steps[-1], len(join.parts) - 1
    if not (target := policy.target(matrix)):
        return True
    gain = 2 * bytes_of(matrix) / BYTES_A_MICROSECOND
    for reader in join.readers:
        if reader.target is not aten.mm.default:
            gain -= more * _KERNELS_OF_A_SUM * SHORTEST_KERNEL
            continue
        side, is_summed = _side_of(reader, matrix)
        if is_summed:
            continue
        whole = [layout_of(value_of(operand)) for operand in operands_of(reader)]
        times = [cublas_time(*whole, target, policy.options_for(reader))]
        for part in join.parts:
            operands = [layout_of(part.example.T), whole[1]] if side == 0 else [whole[0], layout_of(part.example)]
            times.append(cublas_time(*operands, target, policy.options_for(reader)))
        at_once, *in_parts = (time or math.inf for time in times)
        gain -= sum(in_parts) - at_once + SHORTEST_KERNEL + 2 * bytes_of(reader) / BYTES_A_MICROSECOND
    return gain > SHORTEST_KERNEL


def _dissolve(graph: Graph, join: Join) -> None:
    matrix = join.steps[-1]
    with graph.inserting_before(matrix):
        add = partial(added, graph, matrix)
        parts = [reduce(lambda node, view: add(view[0], node, view[1]), part.views, part.node) for part in join.parts]
    for reader in join.readers:
        with graph.inserting_before(reader):
            reader.replace_all_uses_with(_from_parts(partial(added, graph, reader), reader, matrix, parts))
        graph.erase_node(reader)
    for node in (*matrix.users, *reversed(join.steps)):
        graph.erase_node(node)


def _from_parts(add: Callable[..., Node], reader: Node, matrix: Node, parts: list[Node]) -> Node:
    if reader.target is not aten.mm.default:
        sums = [add(reader.target, part, *reader.args[1:], **reader.kwargs) for part in parts]
        return add(aten.cat.default, sums, -1)
    side, is_summed = _side_of(reader, matrix)
    products = []
    for part, (start, end) in zip(parts, pairwise([0, *accumulate(value_of(p).shape[1] for p in parts)]), strict=True):
        own = part if reader.args[side] is matrix else add(aten.permute.default, part, [1, 0])
        other = add(aten.slice.Tensor, reader.args[1 - side], side, start, end) if is_summed else reader.args[1 - side]
        products.append(add(aten.mm.default, *((other, own) if side else (own, other))))
    return reduce(partial(add, aten.add.Tensor), products) if is_summed else add(aten.cat.default, products, side)
