"""What consumes a square: a second product, a top-k, and pairwise formulas."""

from __future__ import annotations

from typing import Any

import numpy as np

import tilemm as tm
from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import as_operand, axis_of, step, subscript
from tilemm.ir.values import ArrayValue

_TERMS = "({x} - {y}) ** 2", "abs({x} - {y})", "{x} + {y}", "{x} - 2 * {y}", "{y} * ({x} > {y})"


def top(x: Any, k: int, axis: int, largest: bool) -> Any:
    """In a library's own arrays it is a stable sort, since their own top-k leaves ties open."""
    if isinstance(x, ArrayValue):
        return tm.topk(x, k, axis, largest)
    first = (..., slice(k), *[slice(None)] * (-1 - axis))
    if isinstance(x, np.ndarray):
        indices = np.argsort(-x if largest else x, axis, kind="stable")[first]
        return np.take_along_axis(x, indices, axis), indices
    return tuple(part[first] for part in x.sort(dim=axis, descending=largest, stable=True))


def _matrices_of_floats(draft: Draft, x: str) -> tuple[int, ...]:
    if len(draft.shape(x)) < 2 or draft.numpy(x).dtype.kind != "f" or draft.library.name not in ("torch", "numpy"):
        raise Rejected
    return draft.shape(x)


@step
def top_k(draft: Draft, x: str) -> None:
    rng, shape, axis = draft.rng, _matrices_of_floats(draft, x), axis_of(draft, x)
    x, k = as_operand(draft, x, draft.array(1)), min(shape[axis], rng.choice((1, 2, 5, 33)))
    draft.know(top=top)
    if draft.library.name == "numpy" and rng.random() < 0.4:
        ends = f":{k}", f"-{k}:", f":-{k + 1}:-1"
        draft.let(f"np.argsort({x}, {axis}, kind='stable'){subscript(axis, rng.choice(ends))}")
    else:
        both = f"top({x}, {k}, {axis}, {rng.random() < 0.5})"
        draft.let(rng.choice((f"{both}[0]", f"{both}[0] * ({both}[1] % 3 == 0)")))


@step
def search(draft: Draft, x: str) -> None:
    """x has the queries, and the rows of scores are long enough for several chunks."""
    rng, (*_, depth) = draft.rng, _matrices_of_floats(draft, x)
    keys = draft.array(rng.choice((900, 2500, 4099)), depth, depth=depth)
    draft.know(top=top)
    both = f"top({as_operand(draft, x, keys)} @ {keys}.mT, {rng.choice((1, 5, 33))}, -1, {rng.random() < 0.5})"
    draft.let(f"(lambda values, indices: values + indices % 3)(*{both})")


@step
def back_to_back(draft: Draft, x: str) -> None:
    """x has the queries."""
    rng, (*batch, _, depth) = draft.rng, _matrices_of_floats(draft, x)
    length, width = rng.choice((40, 130, 300)), rng.choice((1, 3, 8, 40, 136))
    keys = draft.array(*rng.choice(((), batch)), length, depth, depth=depth)
    values = draft.array(*rng.choice(((), batch)), length, width, depth=length)
    scores = draft.let(f"{as_operand(draft, x, keys)} @ {keys}.mT")
    middle = f"({scores} + {draft.array(length)}) % 5 - 2"
    if rng.random() < 0.5:
        module = "torch" if draft.library.name == "torch" else "np"
        middle = f"{module}.{rng.choice(('tril', 'triu'))}({middle}, {rng.randint(-70, 70)})"
    draft.let(f"({middle}) @ {values}")


@step
def pairwise(draft: Draft, x: str) -> None:
    rng, depth = draft.rng, min(_matrices_of_floats(draft, x)[-1], draft.rng.choice((2, 3, 9, 16, 21)))
    other = draft.array(rng.choice((5, 40, 70)), depth)
    terms = rng.choice(_TERMS).format(x=f"({x} % 3)[..., None, :{depth}]", y=other)
    module = "torch" if draft.library.name == "torch" else "np"
    draft.keeps_types = False  # a reduction of short floats gives float32
    draft.let(f"{module}.{rng.choice(('sum', 'sum', 'amax', 'amin'))}({terms}, -1)")
