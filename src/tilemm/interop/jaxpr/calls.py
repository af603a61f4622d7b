"""Jaxprs within a jaxpr. A custom derivative is traced too, and takes the place of the one that its jaxpr has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from tilemm.interop.jaxpr.table import Equation, entry, is_constant
from tilemm.ir.primitives import CustomGradient, Detach, Upstream

Link = tuple[CustomGradient, Any, tuple[Any, ...]]  # with the operand that it leads to, and its other arguments


@entry("jit", "pjit", "closed_call", "remat2", "checkpoint", takes_constants=True)
def _call(equation: Equation, *operands: Any, jaxpr: Any = None, call_jaxpr: Any = None) -> list[Any]:
    return equation.inner.run(jaxpr or call_jaxpr, operands)


@entry("custom_jvp_call", "custom_vjp_call", takes_constants=True)
def _custom_call(equation: Equation, *operands: Any, call_jaxpr: Any) -> list[Any]:
    lowering, bare = equation.lowering, replace(equation.inner, needs_gradients=False)
    results = bare.run(call_jaxpr, operands)
    wanted = [n for n, x in enumerate(operands) if _is_float(x) and lowering.scope.made.depends_on_arguments(x.node)]
    if not (wanted and lowering.needs_gradients):
        return results
    results, scope = [*map(lowering.array, results)], lowering.scope
    floats = [number for number, result in enumerate(results) if _is_float(result)]
    for number in floats:
        with scope.uncounted():
            value = _unshared(results[number], always=equation.own.primitive.name == "custom_vjp_call")
            upstream = value.sibling(Upstream(), value)
            try:
                gradients = bare.run(_backward(equation, wanted, floats, number), [*operands, upstream])
                more = [(upstream, lowering.array(gradient)) for gradient in gradients]
                links: list[Link] = [(CustomGradient(), operands[n], own) for n, own in zip(wanted, more, strict=True)]
            except Exception as error:  # any code can be there, and a call with no gradient does not need it
                links = [(CustomGradient(_refusal(equation, error)), operands[n], ()) for n in wanted]
            for op, x, rest in links:
                value = value.sibling(op, value, x, *rest, name=results[number].label)
        results[number] = value
    return results


def _is_float(x: Any) -> bool:
    return not is_constant(x) and x.type_.is_inexact


def _unshared(result: Any, always: bool) -> Any:
    """Detached. A custom_vjp need not be linear, so two equal calls must not become one that gets the sum."""
    known = len(result.scope.nodes)
    value = result.sibling(Detach(), result)
    while always and value.node < known:
        value = value.sibling(Detach(), value)
    return value


def _backward(equation: Equation, wanted: Sequence[int], floats: Sequence[int], number: int) -> Any:
    """The jaxpr from the operands and the gradient of one result to the gradients of the `wanted` operands."""
    own = equation.own
    variables = [*dict.fromkeys(atom for atom in own.invars if not isinstance(atom, Literal))]
    alone = Jaxpr((), variables, own.outvars, [own], own.effects, equation.jaxpr.debug_info.with_unknown_names())
    call = jaxpr_as_fun(ClosedJaxpr(alone, ()))
    # An array that is passed twice has one gradient, which goes to the first of its places.
    chosen = [*dict.fromkeys(own.invars[n] for n in wanted)]

    def backward(*arrays: Any) -> list[Any]:
        *operands, upstream = arrays
        given = {atom: x for atom, x in zip(own.invars, operands, strict=True) if not isinstance(atom, Literal)}

        def forward(*primals: Any) -> list[Any]:
            results = call(*(given | dict(zip(chosen, primals, strict=True))).values())
            return [results[n] for n in floats]

        results, pull_back = jax.vjp(forward, *map(given.get, chosen))
        if len(results) > 1:  # each result's part is found alone, and they are added. This raises unless that is right.
            jax.linear_transpose(pull_back, results)(tuple(map(given.get, chosen)))
        upstreams = [upstream if n == number else jax.numpy.zeros_like(x) for n, x in zip(floats, results, strict=True)]
        found = dict(zip(chosen, pull_back(upstreams), strict=True))
        return [found.pop(own.invars[n], jax.numpy.zeros_like(operands[n])) for n in wanted]

    avals = (atom.aval for atom in (*own.invars, own.outvars[number]))
    return jax.make_jaxpr(backward)(*(jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals))


def _refusal(equation: Equation, error: Exception) -> str:
    kind, cause = equation.own.primitive.name.removesuffix("_call"), str(error).partition("\n")[0]
    return (
        f"{equation.place}: a gradient is wanted through a {kind} whose rule cannot be traced ({cause}). With several "
        "results, it must also be linear. Write it with what a fused function supports, or apply it outside the call."
    )
