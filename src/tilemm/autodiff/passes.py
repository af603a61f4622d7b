"""Splits a Program and its derivative into a forward and a backward Program, and chooses what passes between."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilemm.autodiff.adjoints import Adjoints
from tilemm.errors import DTypeError
from tilemm.fusion.rewrites.slices import push_slices
from tilemm.ir.builder import Builder
from tilemm.ir.dtypes import DType, Kind
from tilemm.ir.graph import AGAIN, SUMMING_OPS, Node, Program, pointwise_sources, sources, without_views
from tilemm.ir.ops import OPS, Rule
from tilemm.ir.shapes import Shape
from tilemm.ir.values import Traced


class Backward(NamedTuple):
    """Its arrays are the function's, then a gradient for each result, then the saved values."""

    program: Program
    gives: tuple[int, ...]  # the array whose gradient each result is

    def only(self, wanted: Callable[[int], object]) -> Backward:
        kept = {array: result for array, result in zip(self.gives, self.program.results, strict=True) if wanted(array)}
        return Backward(replace(self.program, results=tuple(kept.values())), tuple(kept))


class Gradient:
    """The gradients of a program with respect to some of its arrays. It holds while the same sizes are 1 or 0."""

    def __init__(
        self, program: Program, shapes: Sequence[Shape], values: Mapping[int, Any], wanted: Collection[int]
    ) -> None:
        """`values` are those of the number nodes in any one call."""
        builder = Builder.continuing(program, shapes, values)
        self._results = results = push_slices(builder, program.results)
        self._start = builder.finish(results), list(builder.shapes), values
        nodes = list(builder.nodes)
        self._arrays = sum(node.op == "array" for node in nodes)
        used = sources(nodes, results)
        self._active = _active_nodes(nodes, used, wanted)
        self.differentiable = [result in self._active for result in results]

        products = [position for position in used if nodes[position].op == "matmul"]
        operands = {without_views(nodes, arg) for product in products for arg in nodes[product].args}
        self._unsaved = set(products) - pointwise_sources(nodes, [*results, *operands])
        joint, gradients = self._joint(self.differentiable)
        self._saved = _choose_saved(joint, len(nodes), gradients.values(), results, operands, self._unsaved)

        stored = [p if dtype is nodes[p].dtype else builder.astype(p, dtype) for p, dtype in self._saved.items()]
        returned = [*results, *(position for position in stored if position not in results)]
        self.forward = builder.finish(returned)  # the function's results come first
        self.saved = [returned.index(position) for position in stored]  # among the forward program's results
        self._backward: dict[tuple[bool, ...], Backward] = {}
        whole = self.backward(self.differentiable).program
        read = [whole.nodes[position] for position in sources(whole.nodes, whole.results)]
        self.kept = sorted(node.detail[0] for node in read if node.op == "array" and node.detail[0] < self._arrays)

    def backward(self, given: Sequence[bool]) -> Backward:
        """`given` tells which results have a gradient. Of the function's arrays it reads only the `kept` ones."""
        if (known := self._backward.get(key := tuple(given))) is None:
            known = self._backward[key] = self._derive_backward(key)
        return known

    def _derive_backward(self, given: Sequence[bool]) -> Backward:
        builder, gradients = self._joint(given)
        nodes = builder.nodes
        for position in self._unsaved:
            nodes[position] = replace(nodes[position], detail=nodes[position].detail + AGAIN)
        for number, (position, dtype) in enumerate(self._saved.items(), self._arrays + len(given)):
            nodes[position] = Node("array", (), dtype, nodes[position].ndim, (number,), nodes[position].name)
        return Backward(Program(tuple(nodes), tuple(gradients.values())), tuple(gradients))

    def residuals(self, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """What to keep for the backward pass, of the forward program's arrays and results."""
        return [arrays[number] for number in self.kept] + [results[number] for number in self.saved]

    def backward_arrays(self, residuals: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        """The backward program's arrays, with None for each that lends only its shape."""
        kept = dict(zip(self.kept, residuals, strict=False))
        return [*map(kept.get, range(self._arrays)), *upstream, *residuals[len(kept) :]]

    def _joint(self, given: Sequence[bool]) -> tuple[Builder, dict[int, int]]:
        builder = Builder.continuing(*self._start)
        builder.forget()  # a node of the forward pass may be saved and rounded, so the backward pass makes its own
        seeds: dict[int, list[Traced]] = {}
        for result, has_gradient in zip(self._results, given, strict=True):
            array = builder.array("a result's gradient", builder.nodes[result].dtype, builder.shapes[result])
            if has_gradient and result in self._active:
                seeds.setdefault(result, []).append(Traced(builder, array))
        return builder, Adjoints(builder, self._active, self._unsaved).propagate(seeds)


def _active_nodes(nodes: Sequence[Node], used: Collection[int], wanted: Collection[int]) -> set[int]:
    """The floats that depend on a wanted array through floats alone. A path that would be lost is refused."""
    active: set[int] = set()
    touched: set[int] = set()  # by a wanted array's values, perhaps converted to integers
    for position in sorted(used):
        node = nodes[position]
        is_wanted = node.op == "array" and node.detail[0] in wanted
        deciding = node.dtype.kind is Kind.BOOL or (node.op == "reduce" and node.dtype.kind is not Kind.FLOAT)
        if node.op == "detach" or deciding or not (is_wanted or touched.intersection(node.reads)):
            continue
        touched.add(position)
        narrow = node.dtype.kind is Kind.FLOAT and node.dtype.size == 1
        if narrow or (node.op == "matmul" and node.dtype.kind is not Kind.FLOAT):
            raise DTypeError(
                f"{node.place}: {node.name} is {node.dtype} and depends on an array that requires a gradient, but "
                "gradients do not pass through 8-bit floats or integer products. Detach that array, or use 16 bits."
            )
        if node.dtype.kind is Kind.FLOAT and (is_wanted or active.intersection(node.reads)):
            active.add(position)
    return active


def _choose_saved(
    joint: Builder,
    forward_nodes: int,
    gradients: Collection[int],
    results: Collection[int],
    operands: Collection[int],
    unsaved: Collection[int],
) -> dict[int, DType]:
    """The forward nodes that the backward pass reads from memory, with their types there. It recomputes the rest."""
    nodes, shapes = joint.nodes, joint.shapes
    costly: set[int] = set()  # to recompute
    too_large: set[int] = set()  # to save
    for position, node in enumerate(nodes[:forward_nodes]):
        if node.op in SUMMING_OPS or costly.intersection(node.reads):
            costly.add(position)
        if position in unsaved or (node.op not in SUMMING_OPS and too_large.intersection(node.reads)):
            too_large.add(position)
    # Rounded logits beside their unrounded logsumexp would give probabilities that do not add up to 1.
    reduced = [node.args[0] for node in nodes[:forward_nodes] if node.op == "reduce" and node.detail[0] != "sum"]
    delicate = pointwise_sources(nodes, reduced) - set(operands)

    def is_saved(position: int) -> bool:
        node = nodes[position]
        if position >= forward_nodes or position in too_large or node.op == "array":
            return False
        is_mask = node.op in OPS and OPS[node.op].rule is Rule.COMPARE  # rounding its arguments could change it
        at_hand = position in results and position not in delicate
        return node.op in SUMMING_OPS or position in operands or (position in costly and (is_mask or at_hand))

    readers: dict[int, set[int]] = {gradient: {len(nodes)} for gradient in gradients}
    for position in reversed(range(len(nodes))):
        if position in readers and not is_saved(position):
            for arg in nodes[position].reads:
                readers.setdefault(arg, set()).add(position)

    def latest(position: int) -> int:
        """Of `x @ w + bias`, the sum is saved: the backward pass needs nothing before it."""
        while len(readers[position]) == 1:
            (reader,) = readers[position]
            if reader >= forward_nodes or nodes[reader].op not in OPS or shapes[reader] != shapes[position]:
                break
            position = reader
        return position

    in_memory_anyway = {*results, *operands}
    saved = {latest(p) if nodes[p].op == "matmul" and p not in in_memory_anyway else p for p in readers if is_saved(p)}
    return {p: nodes[p].dtype.compute if p in delicate else nodes[p].dtype for p in sorted(saved)}
