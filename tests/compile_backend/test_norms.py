"""An RMS norm between products: where it folds into their epilogues, and where it must not."""

import pytest
import torch
from differential import outcome
from rehearsal import Rehearsed
from torch.nn import functional as F


def llamas(h, gain):
    return gain * (h.float() * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def gemmas(h, gain):
    return h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6) * (1 + gain)


def torchs(h, gain):
    return F.rms_norm(h, gain.shape, gain, 1e-6)


def with_no_gain(h, gain):
    return F.rms_norm(h, gain.shape, eps=1e-6)


def blocks(norm):
    def function(x, w, gain, bias):
        for _ in range(2):
            x = x + x.sin() @ w
            normed = norm(x, gain)
            x = x + (F.silu(F.linear(normed, w, bias)) * (normed @ w)) @ w.T
        return x

    return function


def arguments(dtype=torch.float64, rows=(2, 6), trained=()):
    torch.manual_seed(0)
    values = 5 * torch.randn(*rows, 16), torch.randn(16, 16) / 4, torch.randn(16), torch.randn(16)
    return [value.to(dtype).requires_grad_(number in trained) for number, value in enumerate(values)]


def folded(compiled):
    """How many regions finish a norm's scale, and store no normalised result."""
    return sum({"mean", "rsqrt"} <= ops for _, _, ops in compiled.regions["Forward"])


@pytest.mark.parametrize("norm", [gemmas, torchs, with_no_gain])
def test_it_folds_at_any_size(norm):
    compiled = Rehearsed(function := blocks(norm), dynamic=True)
    for args in (arguments(), arguments(rows=(5, 3))):
        torch.testing.assert_close(compiled(*args), function(*args), rtol=1e-11, atol=1e-11)
    assert (folded(compiled), compiled.graphs["Forward"]) == (2, 1)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_in_bfloat16_it_is_as_accurate_as_eager_torch(device):
    compiled, args = Rehearsed(function := blocks(llamas), device), arguments(torch.bfloat16, (4, 50))
    exact = function(*(arg.double() for arg in args))
    ours, eager = ((call(*args) - exact).abs() for call in (compiled, function))
    assert folded(compiled) == 2
    assert ours.max() <= 1.5 * eager.max()
    assert ours.norm() <= 1.1 * eager.norm()


@pytest.mark.parametrize(("trained", "count"), [((0,), 2), ((0, 1, 2, 3), 0)], ids=["frozen weights", "all"])
def test_gradients(trained, count):
    compiled, args = Rehearsed(function := blocks(torchs)), arguments(trained=trained)
    torch.testing.assert_close(outcome(compiled, args), outcome(function, args), rtol=1e-10, atol=1e-10)
    assert folded(compiled) == count


def test_float16_keeps_its_range():
    def function(x, w, gain):
        return llamas(x @ w, gain) @ w

    x, w, gain = torch.full((4, 16), 3e4).half(), torch.eye(16).half(), torch.full((16,), 8.0).half()
    assert (Rehearsed(function)(x, w, gain) == 8).all()


def scale_of(h):
    return torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda h, w: w.T @ (h * scale_of(h)).T,
        lambda h, w: (h * scale_of(h)).T @ h,
        lambda h, w: (n := h * scale_of(h)) @ w + n,
        lambda h, w: (n := h * scale_of(h)) * n @ w,
        lambda h, w: (n := h * scale_of(h)) * (n * w[0]) @ w,
        lambda h, w: torch.addmm(n := h * scale_of(h), n, w),
        lambda h, w: torch.addmm(w[0], h * scale_of(h), w, beta=2),
        lambda h, w: (h * scale_of(h)).reshape(-1, 32) @ w.repeat(2, 1),
        lambda h, w: (h * scale_of(h) + w[0]) @ w,
        lambda h, w: (h * scale_of(h)).long().double() @ w,
        lambda h, w: (h * torch.rsqrt((h * h).mean(0, keepdim=True) + 1e-6)) @ w,
        lambda h, w: (h * torch.rsqrt((h * h).mean(-1) + 1e-6)) @ w,
    ],
)
def test_what_only_looks_like_one(use):
    def function(x, w):
        return use(x @ w, w)

    args = arguments(rows=(16,))[:2]
    torch.testing.assert_close(Rehearsed(function)(*args), function(*args), rtol=1e-11, atol=1e-11)


def test_one_norm_straight_after_another():
    def function(x, w, gain, bias):
        return torchs(torchs(x @ w, gain) @ w, bias) @ w

    compiled, args = Rehearsed(function), arguments(rows=(9,))
    torch.testing.assert_close(compiled(*args), function(*args), rtol=1e-11, atol=1e-11)
    assert folded(compiled) == 2
