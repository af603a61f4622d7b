"""Gathers and scatters. Indices are in range, since the libraries raise for others."""

from __future__ import annotations

from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import as_operand, axis_of, step, subscript


@step
@step
def gather(draft: Draft, x: str) -> None:
    rng, shape, axis = draft.rng, draft.shape(x), axis_of(draft, x)
    size, count = shape[axis], rng.choice((1, 1, 3, 16, 40))
    way = rng.choice(("subscript", "subscript", "take", "take along", "take along", "embedding", "pairs", "rows"))
    if way == "subscript":
        sizes = rng.choice(((count,), (2, count))) if len(shape) < 4 else (count,)
        draft.let(x + subscript(axis, draft.indices(size, *sizes)))
    elif way == "take":
        draft.let(draft.spell(way, x, draft.indices(size, count, negative=False), axis))
    elif way == "take along":
        draft.let(draft.spell(way, x, draft.indices(size, *_resized(shape, axis, count), negative=False), axis))
    elif len(shape) < 2 or (way == "embedding" and len(shape) > 2):
        raise Rejected
    elif way == "embedding":
        draft.let(draft.spell(way, x, draft.indices(shape[0], rng.randint(1, 3), count, negative=False)))
    elif way == "pairs":
        draft.let(f"{x}[{draft.indices(shape[0], count)}, ..., {draft.indices(shape[-1], count)}]")
    else:
        rows = draft.spell("positions", x, 0)
        draft.let(f"{x}[{rows}, {draft.indices(shape[1], shape[0])}]")


@step
def scatter(draft: Draft, x: str) -> None:
    """x is what is sent, or what it is sent to."""
    rng, shape, axis = draft.rng, draft.shape(x), axis_of(draft, x)
    way = rng.choice(("add along", "put along", "add at"))
    if way not in draft.library.spellings:
        raise Rejected
    other = draft.array(*_resized(shape, axis, rng.choice((1, 3, 16, 40))))
    x = as_operand(draft, x, other)  # a scatter may sum as a product does
    target, sent = rng.sample((x, other), 2)
    size, sizes = draft.shape(target)[axis], draft.shape(sent)
    if way == "put along" and not sizes[axis] <= min(size, 40):
        raise Rejected
    distinct = axis if way == "put along" else None  # otherwise the library does not say which value wins
    sizes = (sizes[axis],) if way == "add at" else sizes
    draft.let(
        draft.spell(way, target, draft.indices(size, *sizes, negative=False, distinct_along=distinct), axis, sent)
    )


@step
def one_hot(draft: Draft, x: str) -> None:
    *rows, classes = draft.shape(x) or (0,)
    if not rows:
        raise Rejected
    chosen = draft.spell("one hot", draft.indices(classes, *rows, negative=False), classes)
    draft.let(f"{x} - {draft.spell('cast', chosen, x)}")


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if number == axis % len(shape) else own for number, own in enumerate(shape))
