"""The same elements in other places, which the sizes alone decide."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemm.interop.jaxpr.table import Equation, entry, is_constant, is_uniform
from tilemm.ir.dtypes import BOOL
from tilemm.ir.primitives import Assemble
from tilemm.tracing import arranging, functions, joining

_ALL = slice(None)


@entry("broadcast_in_dim", takes_constants=True)
def _broadcast(equation: Equation, x: Any, broadcast_dimensions: Sequence[int]) -> Any:
    if is_constant(x) and is_uniform(x):
        return np.broadcast_to(x.flat[0], equation.shape)
    x = equation.lowering.array(x)
    x = arranging.permuted(x, sorted(range(x.ndim), key=broadcast_dimensions.__getitem__))
    if x.ndim < len(equation.shape):
        x = x[tuple(_ALL if axis in broadcast_dimensions else None for axis in range(len(equation.shape)))]
    return arranging.expand(x, equation.shape)


@entry("reshape")
def _reshape(equation: Equation, x: Any, dimensions: Sequence[int] | None = None) -> Any:
    return arranging.permuted(x, dimensions or ()).reshaped(equation.shape)


@entry("squeeze")
def _squeeze(equation: Equation, x: Any, dimensions: Sequence[int]) -> Any:
    return x[tuple(0 if axis in dimensions else _ALL for axis in range(x.ndim))]


@entry("transpose")
def _transpose(equation: Equation, x: Any, permutation: Sequence[int]) -> Any:
    return arranging.permuted(x, [*map(int, permutation)])


@entry("rev")
def _reverse(equation: Equation, x: Any, dimensions: Sequence[int]) -> Any:
    return x[tuple(slice(None, None, -1) if axis in dimensions else _ALL for axis in range(x.ndim))]


@entry("slice")
def _slice(equation: Equation, x: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    bounds = zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    return x[tuple(_ALL if own == (0, size, 1) else slice(*own) for own, size in zip(bounds, x.sizes, strict=True))]


@entry("split")
def _split(equation: Equation, x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(*[_ALL] * axis, slice(*cut))] for cut in cuts]


@entry("unstack")
def _unstack(equation: Equation, x: Any, axis: int) -> list[Any]:
    return [x[(*[_ALL] * axis, place)] for place in range(x.sizes[axis])]


@entry("concatenate")
def _concatenate(equation: Equation, *arrays: Any, dimension: int) -> Any:
    return joining.concatenate(arrays, dimension)


@entry("stack")
def _stack(equation: Equation, *arrays: Any, axis: int) -> Any:
    return joining.stack(arrays, axis)


@entry("tile")
def _tile(equation: Equation, x: Any, reps: Sequence[int]) -> Any:
    return arranging.tile(x, reps)


@entry("pad")
def _pad(equation: Equation, x: Any, value: Any, padding_config: Sequence[tuple[int, int, int]]) -> Any:
    if any(between for _, _, between in padding_config):
        steps = [int(between) + 1 for _, _, between in padding_config]
        sizes = [max(0, (size - 1) * step + 1) for size, step in zip(x.sizes, steps, strict=True)]
        spread = Assemble((tuple((None, None, step) for step in steps),))
        whole, mask = x.scope.zeros(sizes, x.type_), x.scope.zeros(sizes, BOOL)
        is_given = mask.sibling(spread, mask, ~x.scope.zeros(x.sizes, BOOL))
        x = functions.where(is_given, whole.sibling(spread, whole, x), value)
    return joining.pad(x, [(int(before), int(after)) for before, after, _ in padding_config], value)


@entry("iota")
def _iota(equation: Equation, dimension: int) -> Any:
    shape = equation.shape
    positions = equation.lowering.scope.positions(shape[dimension], dimension, len(shape))
    return arranging.expand(positions.converted(equation.dtype), shape)
