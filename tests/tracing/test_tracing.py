"""What a trace fixes and what it leaves to each call, and the Program as data."""

import json
import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from harness import blank, plan_of

import tilemm as tm
from tilemm.ir.stored import from_json, to_json
from tilemm.runtime.binding import Binder

ONES = np.ones((4, 16), np.float32)
SCALE, MODE = 2, "relu"


def counted(function):
    traces = []
    return tm.fuse(lambda *args, **kwargs: traces.append(1) or function(*args, **kwargs)), traces


def test_globals_and_closures_are_read_at_each_call(monkeypatch):
    shift = 0.0
    function = tm.fuse(lambda x: (tm.relu if MODE == "relu" else tm.abs)(x @ x.T * SCALE + shift))
    assert function(ONES)[0, 0] == 32
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert function(ONES)[0, 0] == 80
    shift = -100.5
    assert function(ONES)[0, 0] == 0
    monkeypatch.setitem(globals(), "MODE", "abs")
    assert function(ONES)[0, 0] == 20.5


def test_sizes_and_numbers_need_no_new_trace():
    function, traces = counted(lambda a, alpha: alpha * a @ a.T / a.shape[-1])
    for k, alpha in ((16, 1.0), (48, 1.0), (48, 3.0)):
        assert function(np.ones((4, k), np.float32), alpha)[0, 0] == alpha
    assert len(traces) == 1


def test_numbers_stay_out_of_the_kernel():
    function = tm.fuse(lambda a, alpha: alpha * (a @ a) * SCALE / a.shape[0])
    assert function.source(blank(1024, 1024), 2.5) == function.source(blank(1024, 1024), 7.0)


def test_a_number_that_steers_the_function_is_checked_at_each_call():
    function, traces = counted(lambda x, n, alpha: (x @ x.T)[:, :n] * (1 / alpha if alpha else 7))
    calls = [(2, 4.0), (3, 4.0), (2, 8.0), (2, 0.0)]
    assert [function(ONES, *call)[0].tolist() for call in calls] == [[4, 4], [4, 4, 4], [2, 2], [112, 112]]
    assert len(traces) == 3


@pytest.mark.parametrize("rounded", [math.floor, math.ceil])
def test_rounding_a_large_int_is_exact(rounded):
    function = tm.fuse(lambda a, n: a @ a.T + (rounded(n) - 2**53))
    assert function(ONES, 2**53 + 1)[0, 0] == 17


def test_nested_arguments_and_results():
    Pair = namedtuple("Pair", "low high")

    @tm.fuse
    def function(x, layer, *, mode=None):
        z = x @ layer["weights"][0].T + layer["shift"]
        return {"z": -z if mode == "negate" else z, "range": Pair(z.min(), z.max())}

    layer = {"weights": [ONES], "shift": 1}
    assert function(ONES, layer)["range"].high == 17
    assert function(ONES, layer, mode="negate")["z"][0, 0] == -17


def test_fused_functions_inside_fused_functions():
    inner = tm.fuse(lambda x: (x * SCALE, x.sum()), out_dtype=(tm.int8, None))
    first, total = tm.fuse(lambda x: inner(tm.gemm(x, x.T, alpha=0.3)))(ONES)
    assert (first.dtype, first[0, 0], total) == (np.int8, 9, pytest.approx(76.8))


TYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"]


@pytest.mark.parametrize("left", TYPES)
def test_types_promote_as_in_torch(left):
    def function(x, y):
        return x + y, x / y, x * y[0], x * 2, x * 0.5, torch.where(x > y, x, y)

    for right in TYPES:
        args = [torch.ones(2, dtype=getattr(torch, name)) for name in (left, right)]
        assert [r.dtype for r in tm.fuse(function)(*args)] == [r.dtype for r in function(*args)], right


def program():
    function = Binder(lambda x, alpha: tm.softmax(alpha * x[:, ::2] @ x[:, 1::2].T - 0.0 if alpha else x))
    return function.bind((ONES, 2.0), {}, None, None).trace.program


def test_a_program_is_plain_data():
    copy = from_json(to_json(program()))
    assert copy == program()
    assert hash(copy) == hash(program())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"results": [999]}, "not a tilemm"),
        ({"nodes": [["exp", [0], "float32", 1, []]]}, "not a tilemm"),
    ],
)
def test_a_damaged_program_is_refused(damage, message):
    with pytest.raises(tm.TraceError, match=message):
        from_json(json.dumps(json.loads(to_json(program())) | damage))


def test_a_long_function_stays_one_stage_and_a_deep_one_has_a_stage_for_each_product():
    def long(x):
        z = x @ x
        for _ in range(900):
            z = z * 0.5 + x
        return z

    def deep(x):
        for _ in range(150):
            x = x + tm.relu(x @ x)
        return x

    assert len(plan_of(long, (blank(64, 64),)).launches) == 1
    assert len(plan_of(deep, (blank(64, 64),)).launches) == 150
