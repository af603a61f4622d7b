"""Runs a call's passes as XlaCallModule ops, each of which holds one custom call. A SavedModel can store those."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import tensorflow as tf

from tilemm import errors
from tilemm.autodiff.passes import Gradient
from tilemm.frameworks.deferred import Deferred, gradient_of
from tilemm.frameworks.tensorflow.internals import Internals
from tilemm.frameworks.tensorflow.sizes import Equality, PartialShape, Sizes
from tilemm.frameworks.tensorflow.stablehlo import module_text
from tilemm.frameworks.xla.custom_call import CustomCall
from tilemm.ir.graph import Program
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.options import Options
from tilemm.runtime.passes import Passes

_CALL_MODULE_VERSION = 9
_STABLEHLO_VERSION = "1.3.0"  # the first whose custom calls have named attributes
_PLATFORMS = "CPU", "CUDA"
_HANDLERS_ERROR = re.compile(r"tilemm raised (\w+): (.*?)(?:\n\t| \[Op:|\Z)", re.DOTALL)


class SizeDependent(Exception):
    """A pass cannot be written once for all the values of a graph's unknown sizes."""


class _Module(NamedTuple):
    serialized: bytes
    types: list[Any]  # of the results
    shapes: list[PartialShape]


@lru_cache(maxsize=1024)
def _sizes(call: CustomCall, shapes: tuple[PartialShape, ...], samples: tuple[Shape, ...]) -> Sizes:
    if (sizes := Sizes.of(call.program, call.numbers, shapes, samples)) is None:
        raise SizeDependent
    return sizes


@lru_cache(maxsize=1024)
def _module(internals: Internals, call: CustomCall, shapes: tuple[PartialShape, ...], sizes: Sizes) -> _Module:
    return _Module(
        internals.serialize(module_text(call, shapes, sizes), _STABLEHLO_VERSION),
        [tf.as_dtype(call.program.nodes[result].dtype.name) for result in call.program.results],
        [tuple(size if isinstance(size, int) else None for size in shape) for shape in sizes.results],
    )


def _shapes_of(tensors: Sequence[Any]) -> tuple[PartialShape, ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors)


class XlaCall:
    def __init__(self, internals: Internals, deferred: Deferred, options: Options) -> None:
        self._internals = internals
        self._call = CustomCall(deferred.program, replace(options, out_dtype=None), tuple(deferred.numbers))
        self.samples = deferred.array_shapes
        self._recorded: tuple[_XlaPasses, list[Any]] | None = None  # with the residuals

    def forward(self, tensors: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
        """It saves what the `wanted` gradients need."""
        passes = None
        with suppress(errors.DTypeError):  # there is no such gradient, which `backward` says if it is ever asked for
            passes = self._passes(tensors, wanted) if wanted else None
        if passes is None:
            return self.run(self._call.program, tensors, self.samples)
        results, residuals = passes.forward(tensors)
        self._recorded = passes, residuals
        return results

    def backward(self, tensors: Sequence[Any], wanted: tuple[int, ...], upstream: Sequence[Any]) -> list[Any]:
        if self._recorded:
            passes, residuals = self._recorded
        else:  # a graph that was traced with no tape in sight
            passes = self._passes(tensors, wanted)
            residuals = passes.forward(tensors)[1]
        return passes.backward(residuals, upstream)

    def _passes(self, tensors: Sequence[Any], wanted: tuple[int, ...]) -> _XlaPasses:
        any_size = not all(tensor.shape.is_fully_defined() for tensor in tensors)
        return _XlaPasses(self, gradient_of(self._call.program, self.samples, self._call.numbers, wanted, any_size))

    def equalities(self, program: Program, tensors: Sequence[Any]) -> tuple[Equality, ...]:
        return _sizes(replace(self._call, program=program), _shapes_of(tensors), self.samples).equalities

    def run(
        self, program: Program, tensors: Sequence[Any], samples: tuple[Shape, ...], required: tuple[Equality, ...] = ()
    ) -> list[Any]:
        """XLA checks what is `required`. The handler checks all that the program itself needs."""
        call, shapes = replace(self._call, program=program), _shapes_of(tensors)
        module = _module(self._internals, call, shapes, _sizes(call, shapes, samples)._replace(equalities=required))
        # TensorFlow would move the op to a GPU, if it has one.
        is_for_host = (self._call.options.device or "").startswith(("cpu", "emulator"))
        try:
            with tf.device("CPU:0") if is_for_host else nullcontext(), self._internals.unrecorded():
                results = self._internals.call_module(
                    list(tensors),
                    version=_CALL_MODULE_VERSION,
                    module=module.serialized,
                    Tout=module.types,
                    Sout=module.shapes,
                    platforms=_PLATFORMS,
                )
        except tf.errors.OpError as error:  # an eager call's error gets its own type back
            if (found := _HANDLERS_ERROR.search(error.message)) and hasattr(errors, found[1]):
                raise getattr(errors, found[1])(found[2]) from None
            raise
        # For a persistent tape, a graph differentiates all that its backward pass reads, and this op has no gradient.
        return list(results if tf.executing_eagerly() else map(tf.stop_gradient, results))


class _XlaPasses(Passes):
    def __init__(self, call: XlaCall, gradient: Gradient) -> None:
        super().__init__(gradient)
        self._call = call

    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        # The derivative holds only while the same sizes broadcast. Both passes check that, since a graph can drop this.
        self._required = self._call.equalities(self.gradient.forward, arrays)
        returned = self._call.run(self.gradient.forward, arrays, self._call.samples, self._required)
        self._models = self.gradient.backward_inputs([*arrays, *returned])
        return returned

    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        """Where only a shape is needed, the forward pass's tensor lends it."""
        forward, samples = self.gradient.forward, self._call.samples
        shapes = infer_shapes(forward, samples)
        samples = tuple(self.gradient.backward_inputs([*samples, *(shapes[result] for result in forward.results)]))
        tensors = [model if array is None else array for array, model in zip(arrays, self._models, strict=True)]
        return self._call.run(program, tensors, samples, self._required)
