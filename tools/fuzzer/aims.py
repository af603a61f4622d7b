"""The combinations of method, products, swap, split and store that the planner can choose, and how to reach each."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tilemm as tm
from tilemm.options import Config, Options
from tilemm.plan import ladder, planner
from tilemm.plan.problem import Problem, SplitK
from tilemm.plan.sm90 import clusters, last_wave, ranking, traffic
from tilemm.plan.sm90.candidates import Candidate, candidates
from tilemm.plan.target import Target
from tilemm.runtime.binding import Binder


class Types(NamedTuple):
    a: str
    b: str
    precision: str = "ieee"
    sums_in_int64: bool = False

    @property
    def is_integer(self) -> bool:
        return "int" in self.a

    @property
    def product(self) -> str:
        narrow = {"float8_e4m3fn": "bfloat16", "float8_e5m2": "bfloat16", "int8": "int32", "uint8": "int32"}
        return "int64" if self.sums_in_int64 else narrow.get(self.a, self.a)


TYPES = (
    *(Types(name, name) for name in ("float16", "bfloat16", "float32", "float64", "int32", "int64")),
    *(Types("float32", "float32", precision) for precision in ("split", "tf32")),
    *(Types(*pair) for pair in itertools.product(("float8_e4m3fn", "float8_e5m2"), repeat=2)),
    *(Types(*pair) for pair in itertools.product(("int8", "uint8"), repeat=2)),
    *(Types(*pair, sums_in_int64=True) for pair in (("int32", "int32"), ("int8", "uint8"))),
)
FORMS = "one", "shared operand", "separate", "interleaved"
_LONG_AT_ANY_SIZE = {"STAYS_IN_L2": 0, "_WORK_IN_STEP": 1, "_MOST_STRETCHES": 3}


class Aim(NamedTuple):
    """The first lines of a function, and the class of its sizes."""

    types: Types
    form: str
    kernel: str
    skinny: bool
    odd_pitch: bool = False
    short_result: bool = False
    also_transposed: bool = False

    @property
    def out_dtype(self) -> str | None:
        return ("int16" if self.types.is_integer else "float16") if self.short_result else None

    def options(self, out_types: list[str | None]) -> dict[str, Any]:
        return {"kernel": self.kernel, "precision": self.types.precision, "out_dtype": tuple(out_types)}


class Combination(NamedTuple):
    family: str
    method: str
    products: str
    swap: bool
    split: str
    store: str

    def __str__(self) -> str:
        return ", ".join(filter(None, self._replace(swap="swapped" if self.swap else "")))


def _split(split_k: SplitK) -> str:
    return "" if split_k.splits == 1 else "split in a cluster" if split_k.in_cluster else "split through the workspace"


def _method(problem: Problem) -> str:
    return f"{problem.formula.accumulator_types[0]} {problem.prepared_for or f'from {problem.a.dtype}'}"


def _of_candidate(candidate: Candidate) -> Combination:
    schedule, config = candidate.schedule, candidate.config
    products, store = config.products.name.lower().replace("_", " "), f"{config.store.name.lower()} stores"
    split = "last wave shared" if schedule.shares_last_wave else _split(schedule.split_k)
    split = "in zones" if schedule.in_zones else split
    return Combination("wgmma", _method(candidate.problem), products, schedule.swap, split, store)


class Steering:
    """Takes the cost model's place. It chooses the wanted combination where that is offered, and otherwise any."""

    def __init__(self, rng: random.Random, wanted: Combination | None = None) -> None:
        self._rng, self._wanted = rng, wanted
        self.offered: set[Combination] = set()
        self.reached: set[Combination] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        add = ladder.add_tiled

        def add_lower_rung(builder: Any, problem: Problem, config: Any, *args: Any) -> None:
            add(builder, problem, config, *args)
            products = "interleaved" if problem.interleaved else ("one", "in turn")[len(problem.products) - 1]
            found = Combination(config.family, _method(problem), products, False, _split(problem.split_k), "")
            self.offered.add(found)
            self.reached.add(found)

        # What pays only at sizes beyond a case's is offered at any size.
        thresholds = dict.fromkeys(("LARGE_AREA", "_LEAST_SHARED_BLOCKS", "_LEAST_SAVED"), 0)
        with (
            mock.patch.object(ranking, "ranked", self._ranked),
            mock.patch.object(ladder, "add_tiled", add_lower_rung),
            mock.patch.multiple(last_wave, **thresholds),
            mock.patch.object(clusters, "_LEAST_FILLED", 0),
            mock.patch.multiple(traffic, **_LONG_AT_ANY_SIZE) if self._rng.random() < 0.5 else nullcontext(),
        ):
            yield

    def _ranked(self, problem: Problem, target: Target, pinned: Config, batch_invariant: bool, _: bool) -> list[Any]:
        schedules: dict[Combination, list[Any]] = {}
        for candidate in candidates(problem, target, pinned, batch_invariant):
            schedules.setdefault(_of_candidate(candidate), []).append(candidate.schedule)
        chosen = self._wanted if self._wanted in schedules else self._rng.choice(list(schedules))
        self.offered.update(schedules)
        self.reached.add(chosen)
        return [self._rng.choice(schedules[chosen])]


