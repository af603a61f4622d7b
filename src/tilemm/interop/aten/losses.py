"""Losses."""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import check_not_negative, entry, in_type, with_gradients
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import Kind
from tilemm.tracing import arranging, functions, gathering, indexing, reducing, training
from tilemm.tracing.functions import where

_REDUCTIONS = "none", "mean", "sum"  # by torch's numbers for them
_LOWEST_LOG = -100  # in torch's binary cross-entropy
_LEAST_VARIANCE = 1e-12  # in its gradient


def _reduced(losses: Any, reduction: int) -> Any:
    kind = _REDUCTIONS[reduction]
    return losses if kind == "none" else in_type(getattr(reducing, kind)(losses), losses.type_)


def _classes_last(x: Any) -> Any:
    return arranging.move_axis(x, 1, -1) if x.ndim > 2 else x


def _one_for_each_row(labels: Any, x: Any) -> Any:
    return labels[0] if x.ndim == labels.ndim == 1 and labels.shape[0] == 1 else labels


@entry("cross_entropy_loss")
def cross_entropy(x: Any, target: Any, weight: Any, reduction: int, ignore_index: Any, smoothing: Any) -> Any:
    logits = _classes_last(x)
    if target.type_.kind is not Kind.FLOAT:
        options = {"ignore_index": ignore_index, "label_smoothing": smoothing, "reduction": _REDUCTIONS[reduction]}
        return in_type(training.cross_entropy(logits, _one_for_each_row(target, x), weight=weight, **options), x.type_)
    if target.shape != x.shape:
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes} and {target.label} is {target.sizes}. "
            "Give a probability for each logit, or labels that are integers."
        )
    shares = _classes_last(target if smoothing == 0 else target * (1 - smoothing) + smoothing / logits.shape[-1])
    terms = reducing.log_softmax(logits) * (shares if weight is None else shares * weight)
    return _reduced(in_type(-reducing.sum(terms, -1), terms.type_), reduction)


@entry("nll_loss_nd", "nll_loss", "nll_loss2d")
def negative_log_likelihood(*args: Any) -> Any:
    return negative_log_likelihood_and_weight(*args)[0]


@entry("nll_loss_forward", "nll_loss2d_forward")
def negative_log_likelihood_and_weight(x: Any, labels: Any, weight: Any, reduction: int, ignore_index: Any) -> Any:
    logs, labels = _classes_last(x), _one_for_each_row(labels, x)
    if logs.shape[:-1] != labels.shape:
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes} and {labels.label} is {labels.sizes}. "
            "Give one label for each row, with the classes along axis 1."
        )
    counts = labels != ignore_index
    chosen = where(counts, labels, 0)
    losses = -gathering.take_along_axis(logs, chosen[..., None], -1)[..., 0]
    shares = counts if weight is None else where(counts, indexing.take(weight, chosen), 0)
    losses, total = where(counts, losses if weight is None else losses * shares, 0), reducing.sum(shares)
    if _REDUCTIONS[reduction] != "none":
        losses = reducing.sum(losses) / total if _REDUCTIONS[reduction] == "mean" else reducing.sum(losses)
    return in_type(losses, x.type_), in_type(total, x.type_)


@entry("mse_loss")
def squared_error(x: Any, target: Any, reduction: int) -> Any:
    return _reduced(functions.square(x - target), reduction)


@entry("huber_loss")
def huber(x: Any, target: Any, reduction: int, delta: Any) -> Any:
    check_not_negative("huber_loss's delta", delta, allows_zero=False)
    error = abs(x - target)
    return _reduced(where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction)


@entry("smooth_l1_loss")
def smooth_absolute_error(x: Any, target: Any, reduction: int, beta: Any) -> Any:
    check_not_negative("smooth_l1_loss's beta", beta)
    return _reduced(abs(x - target) if beta == 0 else huber(x, target, 0, beta) / beta, reduction)


@entry("soft_margin_loss")
def soft_margin(x: Any, target: Any, reduction: int) -> Any:
    return _reduced(functions.softplus(-x * target), reduction)


@entry("binary_cross_entropy")
def binary_cross_entropy(p: Any, target: Any, weight: Any, reduction: int) -> Any:
    log_p, log_q = functions.log(p), functions.log1p(-p)
    value = (target - 1) * functions.maximum(log_q, _LOWEST_LOG) - target * functions.maximum(log_p, _LOWEST_LOG)
    losses = with_gradients(
        where((p < 0) | (p > 1), math.nan, value),
        (p, lambda g: g * (p - target) / functions.maximum(p * (1 - p), _LEAST_VARIANCE)),
        (target, lambda g: g * (log_q - log_p)),
    )
    return _reduced(losses if weight is None else losses * weight, reduction)


@entry("binary_cross_entropy_with_logits")
def binary_cross_entropy_of_logits(x: Any, target: Any, weight: Any, positive_weight: Any, reduction: int) -> Any:
    minus_log_p, linear = functions.softplus(-x), (1 - target) * x
    if positive_weight is not None:
        minus_log_p = minus_log_p * (1 + (positive_weight - 1) * target)
    losses = linear + minus_log_p
    return _reduced(in_type(losses if weight is None else losses * weight, target.type_), reduction)
