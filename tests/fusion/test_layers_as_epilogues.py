"""Sums of products, norms and rotary embeddings: their values on every backend, and the launches that they need."""

import numpy as np
import pytest
import torch
from differential import assert_as_plain
from harness import assert_close, assert_exact, blank, families, integers, normal, plan_of, wide

import tilemm as tm
from tilemm.kernels.sm90.tiling import Store


def lora(x, w, down, up, scale):
    return x @ w.T + 1 + (x @ down.T) @ up.T * scale


def four_terms(x, w, down, up, scale):
    return x[:, :8] @ w.T[:8] - x[:, 8:] @ w.T[8:] + x @ w.T + x[:, :4] @ up.T[:4]


@pytest.mark.parametrize("function", [lora, four_terms])
@pytest.mark.parametrize("invariant", [False, True])  # which joins them at any size
def test_a_sum_of_products(backend, function, invariant):
    arrays = integers(150, 72), integers(136, 72), integers(8, 72), integers(136, 8)
    got = backend.run(function, *arrays, -0.5, dtype=tm.float32, batch_invariant=invariant)
    assert_exact(got, function(*map(wide, arrays), -0.5))


def test_a_sum_of_products_has_one_accumulator():
    arrays = blank(4096, 512), blank(1024, 512), blank(16, 512), blank(1024, 16)
    for function, launches in ((lora, 2), (four_terms, 1)):
        plan = plan_of(function, (*arrays, 2.0))
        assert sum(launch.kernel.config.family == "wgmma" for launch in plan.launches) == launches
        assert plan.launches[-1].kernel.epilogue.products == 1


def test_the_gradients_that_several_products_send_to_one_input_are_one_sum():
    x, *weights = (torch.empty(1024, 1024, dtype=torch.bfloat16) for _ in range(4))
    fused = tm.fuse(lambda x, q, k, v: (x @ q.T, x @ k.T, x @ v.T), device="emulator")
    backward = fused.explain(x.requires_grad_(), *weights).split("Backward")[1]
    assert backward.startswith(": 1 launch ") and backward.count(" plus ") == 2


def rms_norm(x, gain):
    normed = x * ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5
    return (normed.to(x.dtype) if isinstance(x, torch.Tensor) else normed.astype(x.dtype)) * gain


def block(y, w, x, gain, up, down):
    h = x + y @ w
    z = rms_norm(h, gain) @ up
    return h + (z * z) @ down


def cosines(a, b):
    a, b = ((x / (x * x).sum(-1, keepdims=True) ** 0.5).astype(x.dtype) for x in (a, b))
    return a @ b.T


def test_a_norm_between_products_needs_no_pass():
    square = blank(2048, 2048)
    assert families(block, *[square] * 3, blank(2048), square, square) == ["wgmma", "finish", "wgmma", "wgmma"]


def test_a_layer_norm_has_its_statistics_from_the_product_before():
    found = families(lambda y, w, up: tm.layer_norm(y @ w) @ up, *[blank(2048, 2048)] * 3)
    assert found == ["wgmma", "finish", "pointwise", "wgmma"]


@pytest.mark.parametrize("axis", [-1, 1, 0, (1, 2), None], ids=str)
def test_a_variance_in_one_pass_does_not_cancel(backend, axis):
    a, b = integers(3, 70, 24), integers(24, 141)

    def function(a, b):
        return np.var((a @ b).astype(np.float32 if a.dtype == np.float16 else float) + 30000, axis)

    np.testing.assert_allclose(
        backend.run(function, a, b), function(wide(a), wide(b)), rtol=5e-3 if axis == 0 else 2e-4
    )


def test_a_variance_is_zero_for_equal_values_and_nan_for_an_infinite_one(backend):
    x = np.full((4, 300), 0.1, np.float32)
    x[1], x[2, 299], x[3, 7] = 3e38, np.inf, np.nan
    assert_exact(backend.run(lambda x: tm.var(x, -1), x), np.array([0, 0, np.nan, np.nan]))


def test_the_gradient_of_a_norm_between_products_needs_no_pass():
    args = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(2048, 2048)] * 3]
    args += [torch.empty(2048, dtype=torch.bfloat16, requires_grad=True), args[0], args[0]]
    assert "pointwise" not in tm.fuse(block, device="emulator").explain(*args)


def test_normalised_operands_need_no_copy():
    assert plan_of(cosines, (blank(2048, 512, dtype=tm.float16),) * 2).workspace_bytes < 2048 * 512


def test_the_gradients_of_a_moved_scale():
    shapes = (2, 5, 6), (6, 8), (2, 5, 8), (8,), (8, 12), (12, 8)
    args = [torch.tensor(normal(*shape, dtype=float, seed=i), requires_grad=True) for i, shape in enumerate(shapes)]
    assert_as_plain(block, *args)


@pytest.mark.parametrize(("dtype", "size"), [(tm.float16, 8000), (tm.bfloat16, 1e17), (tm.bfloat16, 1e-25)])
def test_a_norm_keeps_its_range(backend, dtype, size):
    backend.needs(dtype)
    x, gain, w = (size * normal(20, 64, dtype=float)).astype(dtype), np.full(64, 16, dtype), normal(64, 24, dtype=dtype)

    def function(x, gain, w):
        return rms_norm(x, gain) @ w

    assert_close(backend.run(function, x, gain, w, dtype=tm.float32), function(wide(x), wide(gain), wide(w)), 0.02)


def by_halves(x, w, cos, sin):
    z = (x @ w.T).reshape(x.shape[0], -1, 128)
    turned = np.concatenate([-z[..., 64:], z[..., :64]], -1)
    return (z * cos[:, None] + turned * sin[:, None]).transpose(1, 0, 2)


def by_neighbours(x, w, cos, sin):
    z = (x @ w.T).reshape(x.shape[0], -1, 64, 2)
    even, odd, cos, sin = z[..., 0], z[..., 1], cos[:, None, :64], sin[:, None, :64]
    return np.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape[0], -1)


def by_swapped_neighbours(x, w, cos, sin):
    z = (x @ w.T).reshape(x.shape[0], -1, 128)
    return z * cos[:, None] + np.stack([-z[..., 1::2], z[..., ::2]], -1).reshape(z.shape) * sin[:, None]


each_rotation = pytest.mark.parametrize("function", [by_halves, by_neighbours, by_swapped_neighbours])


@each_rotation
def test_rotary_embeddings(backend, function):
    arrays = integers(140, 24), integers(384, 24), integers(140, 128), integers(140, 128, seed=1)
    assert_exact(backend.run(function, *arrays), function(*map(wide, arrays)))


@each_rotation
def test_a_rotary_embedding_is_an_epilogue(function):
    (launch,) = plan_of(function, (blank(4096, 512), blank(2048, 512), blank(4096, 128), blank(4096, 128))).launches
    assert launch.kernel.config.store is Store.TMA
