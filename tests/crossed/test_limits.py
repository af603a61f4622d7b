"""Limits and combinations that are refused while the function is traced."""

import jax
import numpy as np
import pytest

import tilemm as tm
import tilemm.jax


@pytest.mark.parametrize("top", [tm.topk, tm.fuse(lambda x, k: jax.lax.top_k(x, 2049))])
def test_the_k_of_a_long_axis(top):
    export = tilemm.jax.export(jax.jit(lambda x: top(x, 2049)))
    assert export(jax.numpy.ones(4096)).out_avals[0].shape == (2049,)
    with pytest.raises(tm.ShapeError, match=r"k is 2049.* the limit is 2048"):
        export(jax.numpy.ones(4097))


def test_an_expert_that_is_a_mixture():
    def outer(x, w):
        return tm.mixture(lambda x, w: x @ w, x, tm.argmax(x, 1, keepdims=True), x[:, :1], w)

    with pytest.raises(tm.TraceError, match="cannot be a mixture"):
        tm.mixture(outer, np.ones((2, 3)), np.zeros((2, 1), int), np.ones((2, 1)), np.ones((2, 3, 3, 3)))


@pytest.mark.parametrize("function", [lambda z, labels: tm.softmax(z), lambda z, labels: tm.cross_entropy(z, labels)])
def test_complex_logits_are_refused_by_their_name(function):
    with pytest.raises(tm.DTypeError, match=" z is complex"):
        tm.fuse(function)(np.ones((2, 3), complex), np.zeros(2, int))
