"""The ready-made functions work alone on each library's arrays, under its compiler, and inside a fused function."""

import pickle

import jax
import numpy as np
import pytest
import torch
from differential import compiled
from harness import normal

import tilemm as tm

CALLS = {
    "einsum": lambda x, v, i, **options: tm.einsum("ij,j,kj->ik", x, v, x, **options),
    "concatenate": lambda x, v, i, **options: tm.concatenate([x, v[None]], 0, **options),
    "stack": lambda x, v, i, **options: tm.stack((x[0], v), axis=-1, **options),
    "take_along_axis": lambda x, v, i, **options: tm.take_along_axis(x, i[:, None], 1, **options),
    "var": lambda x, v, i, **options: tm.var(x, (0, 1), ddof=1, **options),
    "std": lambda x, v, i, **options: tm.std(x, axis=0, keepdims=True, **options),
    "rms_norm": lambda x, v, i, **options: tm.rms_norm(x, v, **options),
    "layer_norm": lambda x, v, i, **options: tm.layer_norm(x, v, v, eps=0.1, **options),
    "dropout": lambda x, v, i, **options: tm.dropout(x, 0.25, key=i, **options),
    "cross_entropy": lambda x, v, i, **options: tm.cross_entropy(x, i, label_smoothing=0.1, **options),
}
ARGS = normal(3, 4, dtype=np.float32), normal(4, dtype=np.float32), np.int32([3, 0, 1])
each_call = pytest.mark.parametrize("name", CALLS)


def in_torch(call):
    """The result, and the gradient of its squares."""
    x, *rest = map(torch.tensor, ARGS)
    result = call(x.requires_grad_(), *rest)
    return result.detach().numpy(), torch.autograd.grad(result.square().sum(), x)[0].numpy()


def assert_as_in_torch(name, result, gradient):
    for found, wanted in zip((result, gradient), in_torch(CALLS[name]), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, strict=True)


@each_call
def test_alone_inside_and_with_options(name):
    call = CALLS[name]
    expected, out = call(*ARGS), np.full_like(call(*ARGS), np.nan)
    assert call(*ARGS, out=out) is out
    for found in (out, tm.fuse(call)(*ARGS), in_torch(call)[0]):
        np.testing.assert_array_equal(found, expected, strict=True)
    for found in (call(*ARGS, out_dtype="float16"), tm.fuse(lambda *args: call(*args, out_dtype="float16"))(*ARGS)):
        np.testing.assert_array_equal(found, expected.astype(np.float16), strict=True)
    assert pickle.loads(pickle.dumps(getattr(tm, name))) is getattr(tm, name)


@each_call
def test_under_torch_compile(name):
    assert_as_in_torch(name, *in_torch(compiled(CALLS[name])))


@each_call
def test_under_jit_and_grad(name):
    call, args = CALLS[name], list(map(jax.numpy.asarray, ARGS))
    assert_as_in_torch(name, jax.jit(call)(*args), jax.jit(jax.grad(lambda *args: (call(*args) ** 2).sum()))(*args))


@each_call
def test_under_tf_function(name):
    tf = pytest.importorskip("tensorflow")

    @tf.function
    def both(x, v, i):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = CALLS[name](x, v, i)
            squares = tf.reduce_sum(result**2)
        return result, tape.gradient(squares, x)

    assert_as_in_torch(name, *both(*map(tf.constant, ARGS)))
