"""Writes a random function: the products that its aim asks for, and then a few steps."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable

from fuzzer.aims import Aim, product_lines
from fuzzer.drafts import Draft, Rejected
from fuzzer.libraries import NumPy

Step = Callable[[Draft, str], object]
STEPS: list[Step] = []  # each takes an exact value, and adds lines that give more of them
ENDINGS: list[Callable[[Draft, str], str]] = []  # each gives a result
_MODES = "torch.no_grad()", "torch.set_grad_enabled(False)", "torch.enable_grad()"


def step(function: Step) -> Step:
    STEPS.append(function)
    return function


def ending(function: Callable[[Draft, str], str]) -> Callable[[Draft, str], str]:
    ENDINGS.append(function)
    return function


def write_function(rng: random.Random, library: NumPy, aim: Aim, large: bool = False) -> Draft:
    draft = Draft(rng, library, aim)
    first = _products(draft, *_sizes(rng, aim, large))
    # Half of the functions keep to the aim's own results, since others change how a kernel stores.
    is_free = rng.random() < 0.5
    if not is_free:
        with contextlib.suppress(Rejected):
            first = pointwise(draft, first)
        draft.results += [first, draft.let(f"{first}.mT + 1")] if aim.also_transposed else [first]
    for _ in range(rng.randint(1, 7) if is_free else rng.randint(0, 1)):
        with contextlib.suppress(Rejected):
            rng.choice(STEPS)(draft, rng.choice(draft.live[-2:] * 3 + draft.live))
    if is_free:
        draft.results += dict.fromkeys([draft.live[-1], *rng.choices(draft.live, k=rng.randint(0, 2))])
    if rng.random() < 0.3:
        with contextlib.suppress(Rejected):
            draft.results.append(rng.choice(ENDINGS)(draft, rng.choice(draft.live)))
    return draft


def _sizes(rng: random.Random, aim: Aim, large: bool) -> tuple[tuple[int, ...], int, int, int]:
    if large:  # more tiles than an H100 has SMs
        m, n, k = rng.randint(1000, 1500), 16 * rng.randint(80, 120), rng.randint(1, 80)
    else:
        m = rng.choice((1, 5, 8, 16, 31)) if aim.skinny else rng.randint(97, 128) + rng.choice((0, 0, 140))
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
    way = draft.rng.choice(("plain", "plain", "plain", "transposed", "sliced", "scaled"))
    if way == "transposed":
        return draft.array(*batch, columns, rows, dtype=dtype, column_major=not column_major, depth=depth) + ".mT"
    if way == "sliced":
        wider = draft.array(*batch, rows + 16, columns, dtype=dtype, column_major=column_major, depth=depth)
        return f"{wider}[..., 16:, :]"
    name = draft.array(*shape, dtype=dtype, column_major=column_major, depth=depth)
    return f"{name} * {draft.number()}" if way == "scaled" and dtype == draft.aim.types.product else name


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


@step
@step
def pointwise(draft: Draft, x: str) -> str:
    y, spell = partner(draft, x), draft.spell
    ways = [
        lambda: f"{x} + {y}",
        lambda: f"{y} - {x}",
        lambda: f"{x} * {y}",
        lambda: f"{x} * {draft.number()} + {y}",
        lambda: f"{x} * ({x} >= {y})",
        lambda: f"abs({x}) % 7 - {y}",
        lambda: spell("maximum", x, y),
        lambda: spell("clamp", x, y),
        lambda: spell("where", f"{x} != {y}", x, f"-{y}"),
        lambda: spell("clip", x, -9, 30),
        lambda: spell("relu", x),
        lambda: spell("sign", x) + f" * {y}",
    ]
    if draft.aim.types.is_integer:
        ways += [lambda: f"({x} >> 3) ^ {y}", lambda: f"{x} // 5 + ({y} & 255)"]
    return draft.let(draft.rng.choice(ways)())


@step
def view(draft: Draft, x: str) -> None:
    axis = axis_of(draft, x)
    if draft.shape(x)[axis] < 4:
        raise Rejected
    cut = draft.rng.choice(("1:", ":-2", "::2", "1::3", "0", "-1"))
    sliced = f"{x}[..., {cut}{', :' * (-1 - axis)}]"
    draft.let(draft.rng.choice((sliced, sliced, f"{x}.mT", f"{x}[None]")))


@step
def halves(draft: Draft, x: str) -> None:
    if draft.shape(x)[axis := axis_of(draft, x)] % 2:
        raise Rejected
    first, second = (draft.let(f"{draft.spell('halves', x, axis)}[{number}]") for number in range(2))
    draft.let(f"{first} - {second} * 2")


@step
def copy(draft: Draft, x: str) -> None:
    draft.let(draft.spell(draft.rng.choice(("copy", "detach")), x))


@step
@step
def in_place(draft: Draft, x: str) -> None:
    """On a value or on an argument. Either can have views, or be one."""
    rng, y = draft.rng, partner(draft, x)
    if rng.random() < 0.3:
        x, y = draft.array(*draft.shape(x)), x
        draft.arguments[x] = draft.arguments[x]._replace(wants_gradient=False)
        draft.live.append(x)
    operator, other = rng.choice((("+", f"{y} * 1"), ("-", f"{y} * 2"), ("*", draft.number())))
    draft.evaluate(f"{x} {operator} {other}")
    untracked = draft.library.name == "torch" and rng.random() < 0.2
    draft.do(f"{x} {operator}= {other}", "with torch.no_grad()" if untracked else "")


@step
def gradient_mode(draft: Draft, x: str) -> None:
    if draft.library.name != "torch":
        raise Rejected
    scale = draft.let(f"{x} % 3", within=f"with {draft.rng.choice(_MODES)}")
    draft.let(f"{x} * {scale}")


@step
def custom_function(draft: Draft, x: str) -> None:
    if draft.aim.types.is_integer:
        raise Rejected
    draft.let(draft.spell("custom function", x))


@step
def type_test(draft: Draft, x: str) -> None:
    draft.let(f"{x} + 1 if {draft.spell('is an array', x)} else -{x}")


@step
def reduction(draft: Draft, x: str) -> None:
    axis, keep = axis_of(draft, x), len(draft.shape(x)) == 1 or draft.rng.random() < 0.6
    kind = draft.rng.choice(("sum", "max", "min"))
    reduced = draft.let(f"{x}.sum({axis}, keepdims={keep})" if kind == "sum" else draft.spell(kind, x, axis, keep))
    draft.keeps_types = False  # tilemm's reductions of short floats are float32
    if keep and draft.rng.random() < 0.6:
        draft.let(f"{x} - {reduced}")


@step
@step
def further_product(draft: Draft, x: str) -> None:
    types, shape = draft.aim.types, draft.shape(x)
    if not shape or any("hidden" in line for line in draft.lines):
        raise Rejected
    weight = draft.array(shape[-1], draft.rng.choice((1, 8, 40, 72)), dtype=types.a, depth=shape[-1])
    small = x if types.is_integer and types.a == types.product else f"(abs({x}) % 2)"
    draft.do(f"hidden = {draft.spell('cast', small, weight)}")
    draft.let(f"product_in_int64(hidden, {weight})" if types.sums_in_int64 else f"hidden @ {weight}")


@ending
def position(draft: Draft, x: str) -> str:
    return draft.let(draft.spell("argmax", x, axis_of(draft, x)))


@ending
@ending
def smooth(draft: Draft, x: str) -> str:
    if draft.aim.types.is_integer:
        raise Rejected
    draft.keeps_types = False
    ways = [name for name in draft.library.spellings if name.startswith("smooth")]
    return draft.let_rounded(draft.spell(draft.rng.choice(ways), x), x)
