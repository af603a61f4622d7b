"""The check that tests and `bench` share. It must pass what is right, and fail what is not."""

from dataclasses import replace

import numpy as np
import pytest
from harness import normal, wide

import tilemm as tm
from tilemm import expression
from tilemm.bench.cases import Case, Function
from tilemm.ir.dtypes import BFLOAT16, E4M3, FLOAT16, FLOAT32, INT8, INT64
from tilemm.ir.ops import OPS
from tilemm.ir.values import Value
from tilemm.testing import accuracy, plain
from tilemm.testing.reference import Reference
from tilemm.tracing.gathering import add_along_axis


def test_the_check_sees_one_wrong_element():
    a, b = normal(64, 256), normal(256, 64)
    got = (wide(a) @ wide(b)).astype(np.float16)
    assert accuracy.check(got, a, b).right
    worst = np.unravel_index(got.argmax(), got.shape)
    for wrong in (got[worst] + 2 * np.spacing(got[worst]), np.nan, np.inf):
        got[worst] = wrong
        assert not accuracy.check(got, a, b).right


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("gelu(a @ b + v)", BFLOAT16),
        ("tanh(a @ b * 9) - 1", FLOAT32),
        ("softmax(a @ b)", FLOAT32),
        ("logsumexp(a @ b, axis=0)", BFLOAT16),
        ("argmax(a @ b, axis=-1)", FLOAT32),
        ("argmax(a @ b)", FLOAT32),
        ("argmin(a @ b + v)", BFLOAT16),
        ("argmax(a @ b > 0, axis=1)", FLOAT32),
        ("a @ b == max(a @ b, axis=1, keepdims=True)", FLOAT32),
        ("(a @ b) % 0.37", FLOAT32),
        ("where(col_index(a @ b) < row_index(a @ b) + 1, a @ b, -inf)", FLOAT32),
        ("where(a @ b > v, 3.0, floor(a @ b))", BFLOAT16),
        ("(a @ b)[:, ::2] * (a @ b)[:, 1::2]", FLOAT32),
        ("relu(a @ b) @ b.T", FLOAT32),
        ("var(a @ b, axis=-1)", FLOAT32),
        ("layer_norm(a @ b, v)", BFLOAT16),
        ("rms_norm(a) @ b", FLOAT32),
        ("(a @ b).T @ (a @ b)", FLOAT32),
        ("(a @ b * 40).astype(float8_e4m3fn)", E4M3),
        ("round(a @ b * 0.001).astype(int8)", INT8),
        ("a @ b % 1000003", INT64),
    ],
)
def test_a_reference_passes_the_right_result_and_fails_a_wrong_corner(text, dtype):
    case = Case(300, 260, 40, dtype, function=Function(text, (("v", "n"),) if "v" in text else ()))
    arrays = case.arrays()
    reference, got = (
        case.reference(arrays),
        np.array(tm.fuse(case.function.python)(*arrays)),
    )
    assert reference.check([got]).right
    corner = (-1,) * got.ndim
    if got.dtype.kind in "bi":
        got[corner] = got[corner] + 2 if got.dtype.kind == "i" else ~got[corner]
    else:
        got[corner] = float(got[corner]) * 0.96 - (64 if got.itemsize == 1 else 0.01)
    assert not reference.check([got]).right


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("(a @ b * 3e4).astype(float16) * 0.001", FLOAT16),
        ("exp(a @ b * 60) / (1 + exp(a @ b * 60))", FLOAT32),
        ("log(sum(exp(a @ b * 35), axis=1))", BFLOAT16),
        ("sin(a @ b * 1e5)", BFLOAT16),
        ("(a @ b * 1e5) % 3", FLOAT32),
        ("1 / (a @ b)", FLOAT16),
        ("argmax(sum(a @ b))", FLOAT32),
    ],
)
def test_a_reference_allows_for_overflow_and_for_maths_that_turns_or_jumps(text, dtype):
    case = Case(300, 260, 40, dtype, function=Function(text))
    arrays = case.arrays()
    assert case.reference(arrays).check([tm.fuse(case.function.python)(*arrays)]).right


def _added_rows(xp, z, rows):
    if xp is tm:
        return add_along_axis(z, rows[:, None], z, 0)
    np.add.at(sums := z.copy(), rows, z)
    return sums


ARRANGEMENTS = {
    "heads": lambda xp, z, rows: z.reshape(300, 13, 20).max(axis=-1),
    "merged": lambda xp, z, rows: z.T.reshape(z.shape[1] // 2, -1),
    "joined": lambda xp, z, rows: xp.concatenate([z[:, 130:], -z[:, :130]], 1),
    "triangle": lambda xp, z, rows: np.tril(z) + 1,
    "rows": lambda xp, z, rows: z[rows],
    "one of each row": lambda xp, z, rows: xp.take_along_axis(z, rows[:, None], 1),
    "by an argmax": lambda xp, z, rows: xp.take_along_axis(z, z.argmax(axis=1)[:, None], 1),
    "added rows": _added_rows,
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_a_reference_follows_elements_to_other_places(name):
    def function(xp):
        return lambda a, b, rows: ARRANGEMENTS[name](xp, a @ b, rows)

    arrays = normal(300, 40, dtype=np.float32), normal(40, 260, dtype=np.float32), np.arange(300) ** 2 % 260 - 20
    reference = Reference(function(tm), function(np), arrays, ["mk", "kn", "m"])
    got = tm.fuse(function(tm))(*arrays)
    assert reference.check([got]).right
    got[-1, -1] += 0.01
    assert not reference.check([got]).right


@pytest.mark.parametrize("fault", ["op table", "tracer"])
def test_a_fault_in_what_it_judges_does_not_reach_the_reference(monkeypatch, fault):
    if fault == "op table":
        monkeypatch.setitem(OPS, "silu", replace(OPS["silu"], numpy=OPS["gelu"].numpy))
    else:
        monkeypatch.setattr(Value, "__sub__", Value.__rsub__)
    case = Case(30, 20, 8, FLOAT32, function=Function("silu(a @ b) - v", (("v", "n"),)))
    arrays = case.arrays()
    assert not case.reference(arrays).check([tm.fuse(case.function.python)(*arrays)]).right


def test_every_function_of_bench_has_a_plain_twin():
    not_in_bench = {"cross_entropy", "dropout", "grouped_matmul", "quantize", "topk"}
    assert set(plain.FUNCTIONS) == set(expression.FUNCTIONS) - not_in_bench