def product_lines(aim: Aim) -> list[str]:
    """They make `left`, and `right` unless there is one product, from the operands a, b, c and d."""
    product = "product_in_int64({}, {})" if aim.types.sums_in_int64 else "{} @ {}"
    first = product.format("a", "b")
    return {
        "one": [f"left = {first}"],
        "shared operand": [f"left, right = {first}, {product.format('a', 'd')}"],
        "separate": [f"left, right = {first}, {product.format('c', 'd')}"],
        "interleaved": [f"both = {first}", "left, right = both[..., 0::2], both[..., 1::2]"],
    }[aim.form]


def product_in_int64(a: Any, b: Any) -> Any:
    return tm.matmul(a, b, out_dtype=tm.int64)


def census(target: Target, types: tuple[Types, ...] = TYPES) -> dict[Combination, list[Aim]]:
    """Plans a grid of problems, and gives the aims under which each combination was offered."""
    both = False, True
    kinds = [
        *(("wgmma", *flags) for flags in itertools.product(both, repeat=4)),
        *(("auto", skinny) for skinny in both),
        *((kernel, False) for kernel in ("mma", "register", "shared", "naive")),
    ]
    found: dict[Combination, list[Aim]] = {}
    for aim in (Aim(one, form, *kind) for one, form, kind in itertools.product(types, FORMS, kinds)):
        for combination in _offered(aim, target):
            found.setdefault(combination, []).append(aim)
    return dict(sorted(found.items()))


def _offered(aim: Aim, target: Target) -> set[Combination]:
    m, n, k = 8 if aim.skinny else 104, 64 + aim.odd_pitch, 1536
    shapes = (m, k), (2 * n if aim.form == "interleaved" else n, k), (m, k), (n, k)
    a, b, c, d = (np.empty(shape, getattr(tm, dtype)) for shape, dtype in zip(shapes, aim.types[:2] * 2, strict=True))
    result = "left" if aim.form == "one" else "left + right"
    lines = [*product_lines(aim), f"return {result}" + f", ({result}).mT + 1" * aim.also_transposed]
    exec("\n    ".join(["def function(a, b, c, d):", *lines]), names := {"product_in_int64": product_in_int64})
    options = Options().updated(aim.options([aim.out_dtype] * (1 + aim.also_transposed)))
    steering = Steering(random.Random(0))
    bound = Binder(names["function"]).bind((a, b.T, c, d.T), {}, None, options.out_dtype)
    try:
        with steering.applied():
            planner.plan(bound.chain, bound.layouts, target, options)
    except tm.OptionError:  # this rung does not multiply these types
        return set()
    return steering.offered
