"""More products: einsum, tensordot, sums of products, and operands with a scale."""

from __future__ import annotations

import math

from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import as_operand, axis_of, step

_LARGEST_TRIAL = 1 << 24  # in elements. A line is run before its size is checked, and memory could run out.
_WIDTHS = 1, 8, 16, 40, 64


def weight(draft: Draft, *shape: int, depth: int) -> str:
    """Matrices are stored either way round, as layers keep them."""
    if len(shape) == 2 and draft.rng.random() < 0.5:
        return draft.array(*shape[::-1], depth=depth) + ".T"
    return draft.array(*shape, depth=depth)


def product_after(draft: Draft, x: str, width: int | None = None) -> str:
    axis_of(draft, x)
    depth = draft.shape(x)[-1]
    right = weight(draft, depth, width or draft.rng.choice(_WIDTHS), depth=depth)
    return draft.let(f"{as_operand(draft, x, right)} @ {right}")


@step
def linear(draft: Draft, x: str) -> None:
    product_after(draft, x)


@step
def short_rows(draft: Draft, x: str) -> None:
    """A product, reductions along its rows or heads, and maths that reads both."""
    rng = draft.rng
    width, heads = rng.choice((8, 40, 64, 128, 250)), rng.choice((1, 1, 3))
    z = product_after(draft, x, heads * width)
    if heads > 1:
        z = draft.let(f"{z}.reshape({(*draft.shape(z)[:-1], heads, width)})")
    draft.keeps_types = False
    extreme = draft.let(draft.spell(rng.choice(("max", "min")), z, -1, True))
    draft.let(rng.choice((f"{z} - {extreme}", f"({z} - {extreme}) * ({z}.sum(-1, keepdims=True) % 3)")))


@step
def own_product(draft: Draft, x: str) -> None:
    """Both operands are computed, as in attention."""
    if len(draft.shape(x)) < 2:
        raise Rejected
    model = draft.array(1)
    other = draft.rng.choice([name for name in draft.live if draft.shape(name) == draft.shape(x)])
    left, right = as_operand(draft, x, model), as_operand(draft, other, model)
    product, kept = draft.rng.choice(((f"{left} @ {right}.mT", -2), (f"{left}.mT @ {right}", -1)))
    shape = draft.shape(left)
    if len(shape) < 2 or math.prod(shape[:-2]) * shape[kept] ** 2 > _LARGEST_TRIAL:
        raise Rejected
    draft.let(product)


@step
@step
def einsum(draft: Draft, x: str) -> None:
    """Each of x's axes is its own, shared or summed. The other operand has those two kinds, and some of its own."""
    rng = draft.rng
    axis_of(draft, x)
    own = dict(zip("abcdefgh", draft.shape(x), strict=False))
    roles = {letter: rng.choice(("own", "own", "shared", "summed", "summed")) for letter in own}
    other = {letter: size for letter, size in own.items() if roles[letter] != "own"}
    other |= {letter: rng.choice((1, 3, 8, 24)) for letter in "yz"[: rng.randint(0 if other else 1, 2)]}
    letters = rng.sample(list(other), len(other))
    kept = [letter for letter in own | other if roles.get(letter) != "summed"]
    if len(kept) > 5 or math.prod((own | other).values()) > 4_000_000:
        raise Rejected
    if rng.random() < 0.5:
        rng.shuffle(kept)
    summed = [letter for letter in own if roles[letter] == "summed"]
    y = draft.array(*map(other.get, letters), depth=math.prod(own[letter] for letter in summed))
    x = as_operand(draft, x, y)
    if "shared" not in roles.values() and rng.random() < 0.3:
        axes = [list(own).index(letter) for letter in summed], [letters.index(letter) for letter in summed]
        draft.let(draft.spell("tensordot", x, y, axes))
        return
    specs, arrays = zip(*rng.sample([("".join(own), x), ("".join(letters), y)], 2), strict=True)
    draft.let(draft.spell("einsum", f"{','.join(specs)}->{''.join(kept)}", ", ".join(arrays)))


@step
@step
def sum_of_products(draft: Draft, x: str) -> None:
    """Each term can have a scale, on it or on an operand, and can be of low rank as in LoRA."""
    rng = draft.rng
    axis_of(draft, x)
    *rows, depth = draft.shape(x)
    width = rng.choice(_WIDTHS)
    x = as_operand(draft, x, draft.array(1))

    def term() -> str:
        own_depth = rng.choice((depth, depth, 4, 16, 70))
        if own_depth == depth and rng.random() < 0.7:
            left = x
        elif rng.random() < 0.5:
            left = as_operand(draft, product_after(draft, x, own_depth), x)
        else:
            left = draft.array(*rng.choice((rows, rows, rows[-1:], [1] * len(rows))), own_depth, depth=own_depth)
        right, number = weight(draft, own_depth, width, depth=own_depth), draft.number
        ways = [
            *[lambda: f"{left} @ {right}"] * 3,
            lambda: f"{left} @ {right} * {number()}",
            lambda: f"{number()} * ({left} @ {right})",
            lambda: f"{number()} * {left} @ {right}",
            lambda: f"{left} @ ({right} * {number()})",
            lambda: f"{left} @ {right} * {draft.array(*rng.choice(((width,), (*rows, 1), ())))}",
        ]
        return draft.let(rng.choice(ways)()) if rng.random() < 0.3 else rng.choice(ways)()

    terms = [term() for _ in range(rng.randint(2, 4))] + [draft.array(width)] * rng.randrange(2)
    rng.shuffle(terms)
    total = draft.let(terms[0] + "".join(f" {rng.choice('++-')} {one}" for one in terms[1:]))
    if rng.random() < 0.3:
        draft.let(f"{total} * {draft.number()}")


@step
def scaled_operand(draft: Draft, x: str) -> None:
    """A scale for each row can move past the product, and one for each column of the operand cannot."""
    rng = draft.rng
    axis_of(draft, x)
    *rows, depth = draft.shape(x)
    scale = draft.array(*rng.choice(((*rows, 1), (*rows, 1), (depth,))))
    x = as_operand(draft, x, scale)
    if rng.random() < 0.4:  # from the operand itself, as a norm's is
        scale = draft.let(draft.spell("cast", f"(({x} * {x} * 64).sum(-1, keepdims=True) % 3 + 1)", scale))
    ways = [f"{x} * {scale}", f"{scale} * {x} * ({draft.array(depth)} % 2)"]
    product_after(draft, draft.let(rng.choice(ways)))


@step
def other_operand_types(draft: Draft, x: str) -> None:
    """Bools, int16, and mixes. torch has none of the three on every device."""
    axis_of(draft, x)
    if draft.library.name == "torch":
        raise Rejected
    depth, model = draft.shape(x)[-1], draft.array(1)
    w = weight(draft, depth, draft.rng.choice(_WIDTHS), depth=depth)
    mask, shorts = f"({x} > 0)", f"({w} > 0).astype('int16')"
    ways = f"{mask} @ ({w} > 0)", f"({mask} * 3).astype('int16') @ {shorts}", f"{mask} @ {shorts}"
    draft.let(draft.spell("cast", f"({draft.rng.choice(ways)} % 8)", model))
