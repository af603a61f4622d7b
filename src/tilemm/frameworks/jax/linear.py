"""A JAX primitive for a linear function that is given together with its transpose.

It stands for a call's tangents. Forward mode runs the one function, and reverse mode the other, so neither is traced
unless it is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilemm.frameworks.jax.ruled import Arrays, in_front

_linear_p = Primitive("tilemm_tangents")
_linear_p.multiple_results = True


@dataclass(frozen=True, eq=False, repr=False)
class Linear:
    """Both functions first get the arrays on which it depends, and in which it need not be linear."""

    function: Callable[[Arrays, Arrays], Arrays]
    transpose: Callable[[Arrays, Arrays], Arrays]  # in which None is zero, among its arguments and its results

    def __call__(self, models: Arrays, fixed: Arrays, tangents: Arrays) -> list[Any]:
        """The results have the types of the `models`, which are not read."""
        counts = len(models), len(fixed)
        return list(_linear_p.bind(*models, *fixed, *tangents, linear=self, counts=counts))

    def __repr__(self) -> str:
        return "tangents"


def _split(operands: Arrays, counts: tuple[int, int]) -> tuple[list[Any], list[Any], list[Any]]:
    return list(operands[: counts[0]]), list(operands[counts[0] : sum(counts)]), list(operands[sum(counts) :])


def _apply(*operands: Any, linear: Linear, counts: tuple[int, int]) -> list[Any]:
    return list(linear.function(*_split(operands, counts)[1:]))


def _jvp(primals: Arrays, tangents: Arrays, linear: Linear, counts: tuple[int, int]) -> Any:
    moving = [number for number, one in enumerate(tangents) if number >= counts[0] and not isinstance(one, ad.Zero)]

    def function(*chosen: Any) -> list[Any]:
        operands = dict(enumerate(primals)) | dict(zip(moving, chosen, strict=True))
        return _apply(*operands.values(), linear=linear, counts=counts)

    return jax.jvp(function, [primals[number] for number in moving], [tangents[number] for number in moving])


def _transpose(upstream: Arrays, *operands: Any, linear: Linear, counts: tuple[int, int]) -> list[Any]:
    _, fixed, tangents = _split(operands, counts)
    found = linear.transpose(fixed, [None if isinstance(one, ad.Zero) else one for one in upstream])
    own = (one if ad.is_undefined_primal(tangent) else None for one, tangent in zip(found, tangents, strict=True))
    return [*[None] * sum(counts), *own]


def _batched(operands: Arrays, given_axes: Sequence[int | None], linear: Linear, counts: tuple[int, int]) -> Any:
    moved, axes, size = in_front(operands, given_axes)
    models, fixed, tangents = _split(moved, counts)
    model_axes, fixed_axes, tangent_axes = _split(axes, counts)

    def transpose(fixed: Arrays, upstream: Arrays) -> Arrays:
        found = jax.vmap(linear.transpose, (fixed_axes, 0), axis_size=size)(list(fixed), list(upstream))
        return [x.sum(0) if axis is None and x is not None else x for x, axis in zip(found, tangent_axes, strict=True)]

    models = [x if axis == 0 else jax.lax.broadcast(x, (size,)) for x, axis in zip(models, model_axes, strict=True)]
    function = jax.vmap(linear.function, (fixed_axes, tangent_axes), axis_size=size)
    return Linear(function, transpose)(models, fixed, tangents), [0] * len(models)


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *avals, linear, counts: list(avals[: counts[0]]))
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batched
