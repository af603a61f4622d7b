"""Pointwise maths, slices, in-place operators, gradient modes and reductions."""

from __future__ import annotations

from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import axis_of, ending, partner, step, subscript

_MODES = "torch.no_grad()", "torch.set_grad_enabled(False)", "torch.enable_grad()"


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
    sliced = x + subscript(axis, cut)
    draft.let(draft.rng.choice((sliced, sliced, f"{x}.mT", f"{x}[None]")))


@step
def argument(draft: Draft, x: str) -> None:
    """Later steps then meet an array that no kernel has made."""
    draft.live.append(draft.array(*draft.rng.choices((1, 2, 3, 4, 6, 8, 16), k=draft.rng.randint(1, 4))))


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
        x, y = draft.writable(*draft.shape(x)), x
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
    return draft.let_rounded(draft.spell(draft.rng.choice(ways), x), 1 + draft.largest(x))
