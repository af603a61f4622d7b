"""Shapes and memory, on every backend."""

import itertools

import numpy as np
import pytest
from harness import Guarded, assert_exact, cut_from_nan, integers, wide
from numpy.lib.stride_tricks import as_strided

import tilemm as tm


def product(a, b):
    return a @ b


def dense(x, w, bias, residual):
    return tm.relu(x @ w.T + bias) + residual


def dense_exact(x, w, bias, residual):
    return np.maximum(wide(x) @ wide(w).T + wide(bias), 0) + wide(residual)


@pytest.mark.parametrize("orders", ["".join(o) for o in itertools.product("CF", repeat=3)])
def test_every_layout(backend, orders):
    a, b = integers(136, 200, order=orders[0]), integers(200, 168, order=orders[1])
    assert_exact(backend.run(product, a, b, order=orders[2]), wide(a) @ wide(b))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 130, 70), (130, 1, 70), (67, 129, 131), (257, 65, 8)], ids=str)
def test_ragged_shapes_with_every_kind_of_input(backend, shape):
    m, n, k = shape
    a, b, rows, columns, full = (
        integers(m, k),
        integers(k, n),
        integers(m, seed=1),
        integers(n, seed=2),
        integers(m, n, seed=3),
    )

    def function(a, b, rows, columns, full, scale):
        return scale * (a @ b) + rows[:, None] * columns - full

    got = backend.run(function, a, b, rows, columns, full, 0.5)
    assert_exact(got, function(*map(wide, (a, b, rows, columns, full)), 0.5))


def test_gemm_with_column_major_b_and_result(backend):
    a, b, c = integers(192, 320), integers(320, 160, order="F"), integers(192, 160, order="F")
    out = Guarded(c.shape, tm.float16, order="F")
    backend.gemm(a, b, c, alpha=1.25, beta=-0.75, out=out.array)
    assert_exact(out.checked(), 1.25 * (wide(a) @ wide(b)) - 0.75 * wide(c))


def test_an_empty_sum_is_zero(backend):
    a, b, bias = integers(4, 7, 0), integers(4, 0, 9), integers(9)
    assert_exact(backend.run(product, a, b), np.zeros((4, 7, 9)))
    assert_exact(
        backend.run(lambda a, b, bias: tm.relu(a @ b + bias), a, b, bias), np.zeros((4, 7, 1)) + np.maximum(bias, 0)
    )


@pytest.mark.parametrize(("batch", "m", "n"), [(4, 0, 9), (4, 7, 0), (0, 7, 9)])
def test_empty_results(backend, batch, m, n):
    assert backend.matmul(integers(batch, m, 5), integers(batch, 5, n)).shape == (batch, m, n)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("k", [1, 7, 63, 65, 129, 1003])
def test_the_tail_of_k_reads_nothing_beyond(backend, k, aligned):
    a = cut_from_nan(np.ones((65, k), np.float16), padding=-k % 8 + 8 if aligned else 3)
    b = cut_from_nan(np.ones((k, 33), np.float16), padding=7 if aligned else 2)
    assert_exact(backend.run(product, a, b), np.full((65, 33), k))


def test_misaligned_arrays_after_aligned_ones(backend):
    function = backend.fuse(dense)
    x, w, bias, residual = integers(64, 128), integers(72, 128), integers(72), integers(64, 72)
    for args in (
        (x, w, bias, residual),
        (x, w, cut_from_nan(bias, offset=1), residual),
        (cut_from_nan(x, padding=3, offset=1), w, bias, residual),
        (x, cut_from_nan(w, offset=4), bias, cut_from_nan(residual, offset=1)),
    ):
        assert_exact(function(*args), dense_exact(x, w, bias, residual))


@pytest.mark.parametrize(("n", "padding", "offset"), [(70, 2, 0), (128, 0, 1), (128, 1, 0), (72, 8, 8)])
def test_a_view_as_out_keeps_its_neighbours(backend, n, padding, offset):
    a, b = integers(100, 64), integers(64, n)
    out = Guarded((100, n), tm.float16, padding=padding, offset=offset)
    backend.matmul(a, b, out=out.array)
    assert_exact(out.checked(), wide(a) @ wide(b))


@pytest.mark.parametrize("strides", [(0, 2), (2, 0), (0, 0)], ids=str)
def test_stride_zero(backend, strides):
    a, b = as_strided(integers(128), (64, 128), strides), integers(128, 64)
    assert_exact(backend.run(product, a, b), wide(a) @ wide(b))
    assert_exact(backend.run(product, b, a), wide(b) @ wide(a))


