"""Scans and products along an axis, in as many steps as the axis's size has bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilemm.ir.values import array_argument
from tilemm.tracing import arranging, joining, making, reducing
from tilemm.tracing.arranging import part
from tilemm.tracing.reducing import Axis


def scan(combine: Callable[[Any, Any], Any], x: Any, axis: Any) -> Any:
    """Each element combined with all before it, by an associative function."""
    axis, stride = arranging.axis_of(x, axis), 1
    while stride < x.shape[axis]:
        done, earlier, later = (part(x, axis, *ends) for ends in ((None, stride), (None, -stride), (stride, None)))
        x, stride = joining.concatenate([done, combine(earlier, later)], axis), 2 * stride
    return arranging.copied(x)


def product(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    """Of the elements along these axes, in x's type. Each step multiplies neighbours."""
    x = array_argument("prod", x)
    axes = reducing.checked_axes(x, axis)
    for number in axes:
        if x.shape[number] == 0:
            x = making.full(x.scope, (*x.shape[:number], 1, *x.shape[number + 1 :]), 1, x.type_)
        while x.shape[number] > 1:
            if x.shape[number] % 2:
                x = joining.pad(x, [(0, 0)] * number + [(0, 1)], 1)
            x = part(x, number, None, None, 2) * part(x, number, 1, None, 2)
    return arranging.copied(x if keepdims else x[tuple(0 if n in axes else slice(None) for n in range(x.ndim))])
