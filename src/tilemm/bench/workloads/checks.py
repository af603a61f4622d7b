"""Checks every element of a workload's result and gradients against the same function in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tilemm.bench.workloads.workload import Inputs, Tensor, Workload
from tilemm.testing.accuracy import Accuracy, worst

CHUNK_ROWS = 2048  # of which Llama's float64 logits take 2 GiB

# A layer rounds between its products, so its bounds are in units of its type's eps.
_ELEMENT_EPS = 8  # of the root mean square of the element's row: rows of a gradient differ a hundredfold in size
_NORM_EPS = 1  # in the Frobenius norm, which sees a small error that all elements share
_SCALAR_EPS = 1 / 16  # the roundings of a loss's terms average out


def reference(workload: Workload, inputs: Inputs) -> list[Tensor]:
    """As `inputs.run` gives them. For a 16-bit type they are kept in float32, to leave the contenders room."""
    wide = [_widened(argument) for argument in inputs.arguments]
    rows = len(wide[workload.by_rows[0]]) if workload.by_rows else 1
    parts, function = [], workload.exact_function or workload.function
    for start in range(0, rows, CHUNK_ROWS):
        chunk = slice(start, min(start + CHUNK_ROWS, rows)) if workload.by_rows else slice(None)
        result = function(*(x[chunk] if place in workload.by_rows else x for place, x in enumerate(wide)))
        if not result.ndim:
            result = result * (len(range(rows)[chunk]) / rows)
        if result.requires_grad:
            result.backward(None if inputs.upstream is None else inputs.upstream[chunk].to(result.dtype))
        parts.append(result.detach())
    whole = torch.cat(parts) if parts[0].ndim else torch.stack(parts).sum()
    exact = [whole, *(x.grad for x in Inputs(tuple(wide)).trained)]
    return [one.float() for one in exact] if getattr(torch, workload.dtype).itemsize == 2 else exact


def _widened(argument: Tensor) -> Tensor:
    is_inexact = isinstance(argument, torch.Tensor) and argument.dtype.to_real().is_floating_point
    if not is_inexact or argument.itemsize == 1:
        return argument
    wide = argument.detach().to(torch.promote_types(argument.dtype, torch.float64))
    return wide.requires_grad_(argument.requires_grad)


def compare(results: Sequence[Tensor], expected: Sequence[Tensor], eps: float) -> Accuracy:
    return worst([_compare(got, exact, eps) for got, exact in zip(results, expected, strict=True)])


def _compare(got: Tensor, exact: Tensor, eps: float) -> Accuracy:
    if got.shape != exact.shape or not got.isfinite().all():
        return Accuracy(math.inf, math.inf)
    error, exact = (got.to(exact.dtype) - exact).abs(), exact.abs()
    relative = float(error.norm(dtype=torch.float64) / exact.norm(dtype=torch.float64))
    if not exact.ndim:
        return Accuracy(relative / (_SCALAR_EPS * eps), relative)
    typical = exact.square().mean(-1, keepdim=True).sqrt()
    allowed = (eps * (exact + _ELEMENT_EPS * typical)).clamp_min_(torch.finfo(torch.float32).tiny)
    return Accuracy(max(float((error / allowed).max()), relative / (_NORM_EPS * eps)), relative)
