"""Normalising layers, and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import Unsupported, entry, in_type
from tilemm.ir.builder import user_place
from tilemm.tracing import arranging, functions, making, reducing, statistics, training


def _last_axes(x: Any, sizes: Sequence[Any]) -> tuple[int, ...]:
    if not sizes or tuple(sizes) != x.shape[max(0, x.ndim - len(sizes)) :]:
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes}, and normalized_shape is {tuple(sizes)}. Give its last sizes."
        )
    return tuple(range(x.ndim - len(sizes), x.ndim))


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The mean and the variance."""
    return reducing.mean(x, axes, True), statistics.var(x, axes, True)


def _affine(normalised: Any, weight: Any, bias: Any, x: Any) -> Any:
    scaled = normalised if weight is None else normalised * weight
    return in_type(scaled if bias is None else scaled + bias, x.type_)


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    return [None if vector is None else vector[(slice(None),) + (None,) * (x.ndim - 2)] for vector in vectors]


@entry("layer_norm")
def layer_norm(x: Any, sizes: Sequence[Any], weight: Any, bias: Any, eps: Any, uses_cudnn: bool) -> Any:
    return layer_norm_and_moments(x, sizes, weight, bias, eps)[0]


@entry("native_layer_norm")
def layer_norm_and_moments(x: Any, sizes: Sequence[Any], weight: Any, bias: Any, eps: Any) -> Any:
    mean, variance = _moments(x, _last_axes(x, sizes))
    scale = functions.rsqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias, x), mean, scale


@entry("rms_norm")
def rms_norm(x: Any, sizes: Sequence[Any], weight: Any, eps: Any) -> Any:
    return rms_norm_and_scale(x, sizes, weight, eps)[0]


@entry("_fused_rms_norm")
def rms_norm_and_scale(x: Any, sizes: Sequence[Any], weight: Any, eps: Any) -> Any:
    eps = torch.finfo(getattr(torch, x.type_.compute.name)).eps if eps is None else eps
    scale = functions.rsqrt(reducing.mean(x * x, _last_axes(x, sizes), True) + eps)
    return _affine(x * scale, weight, None, x), scale


@entry("group_norm")
def group_norm(x: Any, groups: Any, weight: Any, bias: Any, eps: Any, uses_cudnn: bool) -> Any:
    grouped = arranging.unflatten(x, 1, (groups, x.shape[1] // groups))
    mean, variance = _moments(grouped, tuple(range(2, grouped.ndim)))
    normalised = ((grouped - mean) * functions.rsqrt(variance + eps)).reshaped(x.shape)
    return arranging.copied(_affine(normalised, *_by_channel(x, weight, bias), x))  # type: ignore[call-arg]


@entry("batch_norm")
def batch_norm(x: Any, *args: Any) -> Any:
    return _channel_norm(x, (0, *range(2, x.ndim)), *args)


@entry("instance_norm")
def instance_norm(x: Any, *args: Any) -> Any:
    return _channel_norm(x, tuple(range(2, x.ndim)), *args)


def _channel_norm(
    x: Any,
    axes: tuple[int, ...],
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    measures: bool,
    momentum: Any,
    eps: Any,
    uses_cudnn: bool,
) -> Any:
    if not measures and (running_mean is None or running_variance is None):
        raise Unsupported("it has no statistics to use", "Give running_mean and running_var.")
    mean, variance = _moments(x, axes) if measures else _by_channel(x, running_mean, running_variance)
    if measures:
        count = math.prod(x.shape[axis] for axis in axes)
        for running, measured in ((running_mean, mean), (running_variance, variance * count / (count - 1))):
            if running is not None:
                latest = reducing.mean(measured, (0, *range(2, x.ndim)))
                functions.detach(running).assign((1 - momentum) * running + momentum * latest)
    weight, bias = _by_channel(x, weight, bias)
    return _affine((x - mean) * functions.rsqrt(variance + eps), weight, bias, x)


@entry("dropout")
def dropout(x: Any, p: Any, is_training: bool) -> Any:
    return training.dropout(x, p) if is_training else x


@entry("feature_dropout")
def dropout_of_channels(x: Any, p: Any, is_training: bool) -> Any:
    if not is_training or p == 0:
        return x
    return x * training.dropout(making.full(x.scope, (*x.shape[:2], *[1] * (x.ndim - 2)), 1, x.type_), p)


@entry("native_dropout")
def dropout_and_mask(x: Any, p: Any, is_training: bool | None) -> Any:
    factors = dropout(making.full(x.scope, x.shape, 1, x.type_), p, is_training is not False)
    return x * factors, factors != 0
