"""Grouped products and mixtures. On a library's own arrays they are dense products under masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import tilemm as tm
from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import as_operand, step
from tilemm.ir.primitives.groups import group_slices
from tilemm.ir.values import ArrayValue

_MOST_ELEMENTS = 30_000  # of x, which the masks repeat for each group


def grouped(a: Any, b: Any, sizes: Any, members: Any) -> Any:
    """`members` (G, length) has a 1 where a row is in a group."""
    if isinstance(a, ArrayValue):
        return tm.grouped_matmul(a, b, sizes)
    return ((a * members[:, :, None]) @ b).sum(0) if b.ndim == 3 else (a * members[:, None]) @ b


def mixed(expert: Callable[..., Any], x: Any, ids: Any, weights: Any, *params: Any) -> Any:
    if isinstance(x, ArrayValue):
        return tm.mixture(expert, x, ids, weights, *params)
    shares = ((e, (weights * (ids == e)).sum(-1)[:, None]) for e in range(params[0].shape[0]))
    return sum(share * expert(x, *(param[e] for param in params)) for e, share in shares)


def _matrix_for_groups(draft: Draft, x: str) -> tuple[int, int, int]:
    """Its rows and its width, and a number of groups."""
    shape, types = draft.shape(x), draft.aim.types
    has_methods = draft.library.name != "tensorflow"
    if (
        len(shape) != 2
        or np.prod(shape) > _MOST_ELEMENTS
        or not has_methods
        or types.is_integer
        or types.product != types.a
    ):
        raise Rejected
    if draft.aim.kernel in ("mma", "wgmma") and types.a == "float32":
        raise Rejected  # these rungs refuse groups along K in that type, as a gradient has them
    draft.know(grouped=grouped, mixed=mixed)
    return shape[0], shape[1], draft.rng.choice((1, 2, 3, 7))


@step
def grouped_product(draft: Draft, x: str) -> None:
    rng, (rows, depth, count) = draft.rng, _matrix_for_groups(draft, x)
    width, along_k = rng.choice((1, 8, 40, 72)), rng.random() < 0.4
    length = depth if along_k else rows
    sizes = np.array([rng.choice((0, -3, 1, length, *[rng.randint(0, 2 * length // count)] * 6)) for _ in range(count)])
    members = np.zeros((count, length), np.int64)
    for number, group in enumerate(group_slices(sizes, length)):
        members[number, group] = 1
    b = draft.array(*(() if along_k else (count,)), depth, width, depth=depth)
    given = (
        draft.given_indices(sizes, rng.choice(("int32", "int64"))),
        draft.spell("cast", draft.given_indices(members), b),
    )
    # A computed operand is always row-major.
    a = draft.array(rows, depth, depth=depth) if rng.random() < 0.4 else as_operand(draft, x, b)
    draft.let(f"grouped({a}, {b}, {', '.join(given)})")


@step
def mixture(draft: Draft, x: str) -> None:
    rng, (tokens, width, count) = draft.rng, _matrix_for_groups(draft, x)
    choices, hidden = rng.choice((1, 2, 3)), rng.choice((8, 16))
    ids = draft.given_indices(np.array([[rng.randint(-1, count) for _ in range(choices)] for _ in range(tokens)]))
    weights, first = draft.array(tokens, choices, depth=1), draft.array(count, 2 * hidden, width, depth=width)
    second, bias = draft.array(count, hidden, rng.choice((8, 64)), depth=hidden), draft.array(count, 2 * hidden)
    halves = rng.choice(((f":{hidden}", f"{hidden}:"), ("::2", "1::2")))
    both = rng.choice(("rows @ w.T", "rows @ w.T + bias"))
    expert = f"lambda rows, w, bias, v: ((({both})[:, {halves[0]}] % 5 - 2) * (({both})[:, {halves[1]}] > 0)) @ v"
    draft.let(f"mixed({expert}, {as_operand(draft, x, first)}, {ids}, {weights}, {first}, {bias}, {second})")
