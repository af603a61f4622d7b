"""Fourier transforms, convolutions and sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilemm.interop.jaxpr.table import Equation, entry
from tilemm.tracing import arranging, fourier, gathering, joining, ordering, windows


@entry("fft")
def _fourier(equation: Equation, x: Any, fft_type: Any, fft_lengths: Sequence[int]) -> Any:
    axes, kind = range(-len(fft_lengths), 0), fft_type.name
    if kind == "RFFT":
        return fourier.of_reals(x, axes)
    if kind == "FFT":
        return fourier.transform(x, axes)
    found = fourier.to_reals(x, axes, fft_lengths[-1]) if kind == "IRFFT" else fourier.transform(x, axes, inverse=True)
    return found / math.prod(fft_lengths)


@entry("conv_general_dilated")
def _convolution(
    equation: Equation,
    x: Any,
    weight: Any,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
) -> Any:
    if batch_group_count != 1 or set(lhs_dilation) - {1}:
        raise equation.refusal("a transposed convolution, or one with groups of its batch,")
    x_axes, weight_axes, result_axes = dimension_numbers
    x, weight = (arranging.permuted(x, x_axes), arranging.permuted(weight, weight_axes))
    x, weight = (one if one.type_ is equation.dtype else one.converted(equation.dtype) for one in (x, weight))
    settings = zip(weight.sizes[2:], window_strides, rhs_dilation, strict=True)
    sweeps = [windows.Sweep(size, step, 0, dilation) for size, step, dilation in settings]
    found = windows.convolve(joining.pad(x, [(0, 0), (0, 0), *padding]), weight, sweeps, feature_group_count)
    return arranging.permuted(found, [result_axes.index(axis) for axis in range(found.ndim)])


@entry("sort")
def _sort(equation: Equation, *operands: Any, dimension: int, num_keys: int) -> list[Any]:
    if num_keys != 1:
        raise equation.refusal("a sort by several keys")
    _, order = ordering.ranked(operands[0], dimension)
    return [gathering.take_along_axis(x, order, dimension) for x in operands]


@entry("top_k")
def _top(equation: Equation, x: Any, k: int, axis: int = -1) -> list[Any]:
    return [*ordering.ranked(x, axis, k, descends=True)]


@entry("lt_to", "le_to")
def _in_total_order(equation: Equation, x: Any, y: Any) -> Any:
    return ordering.is_before(x, y) if equation.own.primitive.name == "lt_to" else ~ordering.is_before(y, x)
