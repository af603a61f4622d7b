"""NumPy code as it is written needs only the decorator."""

import numpy as np
import pytest
from corpus import NUMPY_CASES
from harness import assert_close

import tilemm as tm
from tilemm.tracing.pytree import leaves


def arguments(case, seed=0):
    rng = np.random.default_rng(seed)
    return [spec.make(rng) if hasattr(spec, "make") else spec for spec in case.arguments]


def check(fuse, case):
    got, expected = fuse(case.function)(*arguments(case)), case.function(*arguments(case))
    for found, wanted in zip(leaves(got), leaves(expected), strict=True):
        assert_close(found, np.asarray(wanted), 1e-12 if found.dtype == np.float64 else 1e-7)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NUMPY_CASES)
def test_it_gives_what_numpy_gives(name, device):
    check(tm.fuse(device=device), NUMPY_CASES[name])


@pytest.mark.parametrize("name", ["softmax_regression_step", "k_means_step", "cartesian_to_spherical"])
def test_in_the_emulator(name):
    check(tm.fuse(device="emulator"), NUMPY_CASES[name])


@pytest.mark.parametrize("name", NUMPY_CASES)
def test_in_float32_it_has_numpys_types(name):
    case = NUMPY_CASES[name]
    args = [x.astype(np.float32) if getattr(x, "dtype", None) == np.float64 else x for x in arguments(case, seed=1)]
    for found, wanted in zip(leaves(tm.fuse(case.function)(*args)), leaves(case.function(*args)), strict=True):
        assert found.dtype in (wanted.dtype, np.float32)  # NumPy's scalars and its integers widen nothing here
        assert_close(found, np.asarray(wanted, np.float64), 2e-4)
