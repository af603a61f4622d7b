"""Arguments that NumPy or torch refuses are refused in a fused function too, with the cause."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tilemm as tm

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


def assert_both_refuse(function, x, message):
    with pytest.raises((ValueError, RuntimeError)):
        function(x)
    with pytest.raises(tm.Error, match=rf"^test_refused_arguments\.py:{function.__code__.co_firstlineno}: .*{message}"):
        tm.fuse(function)(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m: np.squeeze(m, 0), "squeeze axis 0.*size 1"),
        (lambda m: m[:1].squeeze((0, 1)), r"squeeze axis \(0, 1\)"),
        (lambda m: np.histogram(m, 0), "bins is 0.*at least 1"),
        (lambda m: np.histogram(m, 3, (2, 1)), r"range is \(2, 1\).*lower one first"),
        (lambda m: np.histogram(m, 3, (0, np.inf)), "finite"),
        (lambda m: np.histogram(m, 3, (0, 1, 2)), "two finite numbers"),
        (lambda m: np.histogram(m, [2, 1, 0]), "rising order"),
        (lambda m: np.histogram(m, [[0, 1], [2, 3]]), "vector of edges"),
        (lambda m: np.histogram(m, weights=m.T), r"weights are \(4, 3\)"),
        (lambda m: np.quantile(m, [0.5, -1]), "q is -1.*0 to 1"),
        (lambda m: np.percentile(m, 101), "q is 101.*0 to 100"),
        (lambda m: np.partition(m, 4), "kth is 4.*0 to 3"),
        (lambda m: np.argpartition(m, [0, -5]), "kth is -5"),
        (lambda m: np.repeat(m, [1, -1, 1], 0), "below 0"),
        (lambda m: np.rot90(m, 1, (0,)), "Give the two"),
        (lambda m: np.convolve(m[0], m[0, :0]), "is empty"),
    ],
)
def test_numpy(function, message):
    assert_both_refuse(function, MATRIX, message)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m: m.quantile(1.5), "q is 1.5.*0 to 1"),
        (lambda m: torch.quantile(m, -0.1, 0), "q is -0.1"),
        (lambda m: m.quantile(float("nan")), "q is nan"),
        (lambda m: m.long().quantile(0.5), "needs floats"),
        (lambda m: torch.searchsorted(m[0], m, side="middle"), "'left' or 'right'"),
        (lambda m: F.softshrink(m, -1), "lambd is -1"),
        (lambda m: F.huber_loss(m, m, delta=0.0), "delta is 0.*above 0"),
        (lambda m: F.smooth_l1_loss(m, m, beta=-1), "beta is -1"),
        (lambda m: torch.cdist(m, m, -1), "p is -1"),
    ],
)
def test_torch(function, message):
    assert_both_refuse(function, torch.tensor(MATRIX), message)


def test_only_torch_lets_a_longer_axis_be_squeezed():
    assert_both_refuse(lambda m: m.squeeze(0), jax.numpy.asarray(MATRIX), "squeeze axis 0")
    for function in (lambda m: m.squeeze(0) + 1, lambda m: torch.squeeze(m[None], (0, 1)) + 1):
        assert tm.fuse(function)(torch.tensor(MATRIX)).shape == (3, 4)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_q_is_checked_at_every_call_and_gives_nan_in_an_array(library):
    fused, x = tm.fuse(lambda x, q: library.quantile(x, q)), library.asarray(MATRIX)
    assert [float(fused(x, q)) for q in (0.0, 0.5, 1.0)] == [0, 5.5, 11]
    with pytest.raises(tm.OptionError, match=r"q is 1\.5"):
        fused(x, 1.5)
    q = library.asarray([-0.5, 0.5, 1.01], dtype=x.dtype)
    np.testing.assert_array_equal(np.asarray(fused(x, q)), [np.nan, 5.5, np.nan])
