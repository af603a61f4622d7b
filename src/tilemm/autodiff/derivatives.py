"""A Program's derivatives as Programs that need only its arrays, and so can be differentiated again.

Forward mode has no rules of its own. The gradients are linear in those of the results, so differentiating them with
respect to those transposes each rule once more, which gives the tangents.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tilemm.autodiff.adjoints import Adjoints, active_nodes
from tilemm.autodiff.preparing import prepared
from tilemm.errors import TraceError
from tilemm.ir.graph import Program, sources
from tilemm.ir.primitives import Array, Upstream
from tilemm.ir.shapes import Shape
from tilemm.ir.values import Scope

_NOT_LINEAR = (
    "Forward mode goes through a custom backward function that is not linear in its gradient, so it has no tangent. "
    "Use reverse mode, or apply that function outside the call."
)


class Derivative(NamedTuple):
    program: Program  # which has no results if all are zero
    gives: tuple[int, ...]  # whose gradient or tangent each result is


def pullback(
    program: Program,
    array_shapes: Sequence[Shape],
    numbers: Sequence[Any],
    wanted: Collection[int],
    given: Sequence[int],
    conjugates: bool = True,
) -> Derivative:
    """From the program's arrays and a gradient for each `given` result, the gradients of the `wanted` arrays.

    The other parameters are as for a Gradient.
    """
    scope, results = prepared(program, array_shapes, numbers)
    upstream = [(results[number], _array_like(scope, results[number], "a result's gradient")) for number in given]
    gradients = _gradients(scope, results, wanted, upstream, conjugates)
    gives = tuple(sorted(gradients))
    return Derivative(scope.finish([gradients[number] for number in gives]), gives)


def pushforward(
    program: Program, array_shapes: Sequence[Shape], numbers: Sequence[Any], given: Sequence[int]
) -> Derivative:
    """From the program's arrays and a tangent for each `given` one, the tangents of its results."""
    scope, results = prepared(program, array_shapes, numbers)
    arrays = {node.op.number: position for position, node in enumerate(scope.nodes) if isinstance(node.op, Array)}
    tangents = {number: _array_like(scope, arrays[number], "a tangent") for number in given}
    scope.forget()  # a custom gradient may have an Upstream of the same value
    unknowns = {result: scope.add(Upstream(), (result,), scope.nodes[result].dtype) for result in results}
    gradients = _gradients(scope, results, given, list(unknowns.items()), conjugates=False)

    linear = set(unknowns.values())
    for position, node in enumerate(scope.nodes):
        if node.dtype.is_inexact and not linear.isdisjoint(node.reads):
            linear.add(position)
    adjoints = Adjoints(scope, linear, len(scope.nodes), conjugates=False)
    adjoints.propagate([(gradient, tangents[number]) for number, gradient in gradients.items()])
    found = {
        number: scope.convert(total.node, scope.nodes[result].dtype)
        for number, result in enumerate(results)
        if (total := adjoints.totals.get(unknowns[result])) is not None
    }
    _check_linear(scope, adjoints.totals, found.values(), unknowns.values())
    return Derivative(scope.finish(list(found.values())), tuple(found))


def _array_like(scope: Scope, position: int, name: str) -> int:
    return scope.array(name, scope.nodes[position].dtype, scope.shapes[position])


def _gradients(
    scope: Scope, results: Sequence[int], wanted: Collection[int], upstream: Sequence[tuple[int, int]], conjugates: bool
) -> dict[int, int]:
    active = active_nodes(scope.nodes, sources(scope.nodes, results), wanted)
    return Adjoints(scope, active, len(scope.nodes), conjugates).propagate(upstream)


def _check_linear(
    scope: Scope, totals: Mapping[Any, Any], tangents: Collection[int], unknowns: Collection[int]
) -> None:
    """A tangent must not depend on the gradients' values, nor have been lost in a flat function of them."""
    if any(total is None for total in totals.values()) or not sources(scope.nodes, tangents).isdisjoint(unknowns):
        raise TraceError(_NOT_LINEAR)
