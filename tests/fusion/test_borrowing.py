"""Temporaries that live in results: the values stay right, and an `out` is never borrowed."""

import re

import numpy as np
import pytest
from harness import assert_exact

import tilemm as tm
from tilemm.fusion import borrowing


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(borrowing, "SMALLEST_BYTES", 1)


FUNCTIONS = {
    "a chain": lambda a, b: a @ b @ b @ a @ b,
    "an operand of the last product": lambda a, b: (a + b) @ b,
    "read in place": lambda a, b: a @ b + (a @ a + b @ b * a) * (b @ a),
    "read transposed": lambda a, b: (z := a @ b @ b).T + z @ a,
    "two results": lambda a, b: ((a * 2) @ b, (b + 1) @ (a - 1) @ a),
    "a result that is read again": lambda a, b: (z := (a + 1) @ b, (z * 2) @ b @ a),
    "written in pieces": lambda a, b: np.concatenate([(z := (a + b) @ b)[8:] @ a, z[:8] @ b]),
}
A, B = np.random.default_rng(0).integers(-1, 2, (2, 16, 16)).astype(np.float32)


def workspace(function, **out):
    return int(re.search(r"(\d+) bytes of workspace", tm.fuse(function).explain(A, B, arch="sm_90a", **out))[1])


@pytest.mark.on("cpu", "register")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(backend, name):
    got, expected = backend.fuse(FUNCTIONS[name])(A, B), FUNCTIONS[name](A, B)
    assert_exact(np.array(got), np.array(expected))


def test_only_a_new_result_is_borrowed():
    assert workspace(lambda a, b: a @ b @ b @ a) == A.nbytes
    assert workspace(lambda a, b: a @ b @ b @ a, out=np.empty_like(A)) == 2 * A.nbytes
    a = A.copy()
    tm.fuse(FUNCTIONS["a chain"])(a, B, out=a)
    assert_exact(a, FUNCTIONS["a chain"](A, B))
