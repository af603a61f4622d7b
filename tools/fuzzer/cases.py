"""One case: a random function is run as it is and fused, and results, arguments and gradients are compared."""

from __future__ import annotations

import contextlib
import copy
import random
import time
import traceback
from collections.abc import Callable, Set
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import tilemm as tm
from fuzzer.aims import Aim, Combination, Steering, product_in_int64
from fuzzer.drafts import Draft, Rejected
from fuzzer.higher_orders import compare_higher_orders
from fuzzer.libraries import LIBRARIES, Argument, NumPy, Outcome
from fuzzer.paths import watching_paths
from fuzzer.shrinking import shrink
from fuzzer.steps.quantized import with_quantized_arguments
from fuzzer.writing import write_function
from tilemm.ir.graph import Program
from tilemm.ir.stored import from_json, to_json
from tilemm.runtime import lowered

# JAX compiles each plain operation for each shape, which is slow.
_WEIGHTS = {"torch": 24, "numpy": 8, "jax": 1, "jax.numpy": 1}
_FRAMES_SHOWN = -6  # the innermost
_SHRINKING_SECONDS = 30
_SHARE_OF_HIGHER_ORDERS = 0.15
# Whether two arrays share memory can depend on strides, which a trace does not know. tilemm then refuses a write.
_FAIR_REFUSALS = ("shares the memory of", "stops gradients but not tangents")
# Gradients from upstreams of whole numbers can be exact by luck. With these scales they are rounded as any others.
_OTHER_SCALES = 1.1015625, 1.2890625, 1.4296875, 1.5703125, 1.7109375, 1.8671875


class Case(NamedTuple):
    seed: str
    device: str
    aims: list[Aim]
    wanted: Combination | None = None
    libraries: tuple[str, ...] = tuple(LIBRARIES)
    focus: tuple[str, ...] = ()  # names of steps
    may_be_large: bool = False


class Verdict(NamedTuple):
    reached: Set[Combination] = frozenset()
    paths: Set[str] = frozenset()
    gradients: int = 0  # that were compared
    finding: str = ""  # empty if all was right
    refused: bool = False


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
    aim = rng.choice(case.aims)
    if name == "jax.numpy" and aim.types.product != aim.types.a and not aim.types.sums_in_int64:
        name = "jax"  # in a jaxpr, `@` gives 8 bits for 8 bits
    library = _library(name, case.device)
    may_be_large = case.may_be_large and not (aim.skinny or (case.wanted and case.wanted.split))
    with library.modes():
        while True:
            with contextlib.suppress(Rejected):
                draft = write_function(rng, library, aim, rng.random() < 0.1 and may_be_large, case.focus)
                unused = {result for result in draft.results[1:] if rng.random() < 0.3}
                verdict, error = _attempt(case, draft, unused)
                break
        # After a fault on the GPU, every later call of the process fails too.
        if error is None or (case.device == "cuda" and "CUDA" in str(error)):
            return verdict
        findings, end = [verdict.finding], time.monotonic() + _SHRINKING_SECONDS

        def still_fails(smaller: Draft) -> bool:
            with contextlib.suppress(Rejected):
                if time.monotonic() < end and type((again := _attempt(case, smaller, unused))[1]) is type(error):
                    findings.append(again[0].finding)
                    return True
            return False

        shrink(draft, still_fails)
        return verdict._replace(finding=findings[-1])


def _attempt(case: Case, draft: Draft, unused: set[str]) -> tuple[Verdict, Exception | None]:
    """No gradient comes from the `unused` results."""
    draft, rng = copy.copy(draft), random.Random(f"{case.seed} again")
    wanted = [name for name, argument in draft.arguments.items() if argument.wants_gradient]
    used = {number: 1.0 for number, name in enumerate(draft.results) if name not in unused}
    try:
        exact = run_draft(draft, draft.function(), draft.wide_type, wanted, used)
    except RuntimeError as error:
        if any(word in str(error) for word in ("inplace", "in-place")):  # autograd refuses many such functions
            raise Rejected from error
        raise
    steering, paths = Steering(rng, case.wanted), set[str]()
    verdict = Verdict(steering.reached, paths)
    try:
        with steering.applied(), watching_paths(rng, paths, draft.most_elements), _through_the_stored_form():
            fused = with_quantized_arguments(draft, _fused(draft, rng, exact, bool(wanted)))
            got = run_draft(draft, fused, lambda dtype: dtype, wanted, used, True)
        compared = _compare(draft, got, exact, wanted, used)
        if wanted and draft.library.name == "torch" and rng.random() < _SHARE_OF_HIGHER_ORDERS:
            with _through_the_stored_form():
                compared += compare_higher_orders(draft, rng, wanted)
        return verdict._replace(gradients=compared), None
    except Rejected:
        raise
    except Exception as error:
        if any(words in str(error) for words in _FAIR_REFUSALS):
            return verdict._replace(refused=True), None
        arrays = [f"{n}: {a.dtype}{a.values.shape} {a[2:5]} {a.quantized or ''}" for n, a in draft.arguments.items()]
        about = [f"In {draft.library.name}, {draft.aim}", draft.text, *arrays]
        about += [f"{draft.numbers}, gradients of results {list(used)}", *map(str, steering.reached), *paths]
        return verdict._replace(finding="\n".join([*about, traceback.format_exc(_FRAMES_SHOWN)])), error


