"""NumPy's sorts, quantiles and histograms."""

from __future__ import annotations

from typing import Any

from tilemm.ir.dtypes import FLOAT64
from tilemm.tracing import arranging, functions, ordering, reducing
from tilemm.tracing.numpy import makers
from tilemm.tracing.numpy.table import (
    Array,
    Scope,
    as_array,
    as_inexact,
    check_choice,
    is_number,
    named,
    with_axis,
)


@named("sort")
def sort(a: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    values, _ = ordering.ranked(*with_axis(a, axis))
    return arranging.copied(values)


@named("argsort", ".argsort")
def argsort(a: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    _, indices = ordering.ranked(*with_axis(a, axis))
    return arranging.copied(indices)


@named("partition")
def partition(a: Array, kth: Any, axis: Any = -1) -> Any:
    """A sort is a partition at every place."""
    return sort(a, axis)


@named("argpartition")
def argpartition(a: Array, kth: Any, axis: Any = -1) -> Any:
    return argsort(a, axis)


@named("quantile")
def quantile(a: Array, q: Array, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    check_choice("method", method, ["linear"])
    x = as_inexact(a)
    found = ordering.quantiles(x, q.converted(FLOAT64), reducing.checked_axes(x, axis), keepdims)
    is_outside = ((q < 0) | (q > 1))[(...,) + (None,) * (found.ndim - q.ndim)]
    return functions.where(is_outside, float("nan"), found).converted(x.type_)


@named("percentile")
def percentile(a: Array, q: Array, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return quantile(a, q.converted(FLOAT64) / 100, axis, method=method, keepdims=keepdims)


@named("median")
def median(a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    x, axes = as_inexact(a), reducing.checked_axes(a, axis)
    rows = ordering.as_rows(x, axes)
    ordered, size = ordering.ranked(rows, -1)[0], rows.shape[-1]
    middle, largest = (ordered[..., (size - 1) // 2] + ordered[..., size // 2]) / 2, ordered[..., -1]
    found = functions.where(largest != largest, largest, middle)
    return found.reshaped([1 if n in axes else own for n, own in enumerate(x.shape)]) if keepdims else found


@named("histogram")
def histogram(
    scope: Scope, a: Array, bins: Any = 10, range: Any = None, density: bool = False, weights: Array = None
) -> Any:
    """Each value is compared with every edge."""
    values = a.reshaped((-1, 1))
    if is_number(bins):
        low, high = (reducing.min(a), reducing.max(a)) if range is None else (as_array(scope, end) for end in range)
        margin = functions.where(low == high, 0.5, 0.0)
        edges = makers.linspace(scope, as_inexact(low) - margin, as_inexact(high) + margin, bins + 1)
        edges = edges.converted(as_inexact(a).type_)
    else:
        edges = as_array(scope, bins)
    is_last = scope.positions(edges.shape[0] - 1) == edges.shape[0] - 2
    inside = (values >= edges[:-1]) & ((values < edges[1:]) | (is_last & (values == edges[1:])))
    counts = reducing.sum(inside if weights is None else functions.where(inside, weights.reshaped((-1, 1)), 0), 0)
    return (as_inexact(counts) / (edges[1:] - edges[:-1]) / reducing.sum(counts) if density else counts), edges
