"""Two products, several results and chains, on every backend."""

import numpy as np
import pytest
from harness import Guarded, assert_close, assert_exact, integers, normal, wide

import tilemm as tm
from tilemm.kernels.common import methods
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90.schedules import Multicast, Schedule


def check(backend, function, *args, **options):
    """For functions that NumPy can run as they are, on whole numbers."""
    got, exact = backend.run(function, *args, **options), function(*map(wide, args))
    for found, expected in zip(*((x if isinstance(x, tuple) else (x,)) for x in (got, exact)), strict=True):
        assert_exact(found, expected)


def gate(g, u):
    return np.maximum(g, 0) - 2 * u


PAIRS = {
    "separate": lambda x, w, v: gate(x @ w.T, x @ v.T),
    "halves": lambda x, w, v: gate(*np.split(x @ w.T, 2, axis=-1)),
    "interleaved": lambda x, w, v: gate((h := x @ w.T)[:, ::2], h[:, 1::2]),
    "interleaved, odd first": lambda x, w, v: gate((h := x @ w.T + v[:, 0])[:, 1::2], h[:, ::2]),
    "unlike depths": lambda x, w, v: gate(x @ w.T, x[:, 8:48] @ v[:, :40].T),
    "one transposed": lambda x, w, v: gate(x @ w.T, (v @ x.T).T),
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", PAIRS)
def test_two_products(backend, name, order):
    check(
        backend, PAIRS[name], integers(136, 72), integers(272, 72, order=order), integers(272, 72, seed=1, order=order)
    )


def test_two_products_of_unlike_layouts_and_batches(backend):
    x, w, v = integers(2, 35, 21), integers(2, 21, 19), integers(21, 19, order="F")
    check(backend, lambda x, w, v: gate(x @ w, x @ v), x, w, v)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    ("name", "order"), [("separate", "C"), ("separate", "F"), ("interleaved", "F"), ("unlike depths", "C")]
)
@pytest.mark.parametrize("tiling", [Tiling(128, 256, 2), Tiling(128, 192, 2, ping_pong=True)], ids=str)
@pytest.mark.parametrize("multicast", [Multicast.A, Multicast.B], ids=str)
def test_two_products_in_each_schedule(backend, name, order, tiling, multicast):
    backend.force(Schedule(tiling, multicast=multicast))
    m, n = (2600, 2576) if backend.place == "gpu" else (360, 592)
    check(backend, PAIRS[name], integers(m, 136), integers(n, 136, order=order), integers(n, 136, seed=1, order=order))


@pytest.mark.on("wgmma")
@pytest.mark.parametrize(
    "schedule",
    [Schedule(Tiling(64, 64, 1), split_k=SplitK(4, in_cluster=True)), Schedule(Tiling(64, 32, 1), swap=True)],
)
def test_two_products_with_few_rows(backend, schedule):
    backend.force(schedule)
    check(backend, PAIRS["separate"], integers(9, 520), integers(136, 520), integers(136, 520, seed=1))


@pytest.mark.parametrize("n", [136, 131])
def test_several_results_of_their_own_types(backend, n):
    def function(a, b, bias):
        z = a @ b + bias
        return z, np.maximum(z, 0).astype(np.float32), z > 3, z.max(axis=-1)

    check(backend, function, integers(140, 40), integers(40, n), integers(n))


def test_outs_that_overlap_inputs_or_each_other(backend):
    a, b = integers(64, 64), integers(64, 64, seed=1)
    function, exact = backend.fuse(lambda a, b: (a @ b, a @ b + a)), (wide(a) @ wide(b), wide(a) @ wide(b) + a)
    with pytest.raises(tm.ShapeError, match="share memory"):
        function(a, b, out=(a, a.T))
    for found, expected in zip(function(a, b, out=(a, b)), exact, strict=True):
        assert_exact(found, expected)


def test_an_out_that_a_later_stage_reads(backend):
    x, w = np.sign(integers(40, 24)), np.sign(integers(24, 24))
    exact = np.maximum(wide(x) @ wide(w), 0) @ wide(w) + x
    assert_exact(backend.fuse(lambda x, w: tm.relu(x @ w) @ w + x)(x, w, out=x), exact)


CHAINS = {
    "mlp": lambda x, w, v: np.maximum(x @ w.T - 1, 0) @ w + x,
    "scaled operand": lambda x, w, v: (x * x[0]) @ (w - v).T,
    "residual of the first product": lambda x, w, v: (h := x @ w.T + 1) + np.sign(h) @ np.sign(w @ v.T),
    "three products": lambda x, w, v: x @ w.T + x @ v.T - np.abs(x) @ w.T,
    "a broadcast product": lambda x, w, v: x @ w.T * (x[..., :1, :] @ v.T),
    "three parts of one": lambda x, w, v: (z := x @ w.T)[..., :7] * z[..., 7:14] + z[..., 14:21],
    "centred": lambda x, w, v: (z := x @ w.T) - z.max(axis=-1, keepdims=True),
    "recomputed": lambda x, w, v: ((z := x @ w.T) == z.max(axis=-1, keepdims=True)).sum(axis=-1),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(backend, name):
    check(
        backend, CHAINS[name], *(np.sign(a) for a in (integers(2, 37, 24), integers(21, 24), integers(21, 24, seed=1)))
    )


def test_only_a_product_sees_its_operand_rounded(backend):
    x, ones = np.array([[2048, 1]], np.float16), np.ones((2, 1), np.float16)
    got = backend.run(lambda x, ones: (h := x @ ones) - h @ ones[:1], x, ones)
    assert got == 1


def test_attention(backend):
    q, k, v = (normal(2, 50, 16, seed=seed) for seed in range(3))

    def attend(q, k, v):
        scores = q @ k.mT * q.shape[-1] ** -0.5
        return tm.softmax(tm.where(tm.col_index(scores) <= tm.row_index(scores), scores, -np.inf)) @ v

    weights = np.exp(wide(q) @ wide(k).mT / 4) * np.tri(50)
    assert_close(backend.run(attend, q, k, v), weights / weights.sum(-1, keepdims=True) @ wide(v), 4e-3)


@pytest.mark.on("mma", "wgmma")
def test_long_sums_in_spans(backend, monkeypatch):
    monkeypatch.setattr(methods, "_LONGEST_PLAIN_SUM", 128)
    monkeypatch.setattr(methods, "_SPAN", 128)
    x, w, v = integers(200, 328), integers(136, 328), integers(136, 328, seed=1)
    out = Guarded((200, 136), tm.float32)
    backend.fuse(lambda x, w, v: x @ w.T - x[:, :200] @ v[:, :200].T, batch_invariant=True)(x, w, v, out=out.array)
    assert_exact(out.checked(), wide(x) @ wide(w).T - wide(x[:, :200]) @ wide(v[:, :200]).T)
