"""Checks one case's kernels, on normal and on non-negative data, and makes its rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemm.bench.cases import Case, with_layout
from tilemm.bench.results import Row
from tilemm.options import Config
from tilemm.plan.tensors import Layout
from tilemm.testing.accuracy import Accuracy

POISON = 0xFF  # NaN in every float type


class Checker:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.data = [case.arrays(), case.arrays(non_negative=True)]
        self.references = list(map(case.reference, self.data))
        self.result_layouts = [case.result_layout(*result[:2]) for result in self.references[0].results]

    def row(self, kernel: str, results_on: Callable[[int], Sequence[NDArray[Any]]]) -> Row:
        """`results_on` runs the kernel on the data of this number."""
        normal, non_negative = (reference.check(results_on(number)) for number, reference in enumerate(self.references))
        case = self.case
        problem = case.function.name, case.shape, case.dtype.name, case.precision, case.layout
        return Row(*problem, kernel, case.flops, normal.right and non_negative.right, *_errors(non_negative))


def _errors(found: Accuracy) -> tuple[float | None, float | None]:
    known = math.isfinite(found.mean_relative_error)
    return (found.largest_relative_error, found.mean_relative_error) if known else (None, None)


def poisoned(layout: Layout) -> NDArray[Any]:
    return with_layout(np.full(layout.span[1], POISON, np.uint8), layout)


def name_of(kernel: Config) -> str:
    return f"{kernel.kernel} {'x'.join(map(str, kernel.tile))}" if kernel.tile else kernel.kernel
