"""torch code as models are written needs only the decorator."""

import numpy as np
import pytest
import torch
from corpus import TORCH_CASES
from corpus.cases import Indices, Labels, Mask
from differential import outcome

import tilemm as tm
from tilemm.tracing.pytree import leaves

EVERY_CASE = pytest.mark.parametrize("name", TORCH_CASES)
IN_FLOAT32 = {"float", "float32", "arange", "zeros", "hardsigmoid"}  # with one of these, torch may compute in float32


def arguments(name, dtype, device="cpu", seed=0, batch=None):
    """`batch` is a size, and another to take its place along the first axis."""
    rng, made = np.random.default_rng(seed), []
    for spec in TORCH_CASES[name].arguments:
        if isinstance(spec, int | float):
            made.append(spec)
            continue
        values = spec.make(rng)
        if batch and values.shape[:1] == batch[:1]:
            values = np.concatenate([values, spec.make(rng), spec.make(rng)])[: batch[1]]
        is_float = not isinstance(spec, Indices | Labels | Mask)
        tensor = torch.tensor(values, dtype=dtype if is_float else None, device=device)
        made.append(tensor.requires_grad_(is_float and spec.gradient))
    return made


def assert_like_eager(fused, function, args):
    tolerance = 1e-9 if IN_FLOAT32.isdisjoint(function.__code__.co_names) else 2e-5
    torch.testing.assert_close(outcome(fused, args), outcome(function, args), rtol=tolerance, atol=tolerance)


@EVERY_CASE
def test_values_changed_arguments_and_gradients_and_then_with_other_sizes(name):
    function = TORCH_CASES[name].function
    fused, args = tm.fuse(function), arguments(name, torch.float64)
    assert_like_eager(fused, function, args)
    rows = len(args[0])
    args = [arg * 0.75 if type(arg) is float else arg for arg in arguments(name, torch.float64, batch=(rows, 2 * rows))]
    try:
        outcome(function, args)
    except (RuntimeError, ValueError):  # that size is not a batch's
        args = arguments(name, torch.float64, seed=1)
    assert_like_eager(fused, function, args)


def error(got, exact):
    return float((got.double() - exact.double()).norm() / exact.double().norm().clamp(min=1e-3))


@EVERY_CASE
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_is_as_accurate_as_in_eager_torch(name, device):
    function, args = TORCH_CASES[name].function, arguments(name, torch.bfloat16, device)
    widened = [arg.double() if getattr(arg, "dtype", None) is torch.bfloat16 else arg for arg in args]
    found = (leaves(outcome(*call)) for call in ((tm.fuse(function), args), (function, args), (function, widened)))
    for got, eager, exact in zip(*found, strict=True):
        got, eager, exact = got.detach(), eager.detach(), exact.detach()
        assert got.shape == eager.shape
        assert got.dtype in (eager.dtype, torch.float32)  # which a sum gives
        assert error(got, exact) <= 3 * error(eager, exact) + 2**-6


@EVERY_CASE
@pytest.mark.gpu
def test_on_cuda_tensors(name):
    function = TORCH_CASES[name].function
    assert_like_eager(tm.fuse(function), function, arguments(name, torch.float64, "cuda"))