def test_a_batch_with_stride_zero(backend):
    a, b = np.broadcast_to(integers(40, 64), (3, 40, 64)), integers(3, 64, 24)
    assert_exact(backend.run(product, a, b), wide(a) @ wide(b))


def test_a_broadcast_out_is_refused(backend):
    with pytest.raises(tm.ShapeError, match="share memory"):
        backend.matmul(integers(8, 8), integers(8, 8), out=as_strided(integers(8), (8, 8), (0, 2)))


def test_negative_and_stepped_strides(backend):
    x, w, bias, residual = (
        integers(70, 96)[::-1, ::2],
        integers(80, 48)[::2, ::-1],
        integers(40)[::-1],
        integers(70, 40)[::-1],
    )
    out = Guarded((70, 80), tm.float16)
    backend.fuse(dense)(x, w, bias, residual, out=out.array[::-1, ::-2])
    whole = out.checked()
    assert_exact(whole[::-1, ::-2], dense_exact(x, w, bias, residual))
    assert np.isnan(whole[:, ::2]).all()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((16,), (16,)), ((16,), (16, 24)), ((24, 16), (16,)), ((3, 24, 16), (16,)), ((16,), (3, 16, 24)),
        ((5, 1, 16), (16, 24)), ((2, 3, 8, 16), (16, 24)), ((8, 16), (2, 3, 16, 24)),
        ((2, 1, 8, 16), (3, 16, 24)), ((2, 1, 3, 1, 8, 16), (2, 1, 2, 16, 24)),
    ],
    ids=str,
)  # fmt: skip
def test_numpy_shape_rules(backend, a_shape, b_shape):
    a, b = integers(*a_shape), integers(*b_shape, seed=1)
    assert_exact(backend.matmul(a, b), wide(a) @ wide(b))


def test_heads_that_are_a_permuted_view(backend):
    q, k = (integers(2, 40, 3, 32, seed=seed).transpose(0, 2, 1, 3) for seed in (0, 1))

    def causal(q, k):
        z = q @ k.mT
        return tm.where(tm.col_index(z) <= tm.row_index(z), z, -np.inf)

    assert_exact(backend.run(causal, q, k), np.where(np.tri(40), wide(q) @ wide(k).mT, -np.inf))


def test_inputs_that_stop_the_batch_from_folding(backend):
    x, w, positions, per_batch = integers(3, 20, 32), integers(32, 24), integers(20, 24), integers(3, 1, 1)

    def function(x, w, positions, per_batch):
        return (x @ w + positions) * per_batch

    assert_exact(backend.run(function, x, w, positions, per_batch), function(*map(wide, (x, w, positions, per_batch))))


def test_views_of_computed_values(backend):
    a, b, c = integers(40, 32), integers(32, 48), integers(3, 24, 40)

    def function(a, b, c):
        return (a @ b + 1)[..., 1::2].T * c[:, ::-1]

    assert_exact(backend.run(function, a, b, c), function(wide(a), wide(b), wide(c)))


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((70001,), (70001,)), ((300, 300), (300, 300)), ((300, 1), (1, 300))], ids=str
)
def test_more_batches_than_a_grid_axis_holds(backend, a_batch, b_batch):
    a, b = integers(*a_batch, 4, 8), integers(*b_batch, 8, 4)
    assert_exact(backend.run(product, a, b), wide(a) @ wide(b))


def test_arrays_of_exactly_their_size(backend):
    """The emulator checks each access, and compute-sanitizer does on a GPU."""
    args = integers(19, 72), integers(3, 72), integers(3), integers(19, 3)
    assert_exact(backend.fuse(dense)(*args), dense_exact(*args))


@pytest.mark.parametrize("which", ["a", "b", "a.T", "a row further"])
def test_out_overlapping_an_operand(backend, which):
    buffer, b = integers(161, 160), integers(160, 160, seed=1)
    a = buffer[:160]
    expected = wide(a) @ wide(b)
    out = {"a": a, "b": b, "a.T": a.T, "a row further": buffer[1:]}[which]
    assert_exact(backend.matmul(a, b, out=out), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_out_that_is_an_epilogue_input(backend, transposed):
    a, b, c = integers(160, 64), integers(64, 160), integers(160, 160)
    expected = wide(a) @ wide(b) + wide(c)
    assert_exact(backend.gemm(a, b, c, out=c.T if transposed else c), expected)
