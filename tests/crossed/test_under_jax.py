"""The features under JAX's vmap and exporter."""

import jax
import numpy as np
import pytest
from crossed.features import FEATURES, loss, takes_a_gradient

import tilemm as tm
import tilemm.jax


@pytest.mark.parametrize("name", FEATURES)
def test_a_stored_export_of_a_vmap(name):
    feature = FEATURES[name]
    numbers = range(len(feature.arguments))
    mapped = jax.vmap(tm.fuse(feature.function))
    with jax.enable_x64(True):
        args = feature.made(jax.numpy.asarray, (2,), numbers)
        wanted = [number for number in numbers if takes_a_gradient(args[number])]
        step = jax.jit(lambda *args: (mapped(*args), jax.grad(lambda *args: loss(mapped(*args)), wanted)(*args)))
        results, gradients = jax.export.deserialize(tilemm.jax.export(step)(*args).serialize()).call(*args)
    found = *results, *(np.asarray(gradient).conj() for gradient in gradients)
    for got, expected in zip(found, feature.expected(2, numbers), strict=True):
        np.testing.assert_allclose(got, expected.detach().resolve_conj().numpy(), rtol=1e-9, atol=1e-9, strict=True)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_vmap_refuses_the_axes_of_a_quantised_matrix(transform):
    weight = tm.quantize(jax.numpy.ones((4, 4, 4)), "int8").mT
    with pytest.raises(tm.ShapeError, match="last two axes"):
        jax.vmap(transform(lambda x, w: (x @ w).sum()), (None, 1))(jax.numpy.ones((2, 4)), weight)
