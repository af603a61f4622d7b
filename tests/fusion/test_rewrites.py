"""A rewrite keeps the range that the user's order had, and a comparison sees a number as the array's type holds it."""

import operator

import numpy as np
import pytest
import torch
from differential import assert_as_plain, tensor
from harness import assert_close, assert_exact, blank, families, wide
from torch.nn import functional as F

import tilemm as tm


def test_a_scale_stays_ahead_of_a_rounded_value(backend):
    q, v = np.full((4, 64), 40, np.float16), np.ones((4, 4), np.float16)
    assert_exact(backend.run(lambda q, k, v: (q * 0.01) @ k @ v, q, q.T, v), np.full((4, 4), 4096))


@pytest.mark.parametrize("dtype", [tm.float32, tm.bfloat16])
@pytest.mark.parametrize("size", [2e30, 3e-30])
def test_a_scale_keeps_operands_in_range(backend, dtype, size):
    backend.needs(dtype, "split")
    a = np.full((1, 8), size, dtype)
    for scale in (float(a[0, 0]), a[0, 0, ...]):
        got = backend.run(lambda a, s: (a / s).T @ (a / s), a, scale, precision="split")
        assert_close(got, np.ones((8, 8)), 1e-6)


def test_a_scale_that_moves_still_spares_its_operand(backend):
    a, b = np.full((2, 4), 1024, np.float16), np.full((4, 2), 2**-10, np.float16)
    assert_exact(backend.run(lambda a, b: 100 * a @ b, a, b), np.full((2, 2), 400))


@pytest.mark.parametrize(
    ("dtype", "function"), [(tm.float16, lambda a, s: a * s @ a), (tm.bfloat16, lambda a, s: 2 * a @ a)]
)
def test_a_scale_that_moves_costs_no_launch(dtype, function):
    assert families(function, blank(512, 512, dtype=dtype), 0.3) == ["wgmma"]


@pytest.mark.parametrize(
    ("function", "values", "upstream", "expected"),
    [
        (lambda a, b: 100 * a @ b, ([[1 / 32]], [[1 / 32]]), 1024, [3200, 3200]),
        (lambda a, b, s: F.gelu((a * s) @ b), ([[512]], [[256]], 1 / 16), 1 / 64, [0.25, 0.5, 2048]),
    ],
)
def test_gradients_keep_their_range_too(function, values, upstream, expected):
    args = [tensor(value, torch.float16, grad=True) for value in values]
    gradients = torch.autograd.grad(tm.fuse(function)(*args), args, tensor([[upstream]], torch.float16))
    assert [gradient.item() for gradient in gradients] == expected


def test_many_scaled_products_stay_within_the_limit():
    def function(z, b):
        for _ in range(600):
            z = (z * 1.001) @ b
        return z

    assert_as_plain(function, np.ones((2, 2)), np.eye(2))


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
@pytest.mark.parametrize(("dtype", "number"), [(tm.bfloat16, -10000.0), (tm.float16, 0.1), (tm.float16, 2049)])
@pytest.mark.on("cpu", "wgmma")
def test_a_number_is_rounded_before_it_is_compared(backend, compare, dtype, number):
    mask = (np.array([0.98, 1, 1.02]) * number).astype(dtype)
    expected = compare(wide(mask), wide(mask[1]))
    for got in backend.run(lambda x, s: (compare(x, number + 0), compare(x, s), compare(-s, -x)), mask, number):
        assert_exact(got, expected)


def test_clamp_compares_in_the_same_way():
    x = tensor([0.1, 0.2, 0.3, -10000], torch.bfloat16, grad=True)
    assert_as_plain(lambda x: (x.clamp(0.1, 0.3), x.clamp(min=-10000.0), x.clamp(max=0.1)), x)


def test_a_value_that_was_never_rounded_equals_the_number_that_it_came_from():
    x = tensor([-1.0, 1.0], torch.bfloat16)
    assert_as_plain(lambda x: x.masked_fill(x < 0, -10000.0) == -10000.0, x)
