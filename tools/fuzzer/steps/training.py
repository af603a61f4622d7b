"""Dropout, variances, norms and losses. What is not exact ends a function, and states the bound of its error."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.products import product_after, weight
from fuzzer.steps.table import axis_of, ending, step
from tilemm.testing import accuracy

_IGNORED = -100


def _require_floats(draft: Draft, x: str) -> None:
    if draft.aim.types.is_integer or not draft.shape(x):
        raise Rejected


@step
def dropout(draft: Draft, x: str) -> None:
    _require_floats(draft, x)
    draft.let(f"dropout({x}, {draft.rng.choice((0.5, 0.75))}, {draft.rng.randrange(2**40)})")


@ending
def variance(draft: Draft, x: str) -> str:
    """A far mean must cost it only the mean's own rounding."""
    _require_floats(draft, x)
    axis = axis_of(draft, x)
    if draft.shape(x)[axis] < 2:
        raise Rejected
    if draft.rng.random() < 0.3:
        x = draft.let(f"{x} + 1000")
    spread = float(np.ptp(draft.numpy(x), axis).max())
    draft.keeps_types = False
    expression = draft.spell("variance", x, axis, draft.rng.randrange(2))
    return draft.let_rounded(expression, (1 + spread) * (1 + spread + draft.largest(x) / 16))


@ending
@ending
def norm(draft: Draft, x: str) -> str:
    """Alone, or in front of a product."""
    _require_floats(draft, x)
    rng, depth = draft.rng, draft.shape(x)[-1]
    kind, eps = rng.choice(("rms norm", "layer norm")), rng.choice((1e-5, 1.0))
    gain, bias = draft.array(depth), draft.array(depth)
    if not draft.has_one_type:
        x = draft.let(draft.spell("cast", draft.let(f"{x} % 17 - 8"), gain))
    values = draft.numpy(x)
    squares = values.var(-1) if kind == "layer norm" else np.square(values).mean(-1)
    size = 3 + 3 * float((abs(values).max(-1) / np.sqrt(squares + eps)).max())
    draft.keeps_types = False
    normed = draft.let_rounded(draft.spell(kind, x, gain, eps, bias), size)
    if rng.random() < 0.3:
        return normed

    right = weight(draft, depth, rng.choice((1, 8, 40, 64)), depth=depth)
    types, sizes = draft.aim.types, abs(draft.library.to_numpy(draft.evaluate(right)))
    operand = abs(draft.numpy(normed)) + (abs(draft.numpy(bias)) if kind == "layer norm" else 0)
    rounding = float(ml_dtypes.finfo(types.product).eps)  # twice what one rounding of the operand costs
    carried = rounding * operand @ sizes + accuracy.slack(operand, sizes, np.dtype(types.product), types.precision)
    keeps_type = draft.lines[-1].startswith(f"{normed} = F.")  # a mean that is written out makes it float32
    left = normed if keeps_type and rng.random() < 0.7 else draft.spell("cast", normed, gain)
    return draft.let_rounded(f"{left} @ {right}", size * max(1, float(sizes.sum(0).max())), carried)


@ending
@ending
def cross_entropy(draft: Draft, x: str) -> str:
    """Of x, or of a head on it: with soft caps, smoothing, ignored labels, z-loss, and weights for tokens."""
    _require_floats(draft, x)
    if draft.library.name != "torch" or len(draft.shape(x)) < 2:
        raise Rejected
    rng = draft.rng
    if rng.random() < 0.6:
        x = product_after(draft, x, rng.choice((2, 41, 64, 200, 600)))
    if rng.random() < 0.3:
        x = draft.let(f"{x} + {draft.array(draft.shape(x)[-1])}")
    if rng.random() < 0.2:  # the last token has no label
        x = draft.let(f"{x}[..., :-1, :]")
    *rows, classes = draft.shape(x)
    tokens, size = math.prod(rows), 4 + draft.largest(x)
    logits = x + (".float()" if ml_dtypes.finfo(draft.aim.types.product).bits == 16 and rng.random() < 0.6 else "")
    logits = rng.choice((logits, f"{logits} / 4", f"{logits} * 0.07", f"30 * torch.tanh({logits} / 30)"))
    draft.keeps_types = False
    logits = draft.let_rounded(f"({logits}).reshape(-1, {classes})" if len(rows) > 1 else logits, size)

    chosen = np.array([rng.randrange(classes) for _ in range(tokens)])
    if (way := rng.choice(("whole", "whole", "whole", "gathered", "subtracted"))) == "whole":
        chosen[1:][[rng.random() < 0.2 for _ in chosen[1:]]] = _IGNORED
    labels, reduction = draft.given_indices(chosen), rng.choice(("mean", "sum", "none"))
    if way == "whole":
        options = f"reduction={reduction!r}, label_smoothing={rng.choice((0.0, 0.0, 0.1))}"
        loss = f"F.cross_entropy({logits}, {labels}, {options})"
    else:
        picked = "{}.gather(-1, {}[:, None]).squeeze(-1)".format
        each = {
            "gathered": f"-{picked(f'F.log_softmax({logits}, -1)', labels)}",
            "subtracted": f"{logits}.logsumexp(-1) - {picked(logits, labels)}",
        }[way]
        loss = f"({each})" + ("" if reduction == "none" else f".{reduction}()")
    if rng.random() < 0.3:
        loss += f" + 2**-10 * {logits}.logsumexp(-1).square()" + ("" if reduction == "none" else ".mean()")
        size += size**2 / 2**9
    if reduction == "none" and rng.random() < 0.4:
        loss, size, reduction = f"(({loss}) * {draft.array(tokens)}).sum()", 3 * size, "sum"
    return draft.let_rounded(loss, size * (tokens if reduction == "sum" else 1))
