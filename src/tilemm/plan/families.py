"""Chooses a problem's kernel family, and how that family multiplies its types."""

from __future__ import annotations

from typing import NamedTuple

from tilemm.fusion.chain import Ragged
from tilemm.ir.dtypes import FLOAT32, INT32, INT64, Kind
from tilemm.kernels.common.methods import LINE_BYTES, Form, Lack, Method, method_for
from tilemm.kernels.kernel import ceil_div
from tilemm.options import Options
from tilemm.plan.ladder import split_k_for
from tilemm.plan.launch import refusal
from tilemm.plan.problem import Problem
from tilemm.plan.target import Target
from tilemm.plan.tiles import SMALL_TILE, tile_count

_TENSOR_RUNGS = ("wgmma", "mma")

# Microseconds on an H100, for telling whether splitting the operands pays.
_COPY_LAUNCHES = {Form.BYTES: 2.3, Form.HALVES: 5.5}  # that split them
_BYTE = 0.4e-6  # that they read or write
_TERM_LINE = 0.15  # of an SM's tensor cores, for one line of one term of a 64x64 tile
_SCALAR_STEP = {FLOAT32: 0.024, INT32: 0.04, INT64: 0.185}  # and of its other units, for one k
_LONE_STEP = 0.06  # the same, where a block has its SM to itself
_CROWDED_STEPS = 3  # and how much longer a step takes where split-K puts several blocks there
_SKINNY_ROWS = 32  # that the register kernel's flattest tile holds, at half the work

_FEW_TILES = 0.25  # for each SM. With fewer, the shared kernel's small tiles use more of the device.


class Family(NamedTuple):
    name: str
    method: Method | None  # None below the tensor cores
    why: str


def choose_family(problem: Problem, target: Target, options: Options, precision: str) -> Family:
    pinned, dtype = options.kernel, problem.a.value_type

    def method_of(family: str) -> Method | Lack:
        accumulator_type = problem.formula.accumulator_types[0]
        found = method_for(family, target.generation, dtype, problem.b.value_type, accumulator_type, precision)
        needs_k_major = isinstance(found, Method) and (found.needs_k_major or found.size != dtype.size)
        if needs_k_major and problem.ragged is Ragged.DEPTH:
            return Lack("where groups divide K, tensor cores take only floats of 16 and 64 bits")
        return found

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
            may_choose = unpinned and (same_bits or not (options.batch_invariant or problem.fixed_order))
            if not may_choose or _splitting_pays(problem, method, target, options):
                return Family(family, method, why)
            why = "too small for splitting its operands to pay"
            break
    # Both of these add along k in the same order, so choosing by size keeps a row's bits. They reduce differently.
    is_free = unpinned and not (options.batch_invariant and problem.mergings)
    if (
        is_free
        and tile_count(problem, SMALL_TILE) < _FEW_TILES * target.sms
        and split_k_for(problem, "register", target, options).splits == 1
    ):
        return Family("shared", None, "too few tiles to fill the device with the register kernel's")
    return Family("register", None, why)


def _splitting_pays(problem: Problem, method: Method, target: Target, options: Options) -> bool:
    if method.form not in _COPY_LAUNCHES:
        return True
    size, depth = problem.a.dtype.size, sum(product.k for product in problem.products)
    waves, step = tile_count(problem, SMALL_TILE) / target.sms, _SCALAR_STEP[method.accumulator_type]
    length = split_k_for(problem, "register", target, options).length
    alone = _COPY_LAUNCHES[Form.BYTES] + _CROWDED_STEPS * step * length if length else _LONE_STEP * depth
    scalar = max(waves * depth * step / (2 if problem.m <= _SKINNY_ROWS else 1), alone)

    lines = ceil_div(depth * size // method.planes, LINE_BYTES)
    reads = 2 if method.form is Form.HALVES else 1  # the amax is found first
    row_bytes = depth * size * reads + lines * LINE_BYTES * method.planes
    copies = _COPY_LAUNCHES[method.form] + problem.batches * (problem.m + problem.n) * row_bytes * _BYTE
    return copies + max(1, waves * lines) * method.terms * _TERM_LINE < scalar