def _through_the_stored_form() -> contextlib.AbstractContextManager[Any]:
    """torch.compile and export store each pass's program, so every one must load again."""
    rewritten_for = lowered.rewritten_for

    def checked(program: Program, *args: Any) -> Any:
        from_json(to_json(program))
        return rewritten_for(program, *args)

    return mock.patch.object(lowered, "rewritten_for", checked)


def _fused(draft: Draft, rng: random.Random, exact: _Run, has_gradients: bool) -> Callable[..., Any]:
    library, aim = draft.library, draft.aim
    short = [None if has_gradients or name in draft.arguments else aim.out_dtype for name in draft.results]
    draft.keeps_types &= not any(short)
    fused = tm.fuse(
        draft.function(product_in_int64=product_in_int64, dropout=tm.dropout, quantize=tm.quantize),
        **aim.options(short) | library.options,
    )
    if (way := rng.random()) < (0.5 if library.name.startswith("jax") else 0.06):
        return library.compiled(fused)
    if way > 0.25 or has_gradients or not library.has_out or not set(draft.results).isdisjoint(draft.arguments):
        return fused

    def into_outs(**arguments: Any) -> Any:
        draft.keeps_types = False
        blanks = [Argument(np.full(r.shape, 55), "", r.ndim > 1 and rng.random() < 0.3, (0, 8)) for r in exact.results]
        types = [one or r.dtype.name.replace("float64", "float32") for one, r in zip(short, exact.results, strict=True)]
        return fused(**arguments, out=tuple(map(library.array, blanks, types, [True] * len(types))))

    return into_outs


def run_draft(
    draft: Draft,
    function: Callable[..., Any],
    type_for: Callable[[str], str],
    wanted: list[str],
    used: dict[int, float],
    for_tilemm: bool = False,
) -> _Run:
    library = draft.library
    arrays = {name: library.array(a, type_for(a.dtype), for_tilemm) for name, a in draft.arguments.items()}
    outcome: Outcome = library.run(function, arrays | draft.numbers, wanted, used)
    afterwards, gradients = (
        {k: library.to_numpy(v) for k, v in found.items()} for found in (arrays, outcome.gradients)
    )
    return _Run(list(map(library.to_numpy, outcome.results)), afterwards, gradients)


def _compare(draft: Draft, got: _Run, exact: _Run, wanted: list[str], used: dict[int, float]) -> int:
    for name, found, right in zip(draft.results, got.results, exact.results, strict=True):
        if name in draft.rounded:
            inner = _inner_type(draft)
            size, carried = draft.rounded[name]
            _assert_within(name, found, right, _eps(found.dtype) * abs(right) + 16 * _eps(inner) * size + carried)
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

    @cache
    def own(scale: float) -> _Run:
        scaled = dict.fromkeys(used, scale)
        return run_draft(draft, draft.function(), lambda dtype: "float16" if short else dtype, wanted, scaled)

    if draft.keeps_types and not short:
        assert [r.dtype for r in got.results] == [r.dtype for r in own(1).results], "the results' types differ"
    compared = 0
    for name, right in exact.gradients.items():
        assert got.gradients[name].dtype == draft.arguments[name].dtype
        eps = _eps("float16" if short else draft.aim.types.a)
        # A kernel's long sum in one order errs more than the library's blocked one.
        sources = sum(rounding.size for rounding in draft.rounded.values()) + 4 * abs(right).max()
        allowance = 2 * eps * (abs(right) + abs(right).mean()) + 16 * _eps(_inner_type(draft)) * sources
        error = 0.0
        for scale in (1, *_OTHER_SCALES):
            error = np.maximum(error, abs(own(scale).gradients[name].astype(np.float64) / scale - right).max())
            if not (abs(got.gradients[name].astype(np.float64) - right) > 4 * error + allowance).any():
                break
        if np.isfinite(error):
            _assert_within(f"the gradient of {name}", got.gradients[name], right, 4 * error + allowance)
            compared += 1
    return compared


def _inner_type(draft: Draft) -> str:
    return "float64" if draft.aim.types.a == "float64" else "float32"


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
