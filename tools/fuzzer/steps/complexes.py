"""Complex values. They start from a real one and end in one, so that the other steps need not know of them."""

from __future__ import annotations

from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import as_operand, axis_of, partner, step

_WIDTHS = 1, 3, 16, 40


def _let(draft: Draft, expression: str) -> str:
    name = draft.let(expression)
    draft.live.remove(name)
    return name


def _matrix(draft: Draft, rows: int, columns: int, depth: int) -> str:
    conjugated = draft.rng.choice(("", ".conj()"))
    if draft.rng.random() < 0.5:
        return f"{draft.complex_array(columns, rows, depth=depth)}{conjugated}.T"
    return draft.complex_array(rows, columns, depth=depth) + conjugated


def _changed(draft: Draft, z: str) -> str:
    rng, shape = draft.rng, draft.shape(z)
    ways = [
        lambda: f"{z}.conj()",
        lambda: f"{z}.mT",
        lambda: f"{z}[..., 1:]",
        lambda: f"{z}.reshape(-1, {shape[-1]})",
        lambda: f"{z}.sum({rng.randrange(len(shape))})",
        lambda: f"{z} * {rng.choice((draft.number(), '1j', '(1 - 2j)'))}",
        lambda: f"{z} {rng.choice('+-*')} {draft.complex_array(*rng.choice((shape, shape[-1:], (*shape[:-1], 1))))}",
        lambda: f"{z} * {draft.array(*rng.choice((shape[-1:], (*shape[:-1], 1))))}",
    ]
    return _let(draft, rng.choice(ways)()) if shape else z


@step
def complex_product(draft: Draft, x: str) -> None:
    rng, types = draft.rng, draft.aim.types
    axis_of(draft, x)
    # The library's error in a gradient is measured in float16 where operands are rounded, and that has no complex type.
    if types.a not in ("float32", "float64") or (draft.has_gradients and types.precision != "ieee"):
        raise Rejected
    model = draft.array(1)
    x, y = as_operand(draft, x, model), as_operand(draft, partner(draft, x), model)
    z = _let(draft, rng.choice((f"{x} + 1j * {y}", f"{x} * {draft.complex_array(*draft.shape(x)[-1:])}")))
    z, width = _let(draft, f"{z}.conj()") if rng.random() < 0.3 else z, rng.choice(_WIDTHS)
    if len(shape := draft.shape(z)) > 1 and rng.random() < 0.4:
        z = _let(draft, f"{_matrix(draft, width, shape[-2], shape[-2])} @ {z}")
    else:
        z = _let(draft, f"{z} @ {_matrix(draft, shape[-1], width, shape[-1])}")
    for _ in range(rng.randrange(4)):
        z = _changed(draft, z)
    if rng.random() < 0.3 and not (draft.has_gradients or draft.aim.short_result):
        draft.results.append(z)
    draft.let(rng.choice((f"{z}.real * 1", f"{z}.imag * 1", f"{z}.real - {z}.imag")))
