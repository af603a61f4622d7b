"""Gives JAX a call's derivatives, of any order and in both modes.

A first gradient runs the two passes, with what the forward one saves. Tangents, and the derivatives of either pass,
come from Programs of the call's own arrays, which are calls like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax

from tilemm.frameworks.deferred import gradient_of, pullback_of, pushforward_of
from tilemm.frameworks.jax.linear import Linear
from tilemm.frameworks.jax.ruled import Arrays, Ruled
from tilemm.frameworks.jax.running import ShapedCall
from tilemm.ir.graph import Program
from tilemm.runtime.passes import Passes


@lru_cache(maxsize=1024)
def differentiable(call: ShapedCall) -> Callable[..., Any]:
    ruled = Ruled(call.run, partial(_jvp, call), call.custom_call.program)
    return jax.jit(ruled.__call__)  # type: ignore[no-any-return]


def _jvp(call: ShapedCall, arrays: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
    moving = (number for number, tangent in enumerate(tangents) if tangent is not None)
    passes = _XlaPasses(call, tuple(number for number in moving if call.specs[number].dtype.is_inexact))
    results, residuals = passes.forward(arrays)
    live = [number for number, is_live in enumerate(passes.differentiable) if is_live]
    found: dict[int, Any] = {}
    if live:
        linear = Linear(partial(passes.tangents, live), partial(passes.gradients, live))
        given = [tangents[number] for number in passes.wanted]
        found.update(zip(live, linear([results[n] for n in live], [*arrays, *residuals], given), strict=True))
    return results, [*map(found.get, range(len(results)))]


class _XlaPasses(Passes):
    def __init__(self, call: ShapedCall, wanted: tuple[int, ...]) -> None:
        self._call, self.wanted = call, wanted
        self._subject = call.custom_call.program, tuple(spec.shape for spec in call.specs), call.custom_call.numbers
        super().__init__(gradient_of(*self._subject, wanted, conjugates=False))

    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        def jvp(arrays: Arrays, tangents: Arrays) -> Any:
            """What is saved needs no tangent, since the derivative of the backward pass does not read it."""
            returned, found = forward(*arrays), _jvp(self._call, arrays, tangents)[1]
            return returned, [*found, *[None] * (len(returned) - len(found))]

        forward = Ruled(self._call.of(self.gradient.forward).run, jvp, self.gradient.forward)
        return forward(*arrays)

    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        known = [*self._call.specs, *self._call.of(self.gradient.forward).result_specs]
        return self._call.of(program, self.gradient.backward_inputs(known)).run(arrays)

    def tangents(self, live: Sequence[int], fixed: Arrays, given: Arrays) -> list[Any]:
        """Of the `live` results. `fixed` are the arrays, and then the residuals."""
        (program, gives), specs = pushforward_of(*self._subject, self.wanted), self._call.specs
        call = self._call.of(program, [*specs, *(specs[number] for number in self.wanted)])
        found = dict(zip(gives, differentiable(call)(*fixed[: len(specs)], *given) if gives else (), strict=True))
        return [found[number] if number in found else self._call.zeros(number, fixed) for number in live]

    def gradients(self, live: Sequence[int], fixed: Arrays, upstream: Arrays) -> list[Any]:
        """Of the wanted arrays, from those of the `live` results."""
        given = {number: one for number, one in zip(live, upstream, strict=True) if one is not None}
        count, results = len(self._call.specs), range(len(self.differentiable))
        gives = sorted(self.gradient.backward([number in given for number in results]).gives)

        def backward(arrays: Arrays) -> list[Any]:
            upstream = dict(zip(given, arrays[len(fixed) :], strict=True))
            found = self.backward(arrays[count : len(fixed)], [*map(upstream.get, results)])
            return [found[number] for number in gives]

        def jvp(arrays: Arrays, tangents: Arrays) -> Any:
            program, _ = pullback_of(*self._subject, tuple(gives), tuple(given), conjugates=False)
            call = self._call.of(program, [*self._call.specs, *(self._call.result_specs[number] for number in given)])
            return _jvp(call, *([*own[:count], *own[len(fixed) :]] for own in (arrays, tangents)))

        found = dict(zip(gives, Ruled(backward, jvp)(*fixed, *given.values()) if gives else (), strict=True))
        return [*map(found.get, self.wanted)]
