"""The cases of a run. Each follows from its number alone, so that a finding can be repeated."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Container, Iterator

from fuzzer.aims import FORMS, Aim, Combination, Types
from fuzzer.cases import Case
from fuzzer.steps import NAMES

# Most combinations are of integers or float8, which have no gradients. So every third case is one of a model instead.
_PERIOD = 3
_MODEL_TYPES = (
    *[Types("bfloat16", "bfloat16")] * 4,
    *[Types("float16", "float16")] * 2,
    *(Types("float32", "float32", precision) for precision in ("ieee", "split", "tf32")),
    Types("float64", "float64"),
)
MODEL_AIMS = [
    Aim(*choices)
    for choices in itertools.product(
        _MODEL_TYPES, ("one", "one", *FORMS), ("auto", "auto", "mma"), (False, True), (False, False, True)
    )
    if choices[2] == "auto" or choices[0].a in ("float16", "bfloat16")
]
_MODEL_FOCUSES = (
    ("cross_entropy", "linear"),
    ("cross_entropy", "view", "reshape"),
    ("norm", "linear", "pointwise"),
    ("sum_of_products", "dropout"),
    ("heads", "rotary", "join", "own_product"),
    ("gather", "scatter", "einsum"),
    ("mixture", "grouped_product", "pointwise"),
    ("search", "back_to_back", "pairwise", "top_k"),
    ("short_rows", "quantized_product"),
    NAMES,
)
_ROUNDS = 8  # of which the first aims at every combination, and the others at those that are still missing


class Series:
    def __init__(self, common: Case, aims: dict[Combination, list[Aim]]) -> None:
        """`common` has what all its cases share. With no aims, all are a model's."""
        self._common, self.aims = common, aims
        self._order = random.Random(common.seed).sample(list(aims), len(aims))

    def __getitem__(self, number: int) -> Case:
        case = self._common._replace(seed=f"{self._common.seed} {number}")
        if number % _PERIOD == _PERIOD - 1 or not self.aims:
            focus = case.focus or _MODEL_FOCUSES[number // _PERIOD % len(_MODEL_FOCUSES)]
            return case._replace(aims=MODEL_AIMS, focus=focus)
        wanted = self._order[self._turn(number) % len(self._order)]
        return case._replace(aims=self.aims[wanted], wanted=wanted)

    def for_seconds(self, first: int, seconds: float, reached: Container[Combination]) -> Iterator[Case]:
        end = time.monotonic() + seconds
        for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
            case, is_first_round = self[number], self._turn(number) // max(1, len(self._order)) % _ROUNDS == 0
            if is_first_round or case.wanted is None or case.wanted not in reached:
                yield case

    def _turn(self, number: int) -> int:
        return number - number // _PERIOD
