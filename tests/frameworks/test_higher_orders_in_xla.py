"""Derivatives of derivatives, and forward mode, in JAX and TensorFlow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import normal

import tilemm as tm

ARGS = [normal(*shape, dtype=np.float32) for shape in ((4, 3), (5, 3), (5,))]


def layer(x, w, b):
    z = x @ w.T + b
    return jnp.tanh(z), z.argmax(-1)


def scalar(f):
    return lambda *args: (f(*args)[0] ** 2).sum()


def sharded(f):
    spec = jax.sharding.PartitionSpec
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
    return jax.shard_map(f, mesh=mesh, in_specs=(spec("rows"), spec(), spec()), out_specs=spec("rows"))


def scanned(f):
    return lambda x, w, b: jax.lax.scan(lambda x, _: (jax.checkpoint(f)(x, w, b)[0][:, :3], None), x, length=2)


TRANSFORMS = {
    "hessian": lambda f, *args: jax.hessian(scalar(f), 1)(*args),
    "third order": lambda f, x, w, b: jax.grad(jax.grad(jax.grad(lambda s: scalar(f)(x, w, b * s))))(0.5),
    "reverse of forward": lambda f, *args: jax.jacrev(jax.jacfwd(scalar(jax.vmap(f, (0, None, None))), 2))(*args),
    "shard_map": lambda f, *args: jax.jvp(jax.grad(scalar(sharded(f)), 1), args, args),
    "scan": lambda f, *args: jax.jvp(jax.grad(scalar(scanned(f)), 1), args, args),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_jax(name):
    got, expected = (jax.jit(TRANSFORMS[name], static_argnums=0)(f, *ARGS) for f in (tm.fuse(layer), layer))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), got, expected)


def test_complex_tangents_in_eager_jax():
    def function(z):
        return jnp.abs(z @ z.conj().T) * z[0, 0]

    z = jnp.asarray(ARGS[0] + 1j * ARGS[0][::-1])
    got, expected = (jax.jvp(f, (z,), (z * (1 - 2j),)) for f in (tm.fuse(function), function))
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_a_first_gradient_in_jax_is_still_two_calls():
    step = jax.jit(jax.value_and_grad(scalar(tm.fuse(layer)), (0, 1, 2)))
    assert step.lower(*ARGS).as_text().count("custom_call @tilemm") == 2


@pytest.mark.parametrize("way", ["eager", "unknown sizes", "saved"])
def test_nested_tapes_in_tensorflow(way, tmp_path):
    tf = pytest.importorskip("tensorflow")
    args = [*map(tf.constant, ARGS)]

    def derivative(function, order):
        def run(*args):
            with tf.GradientTape() as tape:
                tape.watch(args)
                total = tf.add_n([tf.reduce_sum(tf.sin(one)) for one in tf.nest.flatten(inner(*args))])
            return tape.gradient(total, args)

        inner = function if order == 1 else derivative(function, order - 1)
        return run

    order = 3 if way == "eager" else 2
    ours = derivative(tm.fuse(lambda x, w, b: tm.tanh(x @ w.T + b)), order)
    if way != "eager":
        module = tf.Module()
        specs = [tf.TensorSpec(shape) for shape in ((None, 3), (5, 3), (5,))]
        ours = module.step = tf.function(ours, input_signature=specs)
    if way == "saved":
        tf.saved_model.save(module, tmp_path)
        ours = tf.saved_model.load(tmp_path).step
    expected = derivative(lambda x, w, b: tf.tanh(tf.matmul(x, w, transpose_b=True) + b), order)(*args)
    for got, exact in zip(ours(*args), expected, strict=True):
        np.testing.assert_allclose(got, exact, rtol=1e-3, atol=1e-4)
