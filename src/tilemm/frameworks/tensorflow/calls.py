"""TensorFlow tensors, eager or in a graph. A call goes through XLA if it can, and otherwise through Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import tensorflow as tf

from tilemm.frameworks.deferred import Deferred, pullback_of, refuse_out
from tilemm.frameworks.tensorflow.gradients import with_gradient
from tilemm.frameworks.tensorflow.in_python import PythonCall
from tilemm.frameworks.tensorflow.internals import Internals, internals
from tilemm.frameworks.tensorflow.tensors import LIBRARY, check_type, describe, dialect, has_gradient, traced
from tilemm.frameworks.tensorflow.through_xla import SizeDependent, XlaCall
from tilemm.ir.graph import Program
from tilemm.options import Options
from tilemm.runtime.binding import ProgramBinder
from tilemm.runtime.dispatch import Dispatcher

__all__ = ["LIBRARY", "call", "describe", "dialect"]

_SIZE_DEPENDENT = (
    "What this fused function computes depends on a size that the graph does not know. So it goes through Python, "
    "which fails under jit_compile=True and in a SavedModel. Give that size with tf.ensure_shape or a signature."
)


def call(dispatcher: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    refuse_out(out, LIBRARY)
    deferred, samples = traced(dispatcher, (args, kwargs))
    for result in deferred.program.results:
        check_type(deferred.program.nodes[result].dtype, "A result")
    tensors = [tf.convert_to_tensor(array) for array in deferred.arrays]
    floats = tuple(number for number, tensor in enumerate(tensors) if has_gradient(tensor))
    found = internals()
    in_xla = XlaCall(found, deferred, dispatcher.options) if found else None
    in_python = PythonCall(dispatcher, (args, kwargs), deferred, samples)
    watched = _watched(found, tensors, floats) if found else ()

    def run(step: Callable[[XlaCall | PythonCall], list[Any]]) -> list[Any]:
        if in_xla:
            try:
                return step(in_xla)
            except SizeDependent:
                warnings.warn(_SIZE_DEPENDENT, RuntimeWarning, stacklevel=1)
        return step(in_python)

    def forward(tensors: Sequence[Any]) -> list[Any]:
        return run(lambda way: way.forward(tensors, watched))

    def backward(tensors: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        return run(lambda way: way.backward(tensors, watched or floats, upstream))

    if not floats or (found and tf.executing_eagerly() and not found.is_recording()):
        return deferred.returned(forward(tensors))
    second = partial(_second_derivative, deferred, dispatcher.options)
    return deferred.returned(with_gradient(forward, backward, second, tensors, len(deferred.program.results)))


def _second_derivative(
    deferred: Deferred, options: Options, values: Sequence[Any], given: tuple[int, ...], weights: dict[int, Any]
) -> list[Any]:
    """It is the pullback of a pullback, and a call like any other."""
    program, numbers = deferred.program, tuple(deferred.numbers)
    shapes = deferred.array_shapes
    first = pullback_of(program, shapes, numbers, tuple(weights), given)
    shapes += tuple(deferred.shapes[program.results[number]] for number in given)
    floats = tuple(number for number, value in enumerate(values) if has_gradient(value))
    second = pullback_of(first.program, shapes, numbers, floats, tuple(range(len(first.gives))))
    arguments = *values, *map(weights.get, first.gives), *numbers
    results = call(_dispatcher(second.program, options), arguments, {}, None) if second.gives else []
    return [*map(dict(zip(second.gives, results, strict=True)).get, range(len(values)))]


@lru_cache(maxsize=1024)
def _dispatcher(program: Program, options: Options) -> Dispatcher:
    return Dispatcher(ProgramBinder(program), replace(options, out_dtype=None))


def _watched(found: Internals, tensors: Sequence[Any], floats: tuple[int, ...]) -> tuple[int, ...]:
    """The tensors whose gradients the forward pass must prepare. With no tape, it saves nothing."""
    if not found.is_recording():
        return ()
    if not tf.executing_eagerly():  # the graph can be used again under a tape that watches others
        return floats
    return tuple(number for number in floats if found.is_watched([tensors[number]]))
