"""Finds activations and their slopes in a region, however torch or the model has spelled them out.

Our ops for them take a third of the instructions. No spelling is listed here: formulas of analytic functions that
agree at enough points are the same function, so each candidate is evaluated and compared.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilemm.frameworks.torch.backend.nodes import CONVERT, aten, shape_of, tensors_of, value_of
from tilemm.ir.ops import OPS

_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "silu_slope", "gelu_slope", "gelu_tanh_slope")
_TRANSCENDENTAL = {aten.exp.default, aten.erf.default, aten.tanh.default, aten.sigmoid.default}
_ANALYTIC = {
    *(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.mul.Tensor, aten.mul.Scalar),
    *(aten.div.Tensor, aten.div.Scalar, aten.neg.default, aten.reciprocal.default, aten.pow.Tensor_Scalar),
    *(CONVERT, *_TRANSCENDENTAL),
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)  # float64 would show how the constants were rounded

_POINTS = np.array([sign * size for sign in (1, -1) for size in (0, 1e-20, 0.01, 0.3, 0.9, 1.7, 2.9, 6, 20, 80)])
_FACTORS = np.cos(np.arange(len(_POINTS))) * 3
_RELATIVE_ERROR, _CANCELLATION = 1e-8, 1e-14 * abs(_POINTS) ** 3  # as in 1 + erf(z), far to the left


class Activation(NamedTuple):
    """`function(argument) * factor`."""

    function: str
    argument: Node
    factor: Node | None


def activations_in(nodes: Sequence[Node]) -> dict[Node, Activation]:
    """It computes with torch, so no mode may be active."""
    analytic = [node for node in nodes if _is_analytic(node)]
    arguments = (one for node in analytic if node.target in _TRANSCENDENTAL for one in _arguments_of(node, analytic))
    return {node: found for argument in dict.fromkeys(arguments) for node, found in _functions_of(argument, analytic)}


def _is_analytic(node: Node) -> bool:
    tensors = [tensors_of(one) for one in (node, *node.all_input_nodes)]
    return node.target in _ANALYTIC and all(own and own[0].dtype in _FLOATS for own in tensors)


def _arguments_of(node: Node, analytic: Sequence[Node]) -> Iterator[Node]:
    """Each value of which the node is a function, and of no other."""
    variables = {node}
    for earlier in reversed(analytic):
        if earlier in variables:
            variables = variables - {earlier} | {arg for arg in earlier.all_input_nodes if _constant(arg) is None}
            yield from variables if len(variables) == 1 else ()


def _functions_of(argument: Node, analytic: Sequence[Node]) -> Iterator[tuple[Node, Activation]]:
    samples: dict[Node, Any] = {argument: torch.tensor(_POINTS, device="cpu")}
    factors: dict[Node, set[Node]] = {argument: set()}

    def sample_of(arg: Node) -> Any:
        if arg in samples:
            return samples[arg]
        return torch.tensor(_FACTORS if (value := _constant(arg)) is None else float(value), device="cpu", dtype=float)

    for node in analytic:
        if node is argument or samples.keys().isdisjoint(args := node.all_input_nodes):
            continue
        others = {_unconverted(arg, analytic) for arg in args if arg not in samples and _constant(arg) is None}
        factors[node] = others.union(*(factors[arg] for arg in args if arg in samples))
        given, named = map_arg((node.args, node.kwargs), sample_of)
        samples[node] = given[0] if node.target is CONVERT else node.target(*given, **named)
        if len(factors[node]) <= 1 and shape_of(value_of(node)) == shape_of(value_of(argument)):
            factor = next(iter(factors[node]), None)
            if function := _recognised(samples[node].numpy() / (_FACTORS if factor else 1)):
                yield node, Activation(function, argument, factor)


def _recognised(values: Any) -> str | None:
    for function in _FUNCTIONS:
        if np.allclose(values, OPS[function].numpy(_POINTS), _RELATIVE_ERROR, _CANCELLATION):
            return function
    return None


def _constant(node: Node) -> float | None:
    value = node.args[-1] if node.target in (aten.full.default, aten.scalar_tensor.default) else None
    return value if isinstance(value, int | float) else None


def _unconverted(node: Node, analytic: Sequence[Node]) -> Node:
    while node.target is CONVERT and node in analytic:
        node = node.args[0]
    return node
