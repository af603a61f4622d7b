"""The functions that work both inside a fused function and alone on arrays. Each takes `out` and the usual options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from tilemm.api import built_in, call_built_in, kept_from_autograph
from tilemm.higher_order import call_around
from tilemm.ir.dtypes import INT64, Kind
from tilemm.ir.values import ArrayValue
from tilemm.tracing import (
    contracting,
    experts,
    functions,
    gathering,
    joining,
    ordering,
    statistics,
    training,
)
from tilemm.tracing.reducing import Axis
from tilemm.tracing.trace import result_type


def _einsum(spec: str, *arrays: Any) -> Any:
    """As in tm.matmul, integers on their way to int64 are summed in it."""
    widens = result_type() is INT64 and all(isinstance(x, ArrayValue) and x.type_.kind < Kind.FLOAT for x in arrays)
    return contracting.einsum(spec, *(x.converted(INT64) if widens else x for x in arrays))


def _cross_entropy(logits: Any, labels: Any, ignore_index: Any, label_smoothing: Any, reduction: str) -> Any:
    return training.cross_entropy(
        logits, labels, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    )


@built_in(_einsum)
def einsum(spec: str, *arrays: Any, out: Any = None, **options: Any) -> Any:
    """The product of the arrays, summed over each letter that the result lacks, as in `numpy.einsum`."""
    return call_built_in("einsum", (spec, *arrays), out, options)


@built_in(experts.grouped_matmul)
def grouped_matmul(a: Any, b: Any, sizes: Any, *, out: Any = None, **options: Any) -> Any:
    """With b (G, K, N), consecutive groups of a's rows take their own matrix. With b (K, N), the groups divide K.

    `sizes` has an integer for each group, and the host never reads it.
    """
    return call_built_in("grouped_matmul", (a, b, sizes), out, options)


@kept_from_autograph
def mixture(
    expert: Callable[..., Any], x: Any, ids: Any, weights: Any, *params: Any, out: Any = None, **options: Any
) -> Any:
    """For each token t, the sum over j of `weights[t, j] * expert(x[t], *(p[ids[t, j]] for p in params))`.

    The expert is a function of a matrix of rows and of one expert's parameters. An id out of range adds nothing.
    """
    if out is None and params and any(type(one).__name__ == "DTensor" for one in (x, *params)):
        from tilemm.frameworks.torch import expert_parallel

        return expert_parallel.mixture(partial(mixture, expert, **options), x, ids, weights, *params)
    return call_around(experts.mixture, expert, (x, ids, weights, *params), out, options)


@built_in(joining.concatenate)
def concatenate(arrays: Sequence[Any], axis: int, *, out: Any = None, **options: Any) -> Any:
    """The arrays end to end along an axis that they have, in their common type."""
    return call_built_in("concatenate", (arrays, axis), out, options)


@built_in(joining.stack)
def stack(arrays: Sequence[Any], axis: int, *, out: Any = None, **options: Any) -> Any:
    """The arrays, which have one shape, side by side along a new axis."""
    return call_built_in("stack", (arrays, axis), out, options)


@built_in(gathering.take_along_axis)
def take_along_axis(z: Any, indices: Any, axis: int, *, out: Any = None, **options: Any) -> Any:
    """z's elements at these positions along one axis. One out of range reads NaN, or 0 for integers."""
    return call_built_in("take_along_axis", (z, indices, axis), out, options)


@built_in(ordering.topk)
def topk(z: Any, k: int, axis: int = -1, largest: bool = True, *, out: Any = None, **options: Any) -> Any:
    """The k largest or smallest along an axis, in order, as a named pair of `values` and `indices`.

    NaN is the largest value, and the lowest index wins a tie.
    """
    return call_built_in("topk", (z, k, axis, largest), out, options)


@built_in(functions.real)
def real(x: Any, *, out: Any = None, **options: Any) -> Any:
    """The real part."""
    return call_built_in("real", (x,), out, options)


@built_in(functions.imag)
def imag(x: Any, *, out: Any = None, **options: Any) -> Any:
    """The imaginary part, which is 0 unless x is complex."""
    return call_built_in("imag", (x,), out, options)


@built_in(functions.conj)
def conj(x: Any, *, out: Any = None, **options: Any) -> Any:
    """The complex conjugate. On an operand of a product it costs nothing."""
    return call_built_in("conj", (x,), out, options)


@built_in(statistics.var)
def var(x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0, *, out: Any = None, **options: Any) -> Any:
    """The sum of the squared distances from the mean, over their number less `ddof`."""
    return call_built_in("var", (x, axis, keepdims, ddof), out, options)


@built_in(statistics.std)
def std(x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0, *, out: Any = None, **options: Any) -> Any:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return call_built_in("std", (x, axis, keepdims, ddof), out, options)


@built_in(statistics.rms_norm)
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None, **options: Any) -> Any:
    """x over the root of its mean square along the last axis, times `weight`, in x's type."""
    return call_built_in("rms_norm", (x, weight, eps), out, options)


@built_in(statistics.layer_norm)
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None, **options: Any
) -> Any:
    """x with mean 0 and variance 1 along the last axis, times `weight`, plus `bias`, in x's type."""
    return call_built_in("layer_norm", (x, weight, bias, eps), out, options)


@built_in(training.dropout)
def dropout(z: Any, p: float, key: Any = None, *, out: Any = None, **options: Any) -> Any:
    """Zeroes each element with probability p, and divides the others by 1 - p.

    `key` is an int, a JAX key or an array of up to 4 integers. One key gives one mask. With torch it can be left out.
    """
    return call_built_in("dropout", (z, p, key), out, options)


@built_in(_cross_entropy)
def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    out: Any = None,
    **options: Any,
) -> Any:
    """Minus the log of each label's softmax probability, with the classes along the last axis."""
    return call_built_in("cross_entropy", (logits, labels, ignore_index, label_smoothing, reduction), out, options)
