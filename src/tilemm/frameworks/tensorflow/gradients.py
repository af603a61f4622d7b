"""Gives TensorFlow a call's backward pass as a custom gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tilemm.errors import DTypeError, Error
from tilemm.frameworks.tensorflow.internals import internals
from tilemm.frameworks.tensorflow.tensors import has_gradient

# From a backward pass's tensors, the results whose gradients it got, and the gradients of what it gave: theirs.
Second = Callable[[Sequence[Any], tuple[int, ...], dict[int, Any]], list[Any]]


def with_gradient(
    forward: Callable[..., list[Any]], backward: Callable[..., list[Any]], second: Second, inputs: list[Any], count: int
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
                number: _like(upstream[number], results[number])
                for number in floats
                if upstream[number] is not None and (not flags or _may_be_raised(upstream[count + number]))
            }
            try:
                if not given:
                    return [None] * len(tensors)
                return _differentiable_gradients(backward, second, tensors, given, count)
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


def _differentiable_gradients(
    backward: Callable[..., list[Any]], second: Second, tensors: Sequence[Any], given: dict[int, Any], result_count: int
) -> list[Any]:
    """It takes the function's tensors, read or not, since a second derivative starts again from those."""
    found: dict[int, Any] = {}

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def derivative(*values: Any) -> Any:
        upstream = dict(zip(given, values[len(tensors) :], strict=True))
        gradients = backward(values[: len(tensors)], list(map(upstream.get, range(result_count))))
        found.update((number, gradient) for number, gradient in enumerate(gradients) if gradient is not None)

        def again(*weights: Any) -> list[Any]:
            pairs = zip(found.items(), weights, strict=True)
            weighted = {number: _like(weight, own) for (number, own), weight in pairs if weight is not None}
            return second(values, tuple(given), weighted)

        return list(found.values()), again

    returned = derivative(*tensors, *given.values())
    return list(map(dict(zip(found, returned, strict=True)).get, range(len(tensors))))


def _like(gradient: Any, value: Any) -> Any:
    return tf.ensure_shape(tf.convert_to_tensor(gradient), value.shape)


def _refusal(error: Error, tensors: Sequence[Any]) -> list[Any]:
    """Saving a model traces every gradient, needed or not. So there this gives gradients that fail when they run."""
    if not ((found := internals()) and found.is_saving()):
        raise error
    with tf.control_dependencies([tf.Assert(False, [str(error)])]):  # XLA drops assertions, and then gives the NaN
        return [tensor * math.nan if has_gradient(tensor) else None for tensor in tensors]
