"""Symmetric products, of which a kernel computes one triangle."""

import numpy as np
import pytest
from harness import blank, integers, plan_of

import tilemm as tm
from tilemm.fusion.rewrites import complex_products
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.problem import SplitK
from tilemm.plan.sm90.schedules import Multicast, Schedule


def is_triangular(function, *args, **options):
    return "one triangle" in str(plan_of(function, args, **options))


def lopsided(x, c, v):
    """Nothing in its epilogue is symmetric."""
    return 2 * (x @ x.mT) + c - v + tm.maximum(v[:, None], 0)


def arguments(rows, depth, dtype, batch=()):
    return integers(*batch, rows, depth, dtype=dtype), integers(rows, rows, dtype="f4"), integers(rows, dtype="f4")


def exact(x, *others):
    return tm.fuse(lopsided)(x.astype("f8"), *others)


SCHEDULES = {
    "wide": Schedule(Tiling(128, 256, 2), multicast=Multicast.B, triangular=True),
    "small": Schedule(Tiling(64, 64, 1), triangular=True),
    "ping-pong": Schedule(Tiling(128, 128, 2, True), multicast=Multicast.A, triangular=True),
    "split": Schedule(Tiling(64, 128, 1), split_k=SplitK(2, in_cluster=True), triangular=True),
}


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_element_runs_its_own_epilogue_once(backend, name):
    """In place, so that an element which ran it twice would show."""
    if backend.place != "gpu" and name in ("wide", "ping-pong"):
        pytest.skip("the emulator takes only a sample")
    backend.force(SCHEDULES[name])
    for rows in (136, 200, 328, 1000, 1288)[: 5 if backend.place == "gpu" else 2]:
        x, c, v = arguments(rows, 72, "f2")
        expected = exact(x, c, v)
        backend.fuse(lopsided)(x, c, v, out=c)
        np.testing.assert_array_equal(c, expected)


@pytest.mark.on("register", "mma80")
def test_lower_rungs_and_batches(backend):
    args = arguments(1100 if backend.place == "gpu" else 130, 128, "f8" if backend.kernel == "mma" else "f4", (2,))
    assert is_triangular(lopsided, *arguments(1100, 128, args[0].dtype, (2,)), kernel=backend.kernel)
    np.testing.assert_array_equal(backend.fuse(lopsided)(*args), exact(*args))


COMPLEX = {
    "hermitian": lambda z: z @ z.conj().T + z[:, :1],
    "symmetric": lambda z: z @ z.T + z[:, :1],
    "gram": lambda z: z.conj().T @ z,
}


@pytest.mark.on("register", "gpu-wgmma")
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_forms(backend, name, monkeypatch):
    if backend.place != "gpu" and name != "hermitian":
        pytest.skip("the emulator takes only a sample")
    monkeypatch.setattr(complex_products, "WORTH_A_TRIANGLE", 64)
    parts = integers(2, *((1600, 1536) if backend.place == "gpu" else (130, 66)), dtype="f4")
    z, precision = (parts[0] + 1j * parts[1]).astype("c8"), "split" if backend.kernel == "wgmma" else "ieee"
    np.testing.assert_array_equal(backend.fuse(COMPLEX[name], precision=precision)(z), COMPLEX[name](z.astype("c16")))


@pytest.mark.parametrize("dtype", [tm.bfloat16, "f4", "f8", "c8", "c16", "i1"], ids=str)
def test_which_products_are_triangular(dtype):
    x = blank(8192, 4096, dtype=dtype)
    assert is_triangular(lambda x: x @ x.T, x)
    assert is_triangular(lambda x: x.T @ x, x)
    assert not is_triangular(lambda x, y: x @ y.T, x, x)
    assert not is_triangular(lambda x: x[:4096] @ x[4096:].T, x)
    assert not is_triangular(lambda x: (x @ x.T)[1:, :-1], x)
    assert not is_triangular(lambda x: (x @ x.T).sum(0), x)
    if np.dtype(dtype).kind == "c":
        assert all(is_triangular(function, x) for function in COMPLEX.values())
