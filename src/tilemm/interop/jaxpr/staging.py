"""Has JAX trace a function. tilemm's own functions inside it become a primitive, whose lowering calls them again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Primitive

from tilemm.interop.jaxpr.table import Equation, Lowering, entry
from tilemm.ir.dtypes import resolve
from tilemm.ir.primitives import Number
from tilemm.ir.shapes import infer_shapes
from tilemm.ir.values import ArrayValue, NumberValue, Value
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.pytree import filled, leaves, substituted
from tilemm.tracing.quantized import taken_apart
from tilemm.tracing.trace import ArraySpec, trace

# jit's caches heed it, so a jaxpr with our primitive is never used outside a fused function, nor the reverse.
_staging = jax.make_user_context(False)
_own_function = Primitive("tilemm_function")
_own_function.multiple_results = True
_own_function.def_abstract_eval(lambda *avals, function, results: results)


class Staged:
    """A call on stand-ins, as a jaxpr. That holds its sizes and numbers, so the program is specialised to them."""

    def __init__(self, scope: Any, function: Callable[..., Any], args: Any, kwargs: Any, weak: Sequence[bool]) -> None:
        self._scope, self._arrays = scope, [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, ArrayValue)]
        supplied = [scope.specialise(i) for i, node in enumerate(scope.nodes) if isinstance(node.op, Number)]
        self._floats_can_change = scope.numbers_can_change or not {float, complex}.isdisjoint(map(type, supplied))
        arguments = substituted((args, kwargs), _with_its_value)

        def struct(x: Any) -> Any:
            argument = x.memory.storage.argument
            is_weak = argument is not None and argument < len(weak) and weak[argument]
            return jax.ShapeDtypeStruct(tuple(map(int, x.shape)), x.type_.numpy, weak_type=is_weak)

        def flat(*tracers: Any) -> list[Any]:
            args, kwargs = _with_arrays(arguments, ArrayValue, tracers)
            self._returned = function(*args, **kwargs)
            arrays = [leaf for leaf in leaves(self._returned) if isinstance(leaf, jax.Array)]
            self._returned = _with_arrays(self._returned, jax.Array, [_ARRAY] * len(arrays))
            return arrays

        with _staging(True):
            self._jaxpr = jax.make_jaxpr(flat)(*map(struct, self._arrays))

    def lowered(self) -> Any:
        """What the function returns."""
        lowering = Lowering(self._scope, self._floats_can_change)
        with _staging(True):  # custom derivatives are traced only now
            results = lowering.run(self._jaxpr, self._arrays)
        return _with_arrays(self._returned, _Array, [*map(lowering.array, results)])


class _Array:
    """Holds an array's place in a nest, so that no tracer is kept."""


_ARRAY = _Array()


def _with_arrays(nest: Any, kind: Any, arrays: Sequence[Any]) -> Any:
    """The nest, with these in place of its leaves of that kind."""
    remaining = iter(arrays)
    return substituted(nest, lambda leaf: next(remaining) if isinstance(leaf, kind) else leaf)


def _with_its_value(leaf: Any) -> Any:
    """An argument that is a NumPy scalar stays one, since JAX heeds its type."""
    if not isinstance(leaf, NumberValue):
        return leaf
    value, kind = leaf.scope.specialise(leaf.node), cast(type, leaf.__class__)
    return kind(value) if issubclass(kind, np.generic) else value


@dataclass(eq=False)
class OwnCall:
    """One of tilemm's functions, with all its arguments but the arrays."""

    function: Callable[..., Any]
    arguments: Any

    def __call__(self, *stand_ins: Any) -> Any:
        args, kwargs = _with_arrays(self.arguments, _Array, stand_ins)
        return self.function(*args, **kwargs)


def staged_call(dialect: Dialect, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A call of one of tilemm's functions on JAX's tracers. NotImplemented unless it is that, within Staged.

    `dialect` is for the trace of that function alone, which tells its results' shapes.
    """
    given = leaves((args, kwargs))
    arrays = [leaf for leaf in given if isinstance(leaf, jax.Array)]
    if not _staging.value or not arrays or any(isinstance(leaf, Value) for leaf in given):
        return NotImplemented
    arguments = _with_arrays((args, kwargs), jax.Array, [_ARRAY] * len(arrays))
    arrays = [jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in arrays]

    on_stand_ins = OwnCall(function, arguments)
    specs = tuple(ArraySpec(resolve(x.dtype, "An array"), x.shape) for x in arrays)
    alone = trace(on_stand_ins, specs, {}, None, dialect)
    nodes, shapes = alone.program.nodes, infer_shapes(alone.program, [spec.shape for spec in specs])
    results = tuple(
        jax.core.ShapedArray(shapes[result], jax.dtypes.canonicalize_dtype(nodes[result].dtype.numpy))
        for result in alone.program.results
    )
    return filled(alone.form, iter(_own_function.bind(*arrays, function=on_stand_ins, results=results)))


@entry(_own_function.name)
def _call_own_function(equation: Equation, *operands: Any, function: Callable[..., Any]) -> list[Any]:
    return leaves(taken_apart(function(*operands)))
