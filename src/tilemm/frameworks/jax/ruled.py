"""A JAX primitive for a function that is given together with its derivative.

`jax.custom_jvp` would not do: where JAX splits a loop's body, it inlines the function and forgets the rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilemm.frameworks.deferred import check_mapped_axes
from tilemm.ir.graph import Program

Arrays = Sequence[Any]
_ruled_p = Primitive("tilemm_call")
_ruled_p.multiple_results = True


@dataclass(frozen=True, eq=False, repr=False)
class Ruled:
    function: Callable[[Arrays], Arrays]
    jvp: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]  # among the tangents, None is zero
    program: Program | None = None  # where the function's arrays are a call's own

    def __call__(self, *arrays: Any) -> list[Any]:
        return list(_ruled_p.bind(*arrays, ruled=self))

    def __repr__(self) -> str:
        return "fused"


def in_front(operands: Arrays, axes: Sequence[int | None]) -> tuple[list[Any], list[int | None], int]:
    """For a batching rule: the operands with their batch's axis first, where they have one, and its size."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    return moved, [None if axis is None else 0 for axis in axes], size


def _apply(*operands: Any, ruled: Ruled) -> list[Any]:
    return list(ruled.function(list(operands)))


def _abstract(*avals: Any, ruled: Ruled) -> list[Any]:
    return list(jax.make_jaxpr(ruled.function)(list(avals)).out_avals)


def _jvp(primals: Arrays, tangents: Arrays, ruled: Ruled) -> tuple[list[Any], list[Any]]:
    results, found = ruled.jvp(list(primals), [None if isinstance(one, ad.Zero) else one for one in tangents])
    pairs = zip(results, found, strict=True)
    return list(results), [ad.Zero(jax.typeof(x).to_tangent_aval()) if one is None else one for x, one in pairs]


def _batched(operands: Arrays, given_axes: Sequence[int | None], ruled: Ruled) -> tuple[list[Any], list[int]]:
    if ruled.program:
        check_mapped_axes(ruled.program, [x.ndim for x in operands], given_axes)
    moved, axes, _ = in_front(operands, given_axes)
    results = Ruled(jax.vmap(ruled.function, (axes,)), jax.vmap(ruled.jvp, (axes, axes)), ruled.program)(*moved)
    return results, [0] * len(results)


_ruled_p.def_impl(_apply)
_ruled_p.def_abstract_eval(_abstract)
mlir.register_lowering(_ruled_p, mlir.lower_fun(_apply))
ad.primitive_jvps[_ruled_p] = _jvp
batching.primitive_batchers[_ruled_p] = _batched
