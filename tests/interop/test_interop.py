"""Arrays of each library, on the CPU."""

import numpy as np
import pytest
import torch
from harness import assert_exact, integers, python, wide

import tilemm as tm


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_torch_in_and_out(device, dtype):
    a, b = torch.tensor(integers(20, 16)).to(dtype), torch.tensor(integers(24, 16)).to(dtype)
    got = tm.matmul(a, b.T, device=device)
    assert got.is_contiguous()
    assert torch.equal(got, (a.double() @ b.double().T).to(dtype))


def test_writing_to_out_bumps_its_version():
    out = torch.empty(2, 2)
    assert tm.matmul(torch.ones(2, 2), torch.ones(2, 2), out=out) is out
    assert out._version > 0


def test_a_lazily_negated_tensor():
    negated, out = (torch.ones(2, 2, dtype=torch.complex64).mul(1j).conj().imag for _ in range(2))
    assert negated.is_neg()
    assert tm.matmul(negated, torch.ones(2, 2), out=out).tolist() == [[-2, -2], [-2, -2]]


def test_grad_mode_is_read_at_each_call():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        assert not tm.matmul(weight, weight).requires_grad
    assert tm.matmul(weight, weight).requires_grad


def test_big_endian_numpy_arrays():
    a, out = integers(5, 5, dtype=np.float32).astype(">f4"), np.empty((5, 5), ">f4")
    assert_exact(tm.matmul(a, a, out=out), wide(a) @ wide(a))


def test_no_framework_and_no_driver_is_imported_unasked():
    script = "import sys, numpy, tilemm; tilemm.matmul(numpy.ones(2), numpy.ones(2)); print(*sys.modules)"
    modules = set(python("-c", script).stdout.split())
    assert "tilemm" in modules
    assert not modules & {"torch", "cupy", "jax", "tensorflow", "cuda.bindings", "typer", "ml_dtypes"}
