"""Describes TensorFlow's tensors to the tracer. A size that a graph does not know yet is traced at a sample value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import tensorflow as tf

from tilemm.errors import DTypeError, ShapeError
from tilemm.frameworks.deferred import Deferred, defer
from tilemm.ir.dtypes import DType, resolve
from tilemm.runtime.dispatch import Dispatcher
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.pytree import leaves
from tilemm.tracing.trace import ArraySpec

LIBRARY = "TensorFlow"
SAMPLE_SIZE = 5040  # it has many divisors, so most reshapes take it


@dataclass(frozen=True)
class _Dialect(Dialect):
    def own_dtype(self, dtype: DType) -> Any:
        return tf.as_dtype(dtype.name)


def dialect(arguments: Any) -> Dialect:
    return _Dialect(Library.TENSORFLOW, tf.Tensor)


def describe(value: Any, samples: Iterator[int] | None = None) -> ArraySpec | None:
    """`samples` gives a value for each unknown size."""
    if not isinstance(value, tf.Tensor | tf.Variable):
        return None
    if value.shape.rank is None:
        raise ShapeError("A tensor has an unknown number of dimensions. Give it one with tf.ensure_shape.")
    samples = samples or repeat(SAMPLE_SIZE)
    return ArraySpec(
        check_type(resolve(value.dtype.name, "A tensor"), "A tensor"),
        tuple(next(samples) if size is None else size for size in value.shape),
        tf.Variable if isinstance(value, tf.Variable) else tf.Tensor,
    )


def has_gradient(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def check_type(dtype: DType, what: str) -> DType:
    if dtype.is_short_float and dtype.size == 1:
        raise DTypeError(
            f"{what} is {dtype}, whose memory TensorFlow cannot share. Use bfloat16, which holds it exactly."
        )
    return dtype


def traced_at(dispatcher: Dispatcher, arguments: Any, samples: Sequence[int]) -> Deferred:
    remaining, types = iter(samples), dispatcher.options.out_dtype
    return defer(
        dispatcher.binder, arguments, lambda leaf: describe(leaf, remaining), LIBRARY, types, dialect(arguments)
    )


def traced(dispatcher: Dispatcher, arguments: Any) -> tuple[Deferred, list[int]]:
    """It also gives the samples that it found for the unknown sizes."""
    sizes = [size for leaf in leaves(arguments) if describe(leaf) for size in leaf.shape]
    samples = [SAMPLE_SIZE] * sizes.count(None)
    try:
        return traced_at(dispatcher, arguments, samples), samples
    except ShapeError:
        for known in sorted(set(filter(None, sizes)), reverse=True) if samples else ():  # some must match a known size
            with suppress(ShapeError):
                return _with_the_rest_free(dispatcher, arguments, [known] * len(samples))
        raise


def _with_the_rest_free(dispatcher: Dispatcher, arguments: Any, samples: list[int]) -> tuple[Deferred, list[int]]:
    found = traced_at(dispatcher, arguments, samples)
    for number in range(len(samples)):
        trial = [*samples[:number], SAMPLE_SIZE, *samples[number + 1 :]]
        with suppress(ShapeError):
            found, samples = traced_at(dispatcher, arguments, trial), trial
    return found, samples
