"""Writes a random function: the products that its aim asks for, and then a few steps."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuzzer.aims import Aim, product_lines
from fuzzer.drafts import Draft, Rejected
from fuzzer.libraries import NumPy
from fuzzer.steps import ENDINGS, STEPS
from fuzzer.steps.basics import pointwise
from fuzzer.steps.table import divisor_of

_ARRANGED_WAYS = "merged", "gathered", "joined"


def write_function(
    rng: random.Random, library: NumPy, aim: Aim, large: bool = False, focus: Sequence[str] = ()
) -> Draft:
    """`focus` names the steps and endings that are to make up most of it."""
    draft = Draft(rng, library, aim, 0.8 if focus else 0.5)
    first = _products(draft, *_sizes(rng, aim, large))
    # Half of the functions keep to the aim's own results, since others change how a kernel stores.
    is_free = bool(focus) or rng.random() < 0.5
    if not is_free:
        with contextlib.suppress(Rejected):
            first = pointwise(draft, first)
        draft.results += [first, draft.let(f"{first}.mT + 1")] if aim.also_transposed else [first]
    for _ in range(rng.randint(1, 7) if is_free else rng.randint(0, 1)):
        with contextlib.suppress(Rejected):
            _chosen(rng, STEPS, focus)(draft, rng.choice(draft.live[-2:] * 3 + draft.live))
    if is_free:
        draft.results += dict.fromkeys([draft.live[-1], *rng.choices(draft.live, k=rng.randint(0, 2))])
    has_endings = rng.random() < (0.9 if any(one.__name__ in focus for one in ENDINGS) else 0.3)
    for number in range(rng.choice((1, 1, 2)) if has_endings else 0):
        with contextlib.suppress(Rejected):
            last = _chosen(rng, ENDINGS, focus)(draft, rng.choice((first, draft.live[-1], rng.choice(draft.live))))
            # Alone, its gradients are not drowned in those of the others.
            draft.results = [last] if is_free and not number and rng.random() < 0.5 else [*draft.results, last]
    return draft


def _chosen(rng: random.Random, choices: Sequence[Callable[..., Any]], focus: Sequence[str]) -> Callable[..., Any]:
    favourites = [one for one in choices if one.__name__ in focus]
    return rng.choice(favourites if favourites and rng.random() < 0.7 else choices)


def _sizes(rng: random.Random, aim: Aim, large: bool) -> tuple[tuple[int, ...], int, int, int]:
    if large:  # more tiles than an H100 has SMs
        m, n, k = rng.randint(1000, 1500), 16 * rng.randint(80, 120), rng.randint(1, 80)
    else:
        m = rng.choice((1, 5, 8, 12, 16, 31)) if aim.skinny else rng.randint(97, 128) + rng.choice((0, 0, 140))
        n, k = 16 * rng.choice((3, 4, 4, 4, 9)), rng.choice((rng.randint(1, 300), *[rng.randint(1100, 2100)] * 4))
    batch = rng.choice([()] * 8 + [(2,), (2, 3)]) if not large else ()
    return batch, m, n + aim.odd_pitch * rng.choice((1, 3, 7)), k if rng.random() < 0.4 else -(-k // 16) * 16


def _products(draft: Draft, batch: tuple[int, ...], m: int, n: int, k: int) -> str:
    rng, aim = draft.rng, draft.aim
    other_k = rng.choice((k, k, k + 48, max(1, k - 200))) if aim.form == "separate" else k
    shared = rng.choice(((), batch))
    shapes = {"a": (*batch, m, k), "b": (*shared, k, 2 * n if aim.form == "interleaved" else n)}
    shapes |= {"c": (*batch, m, other_k)} if aim.form == "separate" else {}
    shapes |= {"d": (*shared, other_k, n)} if aim.form in ("separate", "shared operand") else {}
    k_major = rng.random() < 0.7
    for name, shape in shapes.items():
        is_b = name in "bd"
        dtype, column_major = aim.types.b if is_b else aim.types.a, is_b if k_major else rng.random() < 0.5
        draft.do(f"{name} = {_operand(draft, shape, dtype, column_major, k)}")
    for line in product_lines(aim):
        draft.do(line)
    if aim.form == "one":
        return draft.let("left")
    return draft.let(rng.choice(("left + right", "left - 2 * right", "left * (right > 0)")))


def _operand(draft: Draft, shape: tuple[int, ...], dtype: str, column_major: bool, depth: int) -> str:
    *batch, rows, columns = shape
    way = draft.rng.choice(("plain", "plain", "plain", "transposed", "sliced", "scaled") * 2 + _ARRANGED_WAYS)
    if way in _ARRANGED_WAYS:
        with contextlib.suppress(Rejected):
            return _arranged_operand(draft, way, shape, partial(draft.array, dtype=dtype, depth=depth))
    if way == "transposed":
        return draft.array(*batch, columns, rows, dtype=dtype, column_major=not column_major, depth=depth) + ".mT"
    if way == "sliced":
        wider = draft.array(*batch, rows + 16, columns, dtype=dtype, column_major=column_major, depth=depth)
        return f"{wider}[..., 16:, :]"
    name = draft.array(*shape, dtype=dtype, column_major=column_major, depth=depth)
    return f"{name} * {draft.number()}" if way == "scaled" and dtype == draft.aim.types.product else name


def _arranged_operand(draft: Draft, way: str, shape: tuple[int, ...], array: Callable[..., str]) -> str:
    rng = draft.rng
    axis = rng.choice((-1, -2)) % len(shape)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if way == "merged":  # as attention's heads are
        heads = divisor_of(draft, size)
        source = axis if rng.random() < 0.5 else rng.randrange(len(shape) + 1)
        sizes = [*before, heads, size // heads, *after]
        sizes[axis], sizes[source] = sizes[source], sizes[axis]
        return draft.spell("reshape", draft.spell("swap", array(*sizes), axis, source), shape)
    if way == "gathered":
        count = rng.randint(1, 2 * size)
        return f"{array(*before, count, *after)}[{':, ' * axis}{draft.indices(count, size)}]"
    if size < 2:
        raise Rejected
    cut = rng.choice((size // 2, rng.randrange(1, size)))
    return draft.spell("concatenate", f"{array(*before, cut, *after)}, {array(*before, size - cut, *after)}", axis)
