"""Runs one case on the CPU, against NumPy, or on the emulator, which is checked but never timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tilemm.bench.cases import PLAIN, VENDOR, Case
from tilemm.bench.checks import Checker, name_of, poisoned
from tilemm.bench.results import Row
from tilemm.bench.timing import race_on_host
from tilemm.ir.dtypes import PRODUCT_TYPES


def run_on_host(case: Case, device: str) -> list[Row]:
    checker, rows = Checker(case), {}
    calls: dict[Any, Callable[[], object]] = {}
    outs = [poisoned(layout) for layout in checker.result_layouts]
    for kernel in filter(None, case.kernels):
        function = case.fused(kernel, device)
        rows[kernel] = checker.row(name_of(kernel), partial(_results, function, checker))
        if rows[kernel].right:
            calls[kernel] = partial(function, *checker.data[0], out=tuple(outs))
    if device != "cpu":
        return list(rows.values())

    def by_numpy(number: int) -> list[NDArray[Any]]:
        a, b = checker.data[number][:2]
        product_type = PRODUCT_TYPES[case.dtype]
        if case.dtype.size > 1:
            return [a @ b]
        wide = product_type.compute.numpy
        return [(a.astype(wide) @ b.astype(wide)).astype(product_type.numpy)]

    peer = "NumPy" if case.function.name == PLAIN.name else "NumPy, product alone"
    times = race_on_host(calls | {peer: partial(by_numpy, 0)})
    found = [replace(row, microseconds=times.get(kernel)) for kernel, row in rows.items()]
    if VENDOR in case.kernels:
        row = Checker(replace(case, function=PLAIN)).row("NumPy", by_numpy)
        found.insert(0, replace(row, microseconds=times[peer] if row.right else None))
    return [replace(row, peer_microseconds={peer: times[peer]}) for row in found]


def _results(function: Callable[..., Any], checker: Checker, number: int) -> Sequence[NDArray[Any]]:
    outs = tuple(map(poisoned, checker.result_layouts))
    function(*checker.data[number], out=outs)
    return outs
