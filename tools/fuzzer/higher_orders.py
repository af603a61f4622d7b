"""A torch function's second derivatives, tangents and batches, fused and plain, both in float64 on the CPU."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import tilemm as tm
from fuzzer.drafts import Draft
from fuzzer.libraries import upstream_for

_TOLERANCE, _FLOAT32_TOLERANCE = 1e-9, 1e-4  # of the largest element


def _weights(torch: Any, x: Any, number: int) -> Any:
    return torch.as_tensor(upstream_for(tuple(x.shape), number, 1.0)).to(x)


def _second_derivatives(torch: Any, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    leaves = [x.clone().requires_grad_() for x in tensors]
    found = function(*leaves)
    for _ in range(2):
        total = sum((x * (x + _weights(torch, x, number))).sum() for number, x in enumerate(found))
        found = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
    return found


def _tangents(torch: Any, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    steps = tuple(_weights(torch, x, number) for number, x in enumerate(tensors))
    return torch.func.jvp(function, tuple(x.clone() for x in tensors), steps)[1]


def _batched_gradients(torch: Any, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    def total(first: Any) -> Any:
        return sum((x * x).sum() for x in function(first, *tensors[1:]))

    return [torch.func.vmap(torch.func.grad(total), -1)(torch.stack([tensors[0], -tensors[0]], -1))]


def compare_higher_orders(draft: Draft, rng: random.Random, wanted: list[str]) -> int:
    """It gives the number of arrays that it compared."""
    torch, derive = draft.library.names["torch"], rng.choice((_second_derivatives, _tangents, _batched_gradients))
    if derive is _tangents and "Steep" in draft.text:  # which has no jvp in torch
        return 0
    if derive is _second_derivatives and "huber" in draft.text:  # whole numbers meet the kink in its slope
        return 0

    def derived(function: Callable[..., Any]) -> Any:
        arrays = {name: draft.library.array(a, draft.wide_type(a.dtype)) for name, a in draft.arguments.items()}

        def of_wanted(*tensors: Any) -> list[Any]:
            results = function(**arrays | draft.numbers | dict(zip(wanted, tensors, strict=True)))
            return [result for result in results if result.is_floating_point()]

        return derive(torch, of_wanted, [arrays[name] for name in wanted])

    try:
        exact = derived(draft.function())
    except (RuntimeError, TypeError, tm.Error):  # torch lacks a rule, or nothing has a gradient
        return 0
    got = derived(tm.fuse(draft.function(dropout=tm.dropout), device="cpu"))
    tolerance = _FLOAT32_TOLERANCE if ".float()" in draft.text else _TOLERANCE
    for found, right in zip(got, exact, strict=True):
        if right.isfinite().all():
            allowance = tolerance * (1 + float(right.detach().abs().max()))
            torch.testing.assert_close(
                found, right, check_dtype=False, rtol=0, atol=allowance, msg=lambda text: f"{derive.__name__}: {text}"
            )
    return len(exact)
