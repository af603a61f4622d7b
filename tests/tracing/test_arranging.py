"""Reshapes, broadcasts and joins, chained at random around products and reductions, against NumPy and torch."""

import math
import random

import numpy as np
import pytest
import torch
from harness import assert_exact, integers

import tilemm as tm
from tilemm.tracing import arranging, joining, scanning


def factors(rng, count):
    sizes = [1] * rng.randint(1, 4)
    for prime in (2, 3, 5, 7, 11, 13):
        while count % prime == 0 and count:
            sizes[rng.randrange(len(sizes))] *= prime
            count //= prime
    sizes[0] *= count
    return sizes


def random_step(rng, shape):
    """One step, as its text for NumPy and for our functions on any array."""
    axis, order = rng.randrange(len(shape)), rng.sample(range(len(shape)), len(shape))
    before, size = ":, " * axis, shape[axis]
    sizes, shift = factors(rng, math.prod(shape)), rng.randint(-3, 3)
    widths = [(rng.randrange(2), rng.randrange(2)) for _ in shape]
    same = [
        f"x[{before}{rng.randrange(size)}::{rng.choice([1, 2])}]",
        f"x[{before}:{rng.randint(1, size)}]",
        f"x.reshape(-1, {size}) @ w[:{size}, :6]" if size <= 64 else "x",
        f"x @ w[:{shape[-1]}, :4] % 5" if len(shape) > 1 and shape[-1] <= 64 else "x",
        "x * 2 - 1",
    ]
    steps = [
        *((text, text.replace("x.reshape(", "a.reshape(x, (").replace(") @ w", ")) @ w")) for text in same),
        *[(f"x.reshape({sizes})", f"a.reshape(x, {sizes})")] * 3,
        *[(f"x.transpose({order})", f"a.permuted(x, {order})")] * 2,
        (f"x.sum({axis}, keepdims=True) - x", f"tm.sum(x, {axis}, True) - x"),
        (f"x.sum({axis})[None]", f"tm.sum(x, {axis})[None]"),
        (f"np.concatenate([x, -x[{before}:1]], {axis})", f"tm.concatenate([x, -x[{before}:1]], {axis})"),
        (f"np.stack([x, x + 1], {axis})", f"tm.stack([x, x + 1], {axis})"),
        (f"np.repeat(x, 2, {axis})", f"a.repeat(x, 2, {axis})"),
        ("np.tile(x, (2, 1))", "a.tile(x, (2, 1))"),
        (f"np.roll(x, {shift}, {axis})", f"j.roll(x, {shift}, {axis})"),
        (f"np.pad(x, {widths}, constant_values=1)", f"j.pad(x, {widths}, 1)"),
        (f"np.cumsum(x, {axis})", f"scan(add, x, {axis})"),
    ]
    return rng.choice(steps)


def random_chain(rng, x, w):
    """The text of a chain, its function, and NumPy's result."""
    texts = []
    for _ in range(rng.randint(2, 6)):
        plain, ours = random_step(rng, x.shape)
        if (after := eval(plain, {"np": np, "x": x, "w": w})).size < 2000 and after.ndim < 6:
            x = after
            texts.append(ours)
    names = {"tm": tm, "a": arranging, "j": joining, "scan": scanning.scan, "add": lambda a, b: a + b}
    exec("def chain(x, w):\n" + "".join(f" x = {text}\n" for text in texts) + " return x * 1", names)
    return texts, names["chain"], x


X, W = integers(4, 6, 2, dtype=np.float64), integers(64, 6, dtype=np.float64)


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(seed):
    rng = random.Random(seed)
    for _ in range(100):
        x = rng.choice([X, X.transpose(2, 0, 1), X[:, ::-2]])
        texts, chain, expected = random_chain(rng, x, W)
        np.testing.assert_array_equal(tm.fuse(chain)(x, W), expected, str(texts), strict=True)


@pytest.mark.on("naive")
def test_random_chains_on_the_kernels(backend):
    rng = random.Random(4)
    for _ in range(5):
        texts, chain, expected = random_chain(rng, X, W)
        np.testing.assert_array_equal(backend.fuse(chain)(X, W), expected, str(texts), strict=True)


def test_random_chains_against_finite_differences():
    """Without their remainders they are linear in x, so one whole step is exact."""
    rng = random.Random(5)
    for _ in range(100):
        texts, chain, expected = random_chain(rng, X, W)
        if any("%" in text for text in texts):
            continue
        x, step, upstream = torch.tensor(X, requires_grad=True), integers(*X.shape, seed=1), integers(*expected.shape)
        (gradient,) = torch.autograd.grad(tm.fuse(chain)(x, torch.tensor(W)), x, torch.tensor(upstream).double())
        assert (gradient.numpy() * step).sum() == ((tm.fuse(chain)(X + step, W) - expected) * upstream).sum(), texts


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(x.shape[0], -1, 2).sum(1),
        lambda x: x.T.ravel()[1:],
        lambda x: np.concatenate([x[:1], x, x[-1:]]),
        lambda x: np.concatenate([x, x * 2], 1),
        lambda x: np.stack([x, -x], 1).reshape(-1, x.shape[1]),
        lambda x: (np.roll(x, 1, 0), np.pad(x, 1), np.pad(x, 2, "wrap"), np.tile(x, 2), np.repeat(x, x.shape[0], 1)),
        lambda x: (np.broadcast_to(x[:1], x.shape), np.broadcast_to(x, (3, *x.shape)), np.diagonal(x), np.tril(x)),
        lambda x: (np.cumsum(x, 0), np.prod(x, 1), np.diff(x, axis=0), np.einsum("ij,kj,kl->il", x, x, x)),
        lambda x: (np.kron(x, x), np.diag(x[0]), x[np.arange(x.shape[0]), -1], x[[0, -1]], np.outer(x, x[0])),
    ],
)
def test_a_trace_holds_for_other_shapes_or_is_made_again(function):
    fused = tm.fuse(function)
    for shape in ((1, 2), (3, 4), (4, 4), (6, 2), (1, 6), (2, 8), (3, 4)):
        np.testing.assert_equal(fused(x := integers(*shape, dtype=np.float64)), function(x))


def test_a_join_has_the_common_type_and_rounds_nothing():
    x, big = np.float16([2048]), np.float32([0.1])
    assert tm.concatenate([x, big], 0).tolist() == [2048, big[0]]
    assert tm.stack([x, np.int64([3])], 0).dtype == np.float16
    assert_exact(tm.fuse(lambda x: tm.concatenate([x + 1, x], 0) - 2048)(x), [1, 0])


def written_through_a_reshape(y):
    y.reshape(-1)[1] = 99
    return y


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 2, lambda x: (x.T @ x).T + 1, np.zeros_like])
def test_a_write_that_strides_decide_is_refused(make):
    """The reshape is a view of a row-major array and a copy of any other, and results inherit their order."""
    with pytest.raises(tm.TraceError, match=r"cannot tell whether a reshape shares the memory of.*Make a copy"):
        tm.fuse(lambda x: written_through_a_reshape(make(x)))(W.copy())


@pytest.mark.parametrize(
    "make", [lambda x: x.copy(), lambda x: x.T @ x + x[0], lambda x: np.zeros(x.shape), lambda x: x[0][:, None] * x[1]]
)
def test_a_write_through_the_reshape_of_a_row_major_array_reaches_it(make):
    fused = tm.fuse(lambda x: written_through_a_reshape(make(x)))
    for x in (W, np.asfortranarray(W)):
        assert_exact(fused(x), written_through_a_reshape(make(x)))
