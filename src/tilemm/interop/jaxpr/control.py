"""Loops of a known length, which are unrolled, and branches, which are all computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemm.interop.jaxpr.table import Equation, entry, is_constant
from tilemm.ir.dtypes import resolve
from tilemm.tracing import functions, joining


@entry("scan", takes_constants=True)
def _scan(equation: Equation, *operands: Any, jaxpr: Any, length: int, reverse: bool) -> list[Any]:
    num_consts, num_carry = _fixed_and_carried(equation.own.params)
    lowering, first_row = equation.inner, num_consts + num_carry
    fixed, carried, steps = operands[:num_consts], operands[num_consts:first_row], []
    for step in range(length)[:: -1 if reverse else 1]:
        results = lowering.run(jaxpr, [*fixed, *carried, *(x[step, ...] for x in operands[first_row:])])
        carried = tuple(results[:num_carry])
        steps.append([*map(lowering.array, results[num_carry:])])
    if not length:
        avals = (var.aval for var in equation.own.outvars[num_carry:])
        return [*carried, *(lowering.scope.zeros(aval.shape, resolve(aval.dtype, "A result")) for aval in avals)]
    return [*carried, *(joining.stack(rows[:: -1 if reverse else 1]) for rows in zip(*steps, strict=True))]


def _fixed_and_carried(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are each. From 0.11, JAX gives trees in place of the counts."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)


@entry("cond", takes_constants=True)
def _branch(equation: Equation, index: Any, *operands: Any, branches: Sequence[Any]) -> list[Any]:
    lowering = equation.inner
    if (known := lowering.known(index)) is not None:
        return lowering.run(branches[int(known)], operands)
    chosen: list[Any] = []
    for number, branch in enumerate(branches):
        results = map(lowering.array, lowering.run(branch, [_only_if(index == number, x) for x in operands]))
        pairs = zip(results, chosen, strict=True)
        chosen = [functions.where(index == number, x, other) for x, other in pairs] if number else [*results]
    return chosen


def _only_if(is_taken: Any, x: Any) -> Any:
    """A branch that is not taken sends no gradient, not even a NaN."""
    return x if is_constant(x) or not x.type_.is_inexact else functions.where(is_taken, x, functions.detach(x))


@entry("platform_index")
def _platform(equation: Equation, platforms: Sequence[Any]) -> Any:
    """JAX's own functions have branches for some platforms, which give the same values. This takes the general one."""
    if None not in platforms:
        raise equation.refusal("a choice by platform with no default")
    return np.asarray(platforms.index(None), np.int32)
