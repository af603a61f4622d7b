"""The lists of steps and endings, and what several of them need."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from fuzzer.drafts import Draft, Rejected

Step = Callable[[Draft, str], object]
STEPS: list[Step] = []  # each takes an exact value, and adds lines that give more of them
ENDINGS: list[Callable[[Draft, str], str]] = []  # each gives a result
_LARGEST_OPERAND = 64  # so that float32 holds every partial sum


def step(function: Step) -> Step:
    STEPS.append(function)
    return function


def ending(function: Callable[[Draft, str], str]) -> Callable[[Draft, str], str]:
    ENDINGS.append(function)
    return function


def partner(draft: Draft, x: str) -> str:
    """An array that broadcasts against x."""
    rng, shape = draft.rng, draft.shape(x)
    if rng.random() < 0.3:
        return rng.choice([name for name in draft.live if draft.shape(name) == shape] or [x])
    shape = rng.choice((shape, shape[-1:], (*shape[:-1], 1), (1,) * len(shape)))
    is_short = draft.aim.types.product in ("float16", "bfloat16")
    return draft.array(*shape, dtype="float32" if is_short and rng.random() < 0.2 else None)


def axis_of(draft: Draft, x: str) -> int:
    if not draft.shape(x):
        raise Rejected
    return draft.rng.randrange(-len(draft.shape(x)), 0)


def subscript(axis: int, entry: str) -> str:
    """For an axis that is counted from the end."""
    return f"[..., {entry}{', :' * (-1 - axis)}]"


def divisor_of(draft: Draft, size: int) -> int:
    return draft.rng.choice([number for number in range(2, min(size, 257)) if size % number == 0] or [1, size])


def as_operand(draft: Draft, x: str, model: str) -> str:
    """x, or small values from it, in the model's type. No rounding changes them, even after a scale of 3."""
    values = draft.numpy(x)
    if values.dtype.kind == "f":
        is_short = all(((values * scale).astype(ml_dtypes.bfloat16) == values * scale).all() for scale in (1, 3))
        if not is_short or np.abs(values).max(initial=0) > _LARGEST_OPERAND:
            x = draft.let(f"{x} % 5 - 2")
    return x if draft.has_one_type and draft.rng.random() < 0.8 else draft.let(draft.spell("cast", x, model))
