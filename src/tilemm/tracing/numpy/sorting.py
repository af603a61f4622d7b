"""NumPy's sorts, quantiles and histograms."""

from __future__ import annotations

import itertools
import math
from typing import Any

from tilemm.errors import OptionError, ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT64
from tilemm.tracing import arranging, functions, ordering, reducing
from tilemm.tracing.numpy import makers
from tilemm.tracing.numpy.table import (
    Array,
    Scope,
    as_array,
    as_inexact,
    check_choice,
    is_listed,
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
    _check_kth(a, kth, axis)
    return sort(a, axis)


@named("argpartition")
def argpartition(a: Array, kth: Any, axis: Any = -1) -> Any:
    _check_kth(a, kth, axis)
    return argsort(a, axis)


def _check_kth(a: Any, kth: Any, axis: Any) -> None:
    x, axis = with_axis(a, axis)
    size = x.shape[axis]
    for place in filter(is_number, kth if is_listed(kth) else [kth]):
        if size and not -size <= place < size:
            raise ShapeError(
                f"{user_place()}: kth is {place}, and that axis of {a.label} has {size} elements. Give 0 to {size - 1}."
            )


@named("quantile")
def quantile(
    scope: Scope, a: Array, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    check_choice("method", method, ["linear"])
    x, fractions = as_inexact(a), as_array(scope, q).converted(FLOAT64)
    ordering.check_q(q)
    return ordering.quantiles(x, fractions, reducing.checked_axes(x, axis), keepdims).converted(x.type_)


@named("percentile")
def percentile(
    scope: Scope, a: Array, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    fractions = as_array(scope, q).converted(FLOAT64) / 100
    ordering.check_q(q, most=100)
    return quantile(scope, a, fractions, axis, method=method, keepdims=keepdims)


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
    if weights is not None and weights.shape != a.shape:
        raise ShapeError(
            f"{user_place()}: {a.label} is {a.sizes} and its weights are {weights.sizes}. Give them its shape."
        )
    values = a.reshaped((-1, 1))
    if is_number(bins):
        _check_even_bins(bins, range)
        low, high = (reducing.min(a), reducing.max(a)) if range is None else (as_array(scope, end) for end in range)
        margin = functions.where(low == high, 0.5, 0.0)
        edges = makers.linspace(scope, as_inexact(low) - margin, as_inexact(high) + margin, bins + 1)
        edges = edges.converted(as_inexact(a).type_)
    else:
        edges = as_array(scope, bins)
        _check_edges(bins, edges)
    is_last = scope.positions(edges.shape[0] - 1) == edges.shape[0] - 2
    inside = (values >= edges[:-1]) & ((values < edges[1:]) | (is_last & (values == edges[1:])))
    counts = reducing.sum(inside if weights is None else functions.where(inside, weights.reshaped((-1, 1)), 0), 0)
    return (as_inexact(counts) / (edges[1:] - edges[:-1]) / reducing.sum(counts) if density else counts), edges


def _check_even_bins(count: Any, ends: Any) -> None:
    if count < 1:
        raise OptionError(f"{user_place()}: bins is {count}. Give at least 1, or a list of edges.")
    if not is_listed(ends):
        return
    if len(ends) != 2 or (all(map(is_number, ends)) and not -math.inf < ends[0] <= ends[1] < math.inf):
        raise OptionError(f"{user_place()}: range is {ends}. Give two finite numbers, the lower one first.")


def _check_edges(given: Any, edges: Any) -> None:
    if edges.ndim != 1:
        raise ShapeError(f"{user_place()}: the bins are {edges.sizes}. Give their number, or a vector of edges.")
    if is_listed(given) and all(map(is_number, given)) and any(low > high for low, high in itertools.pairwise(given)):
        raise OptionError(f"{user_place()}: the edges of the bins are {given}. Give them in rising order.")
