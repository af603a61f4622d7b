"""One case: a random function is run as it is and fused, and results, arguments and gradients are compared."""

from __future__ import annotations

import random
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tilemm as tm
from fuzzer.aims import Aim, Combination, Steering, product_in_int64
from fuzzer.drafts import Draft, Rejected
from fuzzer.libraries import LIBRARIES, Argument, NumPy, Outcome
from fuzzer.steps import write_function

_WEIGHTS = {"torch": 12, "numpy": 4, "jax": 1}  # JAX compiles each plain operation for each shape, which is slow


class Case(NamedTuple):
    seed: str
    device: str
    aims: list[Aim]
    wanted: Combination | None = None
    libraries: tuple[str, ...] = tuple(LIBRARIES)


class Verdict(NamedTuple):
    reached: set[Combination]
    gradients: int  # that were compared
    finding: str  # empty if all was right


class _Run(NamedTuple):
    results: list[np.ndarray]
    arguments: dict[str, np.ndarray]  # afterwards
    gradients: dict[str, np.ndarray]


@cache
def _library(name: str, device: str) -> NumPy:
    return LIBRARIES[name](device)


def run_case(case: Case) -> Verdict:
    rng = random.Random(case.seed)
    (name,) = rng.choices(case.libraries, [_WEIGHTS[name] for name in case.libraries])
    library, aim = _library(name, case.device), rng.choice(case.aims)
    with library.modes():
        draft, wanted, used, exact = _runnable(rng, library, aim, case)
        steering = Steering(rng, case.wanted)
        try:
            with steering.applied():
                got = _run(draft, _fused(draft, rng, exact, bool(wanted)), lambda dtype: dtype, wanted, used, True)
            return Verdict(steering.reached, _compare(draft, got, exact, wanted, used), "")
        except Exception:
            arrays = [f"{n}: {a.dtype}{a.values.shape} {a[2:]}" for n, a in draft.arguments.items()]
            about = [f"In {name}, {aim}", draft.text, *arrays, f"{draft.numbers}, gradients of results {used}"]
            return Verdict(
                steering.reached, 0, "\n".join([*about, *map(str, steering.reached), traceback.format_exc()])
            )


def _runnable(rng: random.Random, library: NumPy, aim: Aim, case: Case) -> tuple[Draft, list[str], list[int], _Run]:
    """A function that its own library accepts. Autograd refuses many that work in place."""
    may_be_large = case.device == "cuda" and not (aim.skinny or (case.wanted and case.wanted.split))
    while True:
        try:
            draft = write_function(rng, library, aim, may_be_large and rng.random() < 0.1)
            wanted = [name for name, argument in draft.arguments.items() if argument.wants_gradient]
            used = [number for number in range(len(draft.results)) if number == 0 or rng.random() < 0.7]
            return draft, wanted, used, _run(draft, draft.function(), draft.wide_type, wanted, used)
        except Rejected:
            continue
        except RuntimeError as error:
            if not any(word in str(error) for word in ("inplace", "in-place")):
                raise


def _fused(draft: Draft, rng: random.Random, exact: _Run, has_gradients: bool) -> Callable[..., Any]:
    library, aim = draft.library, draft.aim
    short = [None if has_gradients or name in draft.arguments else aim.out_dtype for name in draft.results]
    draft.keeps_types &= not any(short)
    fused = tm.fuse(draft.function(product_in_int64=product_in_int64), **aim.options(short) | library.options)
    if (way := rng.random()) < (0.5 if library.name == "jax" else 0.06):
        return library.compiled(fused)
    if way > 0.25 or has_gradients or not library.has_out or not set(draft.results).isdisjoint(draft.arguments):
        return fused

    def into_outs(**arguments: Any) -> Any:
        draft.keeps_types = False
        blanks = [Argument(np.full(r.shape, 55), "", r.ndim > 1 and rng.random() < 0.3, (0, 8)) for r in exact.results]
        types = [one or r.dtype.name.replace("float64", "float32") for one, r in zip(short, exact.results, strict=True)]
        return fused(**arguments, out=tuple(map(library.array, blanks, types, [True] * len(types))))

    return into_outs


def _run(
    draft: Draft,
    function: Callable[..., Any],
    type_for: Callable[[str], str],
    wanted: list[str],
    used: list[int],
    for_tilemm: bool = False,
) -> _Run:
    library = draft.library
    arrays = {name: library.array(a, type_for(a.dtype), for_tilemm) for name, a in draft.arguments.items()}
    outcome: Outcome = library.run(function, arrays | draft.numbers, wanted, used)
    afterwards, gradients = (
        {k: library.to_numpy(v) for k, v in found.items()} for found in (arrays, outcome.gradients)
    )
    return _Run(list(map(library.to_numpy, outcome.results)), afterwards, gradients)


def _compare(draft: Draft, got: _Run, exact: _Run, wanted: list[str], used: list[int]) -> int:
    for name, found, right in zip(draft.results, got.results, exact.results, strict=True):
        if name in draft.rounded:
            inner = np.float64 if found.dtype == np.float64 else np.float32
            _assert_within(name, found, right, _eps(found.dtype) * abs(right) + 16 * _eps(inner) * draft.rounded[name])
        else:
            _assert_exact(name, found, right)
    for name, found in got.arguments.items():
        _assert_exact(f"the argument {name}", found, exact.arguments[name])
    if draft.library.name != "torch" and not wanted:
        return 0

    # Where the gradients' operands are rounded, the library's own error in that type is the measure of ours.
    short = draft.aim.types.precision != "ieee"
    if not wanted and (short or not draft.keeps_types):
        return 0
    own = _run(draft, draft.function(), lambda dtype: "float16" if short else dtype, wanted, used)
    if draft.keeps_types and not short:
        assert [r.dtype for r in got.results] == [r.dtype for r in own.results], "the results' types differ"
    compared = 0
    for name, right in exact.gradients.items():
        assert got.gradients[name].dtype == draft.arguments[name].dtype
        if np.isfinite(error := abs(own.gradients[name].astype(np.float64) - right).max(initial=0)):
            eps = _eps("float16" if short else draft.aim.types.a)
            size = abs(right) + abs(right).mean() + sum(draft.rounded.values())
            _assert_within(f"the gradient of {name}", got.gradients[name], right, 4 * error + 2 * eps * size)
            compared += 1
    return compared


def _eps(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _assert_exact(name: str, found: np.ndarray, right: np.ndarray) -> None:
    assert found.shape == right.shape, f"{name} is {found.shape}, and not {right.shape}"
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found.astype(right.dtype), right.astype(found.dtype).astype(right.dtype), name)


def _assert_within(name: str, found: np.ndarray, right: np.ndarray, allowance: Any) -> None:
    assert found.shape == right.shape, f"{name} is {found.shape}, and not {right.shape}"
    error = abs(found.astype(np.float64) - right)
    wrong = ~(error <= allowance + float(ml_dtypes.finfo(found.dtype).smallest_subnormal))
    assert not wrong.any(), (
        f"{name}: {wrong.sum()} of {wrong.size} are wrong, as {found[wrong][0]} for {right[wrong][0]}"
    )
