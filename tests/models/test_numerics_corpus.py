"""Scientific code as it is written needs only the decorator, unless it factorises or loops until a value says so."""

import os

import jax
import numpy as np
import pytest
import torch
from corpus import numerics_in_jax, numerics_in_numpy, numerics_in_torch
from differential import assert_as_plain

import tilemm as tm
from tilemm.tracing.pytree import leaves

IN_NUMPY, IN_JAX = numerics_in_numpy.written_in(np), numerics_in_numpy.written_in(jax.numpy) | numerics_in_jax.CASES
# XLA is slow to compile, so the others run only with TILEMM_TEST_EVERYTHING=1.
SOME_IN_JAX = "filtered_twice", "edges_and_drawdown", "jacobi_iteration", "power_iteration_until_it_settles"
REFUSED = {"ridge_by_a_solve", "gaussian_process_likelihood", "power_iteration_until_it_settles"}


def arguments(case, convert):
    rng = np.random.default_rng(0)
    return [convert(spec.make(rng)) if hasattr(spec, "make") else spec for spec in case.arguments]


def check(name, compare, function, args):
    if name in REFUSED:
        with pytest.raises(tm.TraceError, match="is not supported in a fused function"):
            tm.fuse(function)(*args)
    else:
        compare(function, args)


def compare_values(function, args, reference=None):
    for found, wanted in zip(leaves(tm.fuse(function)(*args)), leaves((reference or function)(*args)), strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("name", IN_NUMPY)
def test_in_numpy(name):
    check(name, compare_values, IN_NUMPY[name].function, arguments(IN_NUMPY[name], np.asarray))


@pytest.mark.parametrize("name", IN_JAX if os.environ.get("TILEMM_TEST_EVERYTHING") else SOME_IN_JAX)
def test_in_jax(name):
    def reference(*args):
        """NumPy's where it can be, since XLA is slow to compile."""
        if name in IN_NUMPY:
            return IN_NUMPY[name].function(*arguments(IN_NUMPY[name], np.asarray))
        return jax.jit(IN_JAX[name].function)(*args)

    with jax.enable_x64():
        args = arguments(IN_JAX[name], jax.numpy.asarray)
        check(name, lambda function, args: compare_values(function, args, reference), IN_JAX[name].function, args)


@pytest.mark.parametrize("name", numerics_in_torch.CASES)
def test_in_torch_with_gradients(name):
    case = numerics_in_torch.CASES[name]
    args = arguments(case, lambda x: torch.tensor(x, requires_grad=x.dtype.kind == "f"))
    check(name, lambda function, args: assert_as_plain(function, *args, tolerance=1e-9), case.function, args)
