"""Splits a Program and its derivative into a forward and a backward Program. saving.py chooses what passes between."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tilemm.autodiff.adjoints import Adjoints, active_nodes
from tilemm.autodiff.preparing import prepared, products_and_operands
from tilemm.autodiff.saved_softmax import SavedSoftmax, candidates
from tilemm.autodiff.saving import choose_saved
from tilemm.errors import TraceError
from tilemm.fusion.rewrites.scales import is_scaled_array
from tilemm.fusion.squares import large_squares
from tilemm.ir.dtypes import DType
from tilemm.ir.graph import Node, Program, pointwise_sources, sources
from tilemm.ir.primitives import Array, Convert, Product, Reduce
from tilemm.ir.quantized import dequantize_beneath
from tilemm.ir.shapes import Shape
from tilemm.ir.values import Scope

Known = TypeVar("Known")
_NOT_KEPT = (
    "This second derivative goes through a value that only a custom backward function reads, and needs an argument "
    "that the forward pass did not keep. Use torch.func.grad, which keeps them all."
)


class Backward(NamedTuple):
    """Its arrays are the function's, then a gradient for each result, then the saved values."""

    program: Program
    gives: tuple[int, ...]  # the array whose gradient each result is


class Gradient:
    """The gradients of a program with respect to some of its arrays.

    It holds while the same sizes are 1 or 0, and the guards of its forward program hold.
    """

    def __init__(
        self,
        program: Program,
        array_shapes: Sequence[Shape],
        numbers: Sequence[Any],
        wanted: Collection[int],
        any_size: bool = False,
        conjugates: bool = True,
    ) -> None:
        """The shapes and the numbers are those of any one call. `any_size` forgoes what pays only at some sizes.

        With `conjugates` a complex gradient points uphill, as in torch and TensorFlow. JAX's is the conjugate of that.
        """
        self._conjugates = conjugates
        scope, results = prepared(program, array_shapes, numbers)
        self._results, self._wanted = results, wanted
        nodes = scope.nodes
        self.arrays = len(program.inputs(Array))
        used = sources(nodes, results)
        self._active = active_nodes(nodes, used, wanted)
        self.differentiable = [result in self._active for result in results]

        products, operands = products_and_operands(nodes, results)
        operands = {operand for operand in operands if not is_scaled_array(nodes, operand)}  # saving the array will do
        operands = {operand for operand in operands if not dequantize_beneath(nodes, operand)}  # and so will its parts
        # A product that is returned only detached can have a saved softmax too, and is otherwise saved itself.
        self._unsaved = products - pointwise_sources(nodes, [*self._active.intersection(results), *operands])
        self._softmaxes: list[SavedSoftmax] = []
        if not any_size:
            self._save_softmaxes(scope, candidates(scope, self._unsaved & self._active, used))
        self._unsaved -= pointwise_sources(nodes, results) - {softmax.product for softmax in self._softmaxes}
        squares = large_squares(nodes, scope.shapes, results) & used
        self._recomputed = self._unsaved | (squares & products)
        self._start = _snapshot(scope, results)
        joint, adjoints, gradients = self._joint(self.differentiable)
        forced = [position for softmax in self._softmaxes for position in softmax.saved]
        unsaved = self._unsaved | squares
        self._saved = choose_saved(joint, len(nodes), gradients.values(), results, operands, unsaved, forced)

        stored = [p if dtype is nodes[p].dtype else scope.convert(p, dtype) for p, dtype in self._saved.items()]
        returned = [*results, *(position for position in stored if position not in results)]
        self.forward = scope.finish(returned)  # the function's results come first
        self.saved = [returned.index(position) for position in stored]  # among the forward program's results
        self._unconverted = dict(zip(stored, self._saved, strict=True))
        self._backward: dict[tuple[bool, ...], Backward] = {}
        self._plain_backward: dict[tuple[int, ...], Backward] = {}
        # The plain backward pass makes no use of a saved softmax, and computes it again.
        readers = [self.forward if self._softmaxes else self.backward(self.differentiable).program]
        # A value before a `sign` gets no first derivative, but a second one passes through it.
        idle = [p in self._active and adjoints.totals.get(p) is None for p in self._saved]
        if any(idle):
            readers.append(self._derive_plain_backward(tuple(itertools.compress(self.saved, idle))).program)
        self.kept = self._arrays_read(*readers)
        # Of the kept arrays and then the saved values, those that are neither arguments nor the function's results.
        self.hidden = [place for place, number in enumerate(self.saved, len(self.kept)) if number >= len(results)]

    def backward(self, given: Sequence[bool]) -> Backward:
        """`given` tells which results have a gradient. Of the function's arrays it reads only the `kept` ones."""
        if (known := self._backward.get(key := tuple(given))) is None:
            scope, _, gradients = self._joint(key)
            known = self._backward[key] = self._reading_what_is_saved(scope, gradients, len(key))
        return known

    def plain_backward(self, given: tuple[int, ...]) -> Backward:
        """One that can be differentiated. That sends gradients to the saved values, so it takes such gradients too.

        `given` are the results of the forward program that have one. It has arrays only for their gradients.
        """
        if (known := self._plain_backward.get(given)) is None:
            known = self._derive_plain_backward(given)
            if not set(self._arrays_read(known.program)) <= set(self.kept):
                raise TraceError(_NOT_KEPT)
            self._plain_backward[given] = known
        return known

    def _derive_plain_backward(self, given: tuple[int, ...]) -> Backward:
        scope, seeds = self._continued(), []
        forward_nodes = len(scope.nodes)
        for returned in (self.forward.results[number] for number in given):
            position = self._unconverted.get(returned, returned)
            array = scope.array("a result's gradient", self.forward.nodes[returned].dtype, scope.shapes[position])
            seeds.append((position, array))
        active = active_nodes(scope.nodes, sources(scope.nodes, dict(seeds)), self._wanted)
        gradients = Adjoints(scope, active, forward_nodes, self._conjugates).propagate(seeds)
        return self._reading_what_is_saved(scope, gradients, len(given))

    def _arrays_read(self, *programs: Program) -> list[int]:
        """Of the function's."""
        read = [one.nodes[position].op for one in programs for position in sources(one.nodes, one.results)]
        return sorted({op.number for op in read if isinstance(op, Array) and op.number < self.arrays})

    def _reading_what_is_saved(self, scope: Scope, gradients: dict[int, int], upstream_arrays: int) -> Backward:
        nodes = scope.nodes
        for position in self._recomputed:
            product = nodes[position].op
            assert isinstance(product, Product)
            nodes[position] = replace(nodes[position], op=replace(product, recomputed=True))
        unrounded = {p: nodes[p].dtype for p, dtype in self._saved.items() if dtype is not nodes[p].dtype}
        for number, (position, dtype) in enumerate(self._saved.items(), self.arrays + upstream_arrays):
            nodes[position] = Node(Array(number), (), dtype, nodes[position].ndim, nodes[position].name)
        return Backward(_rounded_for_operands(nodes, gradients.values(), unrounded), tuple(gradients))

    def backward_inputs(self, forward: Sequence[Known]) -> list[Known]:
        """From what is known of the forward program's arrays and results, the same of the backward's arrays."""
        first_saved = self.arrays + len(self.differentiable)
        return [*forward[:first_saved], *(forward[self.arrays + number] for number in self.saved)]

    def _save_softmaxes(self, scope: Scope, gathers: dict[int, int | None]) -> None:
        """Derives the gradient once, to see which of these products have one of the right form."""
        if not gathers:
            return
        self._start, forward_nodes = _snapshot(scope, self._results), len(scope.nodes)
        adjoints = self._adjoints(self.differentiable, list(gathers.values()))[1]
        for product, gather in gathers.items():
            gradient = adjoints.totals.get(product)
            if gradient is not None and (softmax := SavedSoftmax.of(scope, forward_nodes, product, gather, gradient)):
                self._softmaxes.append(softmax)

    def _joint(self, given: Sequence[bool]) -> tuple[Scope, Adjoints, dict[int, int]]:
        return self._adjoints(given, [softmax.gather for softmax in self._softmaxes])

    def _adjoints(self, given: Sequence[bool], set_aside: list[int | None]) -> tuple[Scope, Adjoints, dict[int, int]]:
        scope = self._continued()
        adjoints = Adjoints(
            scope, self._active, len(scope.nodes), self._conjugates, self._unsaved, self._softmaxes, set_aside
        )
        seeds = [
            (result, scope.array("a result's gradient", scope.nodes[result].dtype, scope.shapes[result]))
            for result in self._results
        ]
        return scope, adjoints, adjoints.propagate(list(itertools.compress(seeds, given)))

    def _continued(self) -> Scope:
        scope = Scope.continuing(*self._start)
        scope.forget()  # a node of the forward pass may be saved and rounded, so the backward pass makes its own
        return scope


def _rounded_for_operands(nodes: Sequence[Node], results: Iterable[int], unrounded: dict[int, DType]) -> Program:
    """A product or a gather needs its arguments in their own types, even where it only lends its shape."""
    built: list[Node] = []
    places: list[int] = []
    for node in nodes:
        args = [places[arg] for arg in node.args]
        for number, arg in enumerate(node.args):
            if arg in unrounded and node.op.sums and not isinstance(node.op, Reduce):
                built.append(replace(nodes[arg], op=Convert(), args=(args[number],), dtype=unrounded[arg]))
                args[number] = len(built) - 1
        places.append(len(built))
        built.append(replace(node, args=tuple(args)))
    return Program(tuple(built), tuple(places[result] for result in results))


def _snapshot(scope: Scope, results: Sequence[int]) -> tuple[Program, list[Shape], dict[int, Any]]:
    return scope.finish(results), list(scope.shapes), dict(scope.values)
