"""Chooses a problem's kernel family, and how that family multiplies its types."""

from __future__ import annotations

from typing import NamedTuple

from tilemm.kernels.kernel import ceil_div
from tilemm.kernels.methods import LINE_BYTES, Form, Lack, Method, method_for
from tilemm.plan.ladder import tile_count
from tilemm.plan.launch import refusal
from tilemm.plan.options import Options
from tilemm.plan.problem import Problem
from tilemm.plan.target import Target
from tilemm.program.dtypes import FLOAT32, INT32, INT64, Kind

_TENSOR_RUNGS = ("wgmma", "mma")

# Microseconds on an H100, for telling whether splitting pays.
_LAUNCH = 1.6
_BYTE = 0.4e-6  # read or written
_SCALAR_STEP = {FLOAT32: 0.025, INT32: 0.045, INT64: 0.15}  # of an SM, for one k of a 64x64 tile
_TENSOR_BLOCK = 0.12  # and for one line of one term


class Family(NamedTuple):
    name: str
    method: Method | None  # None below the tensor cores
    why: str


def choose_family(problem: Problem, target: Target, options: Options, precision: str) -> Family:
    pinned, dtype = options.kernel, problem.a.dtype

    def method_of(family: str) -> Method | Lack:
        return method_for(family, target.generation, dtype, problem.b.dtype, problem.formula.sum_types[0], precision)

    if pinned.kernel != "auto":
        method = method_of(pinned.kernel) if pinned.kernel in _TENSOR_RUNGS else None
        if isinstance(method, Lack):
            raise refusal(pinned, pinned.kernel, target, method.reason)
        return Family(pinned.kernel, method, "it was asked for")

    why = f"the highest rung for {dtype} on {target.arch}"
    unpinned = not (pinned.tile or pinned.stages)
    for family in _TENSOR_RUNGS:
        if isinstance(method := method_of(family), Method):
            # Floats would get other bits, and so would a reduction of floats after an integer product.
            same_bits = dtype.kind is Kind.INTEGER and not problem.mergings
            may_choose = unpinned and (same_bits or not (options.batch_invariant or problem.steady))
            if not may_choose or _splitting_pays(problem, method, target):
                return Family(family, method, why)
            why = "too small for splitting its operands to pay"
            break
    # Both of these add along k in the same order, so choosing by size keeps a row's bits. They reduce differently.
    is_free = unpinned and not (options.batch_invariant and problem.mergings)
    if is_free and 2 * tile_count(problem, (64, 64, 0)) < target.sms:
        return Family("shared", None, "too few tiles to fill the device with the register kernel's")
    return Family("register", None, why)


def _splitting_pays(problem: Problem, method: Method, target: Target) -> bool:
    if method.form not in (Form.HALVES, Form.BYTES):
        return True
    halves, size = method.form is Form.HALVES, problem.a.dtype.size
    tiles, depth = tile_count(problem, (64, 64, 0)), sum(product.k for product in problem.products)
    scalar = ceil_div(tiles, target.sms) * depth * _SCALAR_STEP[method.sum_type]
    lines = ceil_div(depth * size // method.planes, LINE_BYTES)
    staged_bytes = problem.batches * (problem.m + problem.n) * (depth * size + lines * LINE_BYTES * method.planes)
    passes = (6 if halves else 2) * _LAUNCH + (1 + halves / 2) * staged_bytes * _BYTE
    return passes + tiles / target.sms * lines * method.terms * _TENSOR_BLOCK < scalar
