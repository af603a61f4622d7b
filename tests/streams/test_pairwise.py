"""Reductions of a formula over pairs of rows, in the register kernel's tiles."""

import numpy as np
import pytest
from harness import assert_exact, blank, cut_from_nan, families, integers, wide

import tilemm as tm

FORMULAS = {
    "nearest": lambda x, y: ((x[..., None, :] - y) ** 2).sum(-1).argmin(-1),
    "min-plus": lambda x, y: (x[..., None] + 9 + y.T).min(-2) * 2,
    "lopsided": lambda x, y: (y[:, None] - 2 * abs(x[..., None, :, :]) - 20).max(-1).mT,
    "two kinds": lambda x, y: abs(x[..., None, :] - y).sum(-1) - abs(x[..., None, :] - y).max(-1) + x @ y.T,
}
QUICK = {("nearest", "float16"), ("min-plus", "float32"), ("lopsided", "int64")}


@pytest.mark.on("cpu", "register")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_of_pairs_is_exact(backend, name, dtype):
    if backend.place == "emulator" and (name, dtype) not in QUICK:
        pytest.skip("the emulator takes only a sample")
    x, y = (cut_from_nan(integers(*shape, dtype=np.dtype(dtype))) for shape in ((2, 101, 19), (150, 19)))
    assert "pairwise" in families(FORMULAS[name], x, y)
    assert_exact(backend.fuse(FORMULAS[name])(x, y), FORMULAS[name](wide(x), wide(y)))


@pytest.mark.on("cpu", "register")
def test_infinities_and_nan_in_a_min_plus_product(backend):
    x, y = integers(2, 101, 19, dtype=np.float32), integers(150, 19, dtype=np.float32)
    x[0, 0], x[0, 1, 3], y[5, 1:] = np.inf, np.nan, np.inf
    assert_exact(backend.fuse(FORMULAS["min-plus"])(x, y), FORMULAS["min-plus"](x, y))


def test_what_each_formula_becomes():
    def kernel(x, y, v):
        return tm.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v

    points, few, v = (blank(4096, *shape, dtype=np.float32) for shape in ((64,), (3,), ()))
    assert families(kernel, points, points, v) == ["pairwise", "finish"]
    assert families(kernel, few, few, v) == ["pointwise", "finish"]
    assert families(lambda a: (a[:, :, None] + a).min(1), blank(8192, 8192, dtype=np.float32)) == ["pairwise"]


def test_under_batch_invariance_a_row_keeps_its_bits():
    distances = tm.fuse(lambda x, y: abs(x[:, None] - y).sum(-1), batch_invariant=True)
    x, y = np.random.default_rng(0).standard_normal((2, 300, 40), np.float32)
    np.testing.assert_array_equal(distances(x, y)[:1], distances(x[:1], y))
