"""The kernels for the ordinary cores that the planner chooses by size: vectors, wide threads, and rows in threads."""

import numpy as np
import pytest
from harness import assert_close, assert_exact, blank, families, integers, normal, plan_of, wide

import tilemm as tm


def launched(backend, function, *args, **options):
    return [launch.kernel.config for launch in plan_of(function, args, backend.target, **options).launches]


def layer(a, b, rows, columns, full):
    return a @ b * rows[:, None] + columns + full


def arguments(m, n, k, orders="CF", dtype=np.float32):
    a, b = integers(m, k, dtype=dtype, order=orders[0]), integers(k, n, dtype=dtype, order=orders[1])
    return a, b, integers(m, dtype=dtype), integers(n, dtype=dtype, seed=1), integers(m, n, dtype=dtype, seed=2)


@pytest.mark.on("register")
@pytest.mark.parametrize(
    ("m", "n", "k", "orders"),
    [(1, 133, 1100, "CF"), (3, 132, 301, "FC"), (13, 70, 260, "CF"), (70, 1, 516, "CC"), (1, 4, 5004, "CC")],
)
def test_a_few_rows_or_columns_in_any_layout(backend, m, n, k, orders):
    args = arguments(m, n, k, orders)
    assert launched(backend, layer, *args)[0].family == "vector"
    assert_exact(backend.run(layer, *args, kernel="auto"), layer(*map(wide, args)))


@pytest.mark.on("register")
def test_a_few_rows_with_two_products_a_batch_and_reductions(backend):
    def function(a, b, d):
        z = np.maximum(a @ b, a @ d)
        return z.argmax(-1), z.sum(-2), z.min()

    args = [
        integers(2, rows, columns, dtype=np.float32, seed=seed)
        for seed, (rows, columns) in enumerate([(11, 256), (256, 44), (256, 44)])
    ]
    assert launched(backend, function, *args)[0].family == "vector"
    for got, exact in zip(backend.run(function, *args, kernel="auto"), function(*map(wide, args)), strict=True):
        assert_exact(got, exact)


def test_a_row_keeps_the_order_of_its_sum_where_it_must_not_depend_on_the_batch():
    args = blank(1, 4096, dtype=np.float32), blank(4096, 4096, dtype=np.float32)
    assert families(lambda a, b: a @ b, *args) == ["vector"]
    assert "vector" not in families(lambda a, b: a @ b, *args, batch_invariant=True)


@pytest.mark.on("register")
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_threads_of_16_columns(backend, orders):
    scale = 8 if backend.place == "gpu" else 1
    args = arguments(512 * scale - 4, 256 * scale - 4, 36, orders)
    assert launched(backend, layer, *args, kernel="register")[0].thread_columns == 16
    assert_exact(backend.run(layer, *args), layer(*map(wide, args)))


def points(backend, make):
    rows = 9000 if backend.place == "gpu" else 1030
    return make(rows, 2, dtype=np.float32), make(8200 if backend.place == "gpu" else 2100, 2, dtype=np.float32, seed=1)


@pytest.mark.on("register")
def test_distances_that_are_reduced_along_rows(backend):
    def function(x, y):
        squared = (x[:, :1] - y[:, 0]) ** 2 + (x[:, 1:] - y[:, 1]) ** 2
        return squared.argmax(-1), squared.sum(-1)

    args = points(backend, integers)
    assert launched(backend, function, *args)[0].family == "rowwise"
    for got, exact in zip(backend.run(function, *args), function(*map(wide, args)), strict=True):
        assert_exact(got, exact)


@pytest.mark.on("register")
def test_states_that_count_their_terms(backend):
    def function(x, y):
        return (x[:, :1] * y[:, 0] + y[:, 1] + 100).var(-1), tm.logsumexp(x[:, :1] - y[:, 0], axis=-1)

    x, y = args = points(backend, normal)
    assert launched(backend, function, *args)[0].family == "rowwise"
    variance, log_sum = backend.run(function, *args)
    assert_close(variance, (wide(x[:, :1]) * y[:, 0] + y[:, 1]).var(-1), 1e-4)
    assert_close(log_sum, np.log(np.exp(wide(x[:, :1]) - y[:, 0]).sum(-1)), 1e-5)
