"""Gives TensorFlow a call's backward pass as a custom gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tilemm.errors import DTypeError, Error, TraceError
from tilemm.frameworks.tensorflow.internals import internals
from tilemm.frameworks.tensorflow.tensors import has_gradient

_NO_SECOND_DERIVATIVE = "A fused function has no second derivative. Use TensorFlow's own ops for that part."


def with_gradient(
    forward: Callable[..., list[Any]], backward: Callable[..., list[Any]], inputs: list[Any], count: int
) -> Any:
    """`count` is the number of results.

    An unused one's gradient arrives as zeros, which could meet an infinity. So where there are several, each has a
    flag beside it, whose own gradient is 1 if the result is used.
    """

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def function(*tensors: Any) -> Any:
        results = forward(tensors)
        floats = [number for number, result in enumerate(results) if has_gradient(result)]
        flags = [_flag(0.0) for _ in results] if len(floats) > 1 else []

        def gradients(*upstream: Any) -> list[Any]:
            given = {
                number: tf.ensure_shape(tf.convert_to_tensor(upstream[number]), results[number].shape)
                for number in floats
                if upstream[number] is not None and (not flags or _may_be_raised(upstream[count + number]))
            }
            try:
                return _last_derivative(backward, tensors, given, count) if given else [None] * len(tensors)
            except DTypeError as error:
                return _refusal(error, tensors)

        return [*results, *flags], gradients

    returned = function(*inputs)
    results, flags = returned[:count], returned[count:]
    return list(map(_flagged, results, flags)) if flags else results


def _flag(value: float) -> Any:
    with tf.device("CPU:0"):  # so that reading it waits for no GPU
        return tf.constant(value)


def _may_be_raised(flag: Any) -> bool:
    """In the gradient that a SavedModel stores, it is not known."""
    return flag is not None and bool(tf.get_static_value(flag) != 0)


def _flagged(result: Any, flag: Any) -> Any:
    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def identity(result: Any, flag: Any) -> Any:
        return tf.identity(result), lambda gradient: (gradient, _flag(1.0))

    return identity(result, flag) if has_gradient(result) else result


def _last_derivative(
    backward: Callable[..., list[Any]], tensors: Sequence[Any], given: dict[int, Any], result_count: int
) -> list[Any]:
    """It takes the function's tensors, read or not, so that a second derivative finds it and is never a silent zero."""
    found: dict[int, Any] = {}

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def derivative(*values: Any) -> Any:
        upstream = dict(zip(given, values[len(tensors) :], strict=True))
        gradients = backward(values[: len(tensors)], list(map(upstream.get, range(result_count))))
        found.update((number, gradient) for number, gradient in enumerate(gradients) if gradient is not None)
        return list(found.values()), lambda *_: _refusal(TraceError(_NO_SECOND_DERIVATIVE), values)

    returned = derivative(*tensors, *given.values())
    return list(map(dict(zip(found, returned, strict=True)).get, range(len(tensors))))


def _refusal(error: Error, tensors: Sequence[Any]) -> list[Any]:
    """Saving a model traces every gradient, needed or not. So there this gives gradients that fail when they run."""
    if not ((found := internals()) and found.is_saving()):
        raise error
    with tf.control_dependencies([tf.Assert(False, [str(error)])]):  # XLA drops assertions, and then gives the NaN
        return [tensor * math.nan if has_gradient(tensor) else None for tensor in tensors]
