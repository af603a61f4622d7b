"""Reshapes, broadcasts, joins, assignments, and arrays that a function makes for itself."""

from __future__ import annotations

import math

from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import axis_of, divisor_of, partner, step, subscript

_MOST_AXES = 5


@step
@step
def reshape(draft: Draft, x: str) -> None:
    """Merges a run of axes and splits it anew, so the new axes need not line up with the old."""
    rng, shape = draft.rng, draft.shape(x)
    first, last = sorted(axis_of(draft, x) % len(shape) for _ in range(2))
    size = math.prod(shape[first : last + 1])
    outer = divisor_of(draft, size)
    middle = rng.choice(((size,), (outer, size // outer), (size // outer, outer), (outer, 1, size // outer)))
    sizes = [*map(str, (*shape[:first], *middle, *shape[last + 1 :]))]
    if len(sizes) > _MOST_AXES:
        raise Rejected
    if first and rng.random() < 0.5:
        sizes[0] = f"{x}.shape[0]"
    if rng.random() < 0.5:
        sizes[rng.randrange(len(sizes))] = "-1"
    if len(middle) == 1 and "flatten" in draft.library.spellings and rng.random() < 0.5:
        draft.let(draft.spell("flatten", x, first, last))
    elif first == last and "unflatten" in draft.library.spellings and rng.random() < 0.5:
        draft.let(draft.spell("unflatten", x, first, middle))
    else:
        draft.let(draft.spell("reshape", x, f"({', '.join(sizes)},)"))


@step
def permute(draft: Draft, x: str) -> None:
    axis_of(draft, x)
    count = len(draft.shape(x))
    draft.let(draft.spell("permute", x, tuple(draft.rng.sample(range(count), count))))


def _with_heads(draft: Draft, x: str, even: bool = False) -> str:
    shape = draft.shape(x)
    if not 0 < len(shape) < _MOST_AXES or (even and shape[-1] % 2):
        raise Rejected
    width = 2 * divisor_of(draft, shape[-1] // 2) if even else divisor_of(draft, shape[-1])
    return draft.let(draft.spell("reshape", x, (*shape[:-1], -1, width)))


@step
def heads(draft: Draft, x: str) -> None:
    """Splits them off the columns and puts them first, and perhaps back again."""
    split = draft.let(draft.spell("swap", _with_heads(draft, x), -3, -2))
    if draft.rng.random() < 0.5:
        changed = draft.let(f"{split} + {partner(draft, split)}")
        draft.let(draft.spell("reshape", draft.spell("swap", changed, -3, -2), draft.shape(x)))


@step
def rotary(draft: Draft, x: str) -> None:
    rng, spell = draft.rng, draft.spell
    z = _with_heads(draft, x, even=True)
    if len(draft.shape(z)) > 2 and rng.random() < 0.4:
        z = draft.let(spell("swap", z, -3, -2))
    shape, is_whole = draft.shape(z), rng.random() < 0.5
    half = shape[-1] // 2
    sizes = [size if rng.random() < 0.5 else 1 for size in shape[:-1]]
    cos, sin = (draft.array(*sizes, 2 * half if is_whole else half) for _ in range(2))
    by_halves = rng.random() < 0.5
    first, second = (f"{z}[..., {cut}]" for cut in ((f":{half}", f"{half}:") if by_halves else ("::2", "1::2")))
    pair = (
        f"-{second}, {first}" if is_whole else f"{first} * {cos} - {second} * {sin}, {second} * {cos} + {first} * {sin}"
    )
    joined = spell("concatenate", pair, -1) if by_halves else spell("reshape", spell("stack", pair, -1), shape)
    draft.let(f"{z} * {cos} + {joined} * {sin}" if is_whole else joined)


@step
def repeat(draft: Draft, x: str) -> None:
    rng, shape, axis = draft.rng, draft.shape(x), axis_of(draft, x)
    count, way = rng.randint(1, 3), rng.choice(("expand", "tile", "repeat"))
    if way == "repeat":
        draft.let(draft.spell(way, x, count, axis))
    elif len(shape) >= _MOST_AXES:
        raise Rejected
    elif way == "tile":
        draft.let(draft.spell(way, x, tuple(rng.choice((1, 1, count)) for _ in range(len(shape) + rng.randrange(2)))))
    else:
        at = rng.randrange(len(shape) + 1)
        draft.let(draft.spell(way, f"{x}[{':, ' * at}None]", (*shape[:at], count, *shape[at:])))


@step
@step
def join(draft: Draft, x: str) -> None:
    rng, axis = draft.rng, axis_of(draft, x)
    stacks = rng.random() < 0.4 and len(draft.shape(x)) < _MOST_AXES

    def piece() -> str:
        shape = list(draft.shape(x))
        if rng.random() < 0.4:
            return rng.choice([name for name in draft.live if list(draft.shape(name)) == shape]) + " * 2"
        if not stacks and rng.random() < 0.3:
            return x + subscript(axis, rng.choice(("1:", ":0", "::2", "-1:")))
        shape[axis] = shape[axis] if stacks else rng.choice((1, 3, 8, shape[axis]))
        return draft.array(*shape)

    pieces = [piece() for _ in range(rng.randint(1, 3))]
    pieces.insert(rng.randint(0, len(pieces)), x)
    draft.let(draft.spell("stack" if stacks else "concatenate", ", ".join(pieces), axis))


@step
def shift(draft: Draft, x: str) -> None:
    rng, axis = draft.rng, axis_of(draft, x)
    widths = (0, 0) * (-1 - axis) + (rng.randint(-1, 3), rng.randint(-1, 3))
    way, *details = rng.choice((("roll", rng.randint(-9, 9), axis), ("flip", axis), ("pad", widths, rng.randint(0, 1))))
    draft.let(draft.spell(way, x, *details))


@step
@step
def assignment(draft: Draft, x: str) -> None:
    """Into a value, an argument, or an array of zeros."""
    rng, axis, shape = draft.rng, axis_of(draft, x), draft.shape(x)
    target = rng.choice((lambda: x, lambda: draft.writable(*shape), lambda: draft.let(draft.spell("zeros like", x))))()
    for _ in range(rng.randint(1, 2)):
        cut = rng.choice(("1:", ":-2", "::2", "1::2", "0", "-1", f":{shape[axis] // 2}", "indices", "mask"))
        if cut == "mask":
            draft.do(draft.spell("assignment", target, f"[{x} > 1]", "", rng.randint(-1, 1)))
            continue
        if cut == "indices":
            cut = draft.indices(shape[axis], rng.randint(1, min(shape[axis], 9)), distinct_along=0)
        key = subscript(axis, cut)
        sizes = tuple(draft.evaluate(target + key).shape)
        value = rng.choice((f"{x}{key} * 2", draft.array(*sizes[rng.randint(0, len(sizes)) :]), "1"))
        draft.evaluate(f"{target}{key} + {value}")
        draft.do(draft.spell("assignment", target, key, rng.choice(("", "", "+")), value))


@step
def made_array(draft: Draft, x: str) -> None:
    rng, spell, axis = draft.rng, draft.spell, axis_of(draft, x)
    if len(draft.shape(x)) < 2:
        raise Rejected
    ways = [
        lambda: spell("triangle", x, rng.randint(-2, 2)),
        lambda: spell("masked", x, rng.randint(0, 1)),
        lambda: f"{x} + 2 * {spell('identity', x)}",
        lambda: f"{x} + " + spell("cast", f"({spell('positions', x, axis)} % 7)[:{', None' * (-1 - axis)}]", x),
        lambda: spell("where", f"{spell('positions', x, -2)}[:, None] >= {spell('positions', x, -1)}", x, f"-{x}"),
    ]
    draft.let(rng.choice(ways)())
