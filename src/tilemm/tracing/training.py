"""Dropout and cross-entropy."""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import DTypeError, OptionError, ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT32, INT32, INT64, Kind
from tilemm.ir.ops.hashes import RANDOM_BITS
from tilemm.ir.values import ArrayValue, apply, array_argument
from tilemm.tracing import functions, gathering, indexing, reducing
from tilemm.tracing.dialect import Library, library_of

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # SplitMix64's step, as an int64
_GOLDEN_32 = _GOLDEN >> 32 | 1
_MOST_KEY_WORDS = 4


def dropout(z: Any, p: Any, key: Any = None) -> Any:
    """Zeroes each element with probability p, and divides the others by 1 - p.

    `key` is an int or a small integer array. One key always gives one mask. With torch it can be left out.
    """
    z = array_argument("dropout", z)
    if isinstance(p, ArrayValue) or not 0 <= p <= 1:
        raise OptionError(f"{user_place()}: dropout's p is {p}. Give a number from 0 to 1.")
    if not z.type_.is_inexact:
        raise DTypeError(f"{user_place()}: dropout needs floats, and {z.label} is {z.type_}. Use .astype() first.")
    if p == 0 or p == 1:
        return z * 0 if p else z
    factor = functions.where(uniform(z, key) >= p, z.scope.zeros((), z.type_.compute) + 1 / (1 - p), 0)
    return z * factor.retyped(z.type_)


def uniform(z: Any, key: Any = None) -> Any:
    """A float32 from [0, 1) for each element of z, from the key and the element's row-major position alone."""
    # A kernel works out the terms of all axes but the last once a row. What is left for each element has 32 bits.
    mixed, scope = _mixed(z, key), z.scope
    terms = [scope.positions(size, axis, z.ndim) * math.prod(z.shape[axis + 1 :]) for axis, size in enumerate(z.shape)]
    row = sum(terms[:-1], start=scope.zeros((), INT64))
    counter = (mixed + row * _GOLDEN_32).converted(INT32)
    if terms:
        counter = counter + scope.positions(z.shape[-1], z.ndim - 1, z.ndim).converted(INT32) * _GOLDEN_32
    own_key = ((mixed >> 32) + (row >> 32) * _GOLDEN_32).converted(INT32)  # it changes where the counter comes round
    return apply("draw", counter, own_key).converted(FLOAT32) * 2.0**-RANDOM_BITS


def _mixed(z: Any, key: Any) -> Any:
    if key is None:
        if library_of(z) is not Library.TORCH:
            raise TraceError(f"{user_place()}: only torch has a generator for dropout. Pass key=, an int or an array.")
        return z.scope.draw_key()
    words = [key]
    if isinstance(key, ArrayValue):
        words = list(key.reshaped((-1,))) if math.prod(key.shape) <= _MOST_KEY_WORDS else []
    if not words or not (key.type_.kind is Kind.INTEGER if isinstance(key, ArrayValue) else isinstance(key, int)):
        raise DTypeError(
            f"{user_place()}: dropout's key is {key!r}. Give an int, or 1 to {_MOST_KEY_WORDS} in an array."
        )
    mixed = z.scope.zeros((), INT64)
    for word in words:
        mixed = apply("mix", mixed + _GOLDEN + (word.converted(INT64) if isinstance(word, ArrayValue) else word))
    return mixed


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
    reduction: str = "mean",
    weight: Any = None,
) -> Any:
    """Minus the log of each label's softmax probability, with the classes along the last axis."""
    logits, labels = array_argument("cross_entropy", logits), array_argument("cross_entropy", labels)
    _check(logits, labels, label_smoothing, reduction)
    counts = labels != ignore_index
    chosen = functions.where(counts, labels, 0)[..., None]
    values = functions.as_float(logits)
    largest = reducing.max(values, -1, True)
    shift, log_total = functions.detach(largest), functions.log(values.reduced("exp_sum", (values.ndim - 1,), largest))
    loss = log_total - (gathering.take_along_axis(values, chosen, -1) - shift)
    share = None if weight is None else indexing.take(weight, chosen)
    loss = loss if share is None else loss * share
    if label_smoothing != 0:
        spread = reducing.mean(values if weight is None else values * weight, -1, True)
        everything = shift + log_total if weight is None else (shift + log_total) * reducing.mean(weight)
        loss = (1 - label_smoothing) * loss + label_smoothing * (everything - spread)
    loss = functions.where(counts, loss[..., 0], 0)
    if reduction != "mean":
        return loss if reduction == "none" else reducing.sum(loss)
    return reducing.sum(loss) / reducing.sum(counts if share is None else functions.where(counts, share[..., 0], 0))


def _check(logits: Any, labels: Any, label_smoothing: Any, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise OptionError(f"{user_place()}: reduction is {reduction!r}. Use 'mean', 'sum' or 'none'.")
    if not 0 <= label_smoothing <= 1:
        raise OptionError(f"{user_place()}: label_smoothing is {label_smoothing}. Give a number from 0 to 1.")
    if labels.type_.kind is not Kind.INTEGER:
        raise DTypeError(
            f"{user_place()}: {labels.label} is {labels.type_}, and labels must be integers. "
            "For probabilities p, write -tm.sum(p * tm.log_softmax(logits), -1)."
        )
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ShapeError(
            f"{user_place()}: {logits.label} is {logits.sizes} and {labels.label} is {labels.sizes}. "
            "Give one label for each row of logits, with the classes along the last axis."
        )
