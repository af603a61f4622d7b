"""Losses on a product's softmax, in three products: their values, their gradients, and what they launch."""

import re

import numpy as np
import pytest
import torch
from differential import assert_as_plain, outcome
from harness import normal

import tilemm as tm
from tilemm.autodiff import saved_softmax
from tilemm.fusion import borrowing


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(saved_softmax, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(borrowing, "SMALLEST_BYTES", 1)


def entropy(logits, labels, **options):
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return losses.view(labels.shape) if losses.ndim else losses


def plain(h, w, bias, labels):
    return entropy(h @ w.T, labels)


def flattened_and_shifted(h, w, bias, labels):
    logits = (h @ w.T)[:, :-1]
    return entropy(logits.reshape(-1, logits.shape[-1]), labels[:, 1:].reshape(-1), reduction="sum")


def per_token(h, w, bias, labels):
    return entropy(h @ w.T + bias, labels, reduction="none")


def smoothed(h, w, bias, labels):
    return entropy(h @ w.T + bias, labels, label_smoothing=0.2)


def capped_with_z_loss(h, w, bias, labels):
    logits = 5 * torch.tanh((h @ w.T + bias) / 5)
    return entropy(logits, labels), 0.1 * torch.logsumexp(logits, -1).square().mean()


def log_probabilities(h, w, bias, labels):
    return torch.take_along_dim((h @ w.T / 0.7).log_softmax(-1), labels.clamp(min=0)[..., None], -1)


def with_masked_classes(h, w, bias, labels):
    return entropy((h @ w.T).masked_fill(bias > 1.5, -1e4), labels)


def no_labels(h, w, bias, labels):
    return torch.logsumexp(h @ w.T, -1)


LOSSES = [
    *(plain, flattened_and_shifted, per_token, smoothed),
    *(capped_with_z_loss, log_probabilities, with_masked_classes, no_labels),
]


def arguments(dtype=torch.float64, classes=150, spread=0.3, tokens=9, device="cpu"):
    floats = normal(2, tokens, 16, dtype=float), spread * normal(classes, 16, dtype=float), normal(classes, dtype=float)
    labels = torch.tensor(np.random.default_rng(0).integers(0, classes, (2, tokens)), device=device)
    labels[0, 2] = -100
    return *(torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for x in floats), labels


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("classes", "spread"), [(150, 0.3), (128, 0.3), (700, 90)])  # the last is a wrong guess
def test_values_and_gradients(loss, classes, spread):
    assert_as_plain(loss, *arguments(classes=classes, spread=spread), tolerance=1e-9)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_backward_pass_has_two_products(loss):
    forward, backward = tm.fuse(loss, device="emulator").explain(*arguments(torch.bfloat16)).split("Backward")
    assert "guessed wrongly" in forward
    assert backward.count("wgmma:") == 2


def test_the_backward_pass_works_in_the_gradients_own_memory():
    h, w = (torch.empty(rows, 2048, dtype=torch.bfloat16, requires_grad=True) for rows in (8192, 32000))
    plans = tm.fuse(plain).explain(h, w, 0, torch.zeros(8192, dtype=torch.int64), arch="sm_90a")
    assert int(re.search(r"Backward.* (\d+) bytes of workspace", plans)[1]) < h.nbytes / 100


def test_beyond_the_budget_the_product_is_computed_again(monkeypatch):
    monkeypatch.setenv("TILEMM_SAVE_MIB", "0")
    assert (
        tm.fuse(plain, device="emulator").explain(*arguments(torch.bfloat16)).split("Backward")[1].count("wgmma:") == 3
    )
    assert_as_plain(smoothed, *arguments(), tolerance=1e-9)
    monkeypatch.setenv("TILEMM_SAVE_MIB", "2 GiB")
    with pytest.raises(tm.OptionError, match="whole number of MiB"):
        tm.fuse(plain)(*arguments())


@pytest.mark.on("wgmma", "mma80")
@pytest.mark.parametrize(("loss", "spread"), [(smoothed, 0.3), (capped_with_z_loss, 0.3), (per_token, 90)])
def test_in_bfloat16(backend, loss, spread):
    args = arguments(torch.bfloat16, 333, spread, 70, "cuda" if backend.place == "gpu" else "cpu")
    exact = outcome(loss, [x.double() if x.is_floating_point() else x for x in args])
    got = outcome(tm.fuse(loss, **backend.options), args)
    for found, expected in zip([*got[0], *got[2]], [*exact[0], *exact[2]], strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=0.01, atol=0.008 * expected.abs().max().item())


def two_heads(h, w, bias, labels):
    return entropy(h @ w.T, labels), entropy((h * h) @ w.T + bias, labels)


def two_products_in_one_softmax(h, w, bias, labels):
    return entropy(h @ w.T + (h * h) @ (w * w).T, labels)


def with_a_product_that_the_batch_shares(h, w, bias, labels):
    return entropy(h @ w.T + h[0] @ (w * w).T, labels)


@pytest.mark.parametrize("loss", [two_heads, two_products_in_one_softmax, with_a_product_that_the_batch_shares])
@pytest.mark.parametrize("spread", [0.3, 90])
def test_logits_from_several_products(loss, spread):
    assert_as_plain(loss, *arguments(spread=spread), tolerance=1e-9)


def test_only_some_results_have_a_gradient():
    for used in (0, 1):
        gradients = [
            torch.autograd.grad(f(*(args := arguments()))[used], args[:3])
            for f in (tm.fuse(capped_with_z_loss), capped_with_z_loss)
        ]
        torch.testing.assert_close(*gradients)


def test_a_sum_over_many_tokens_is_exact():
    h, w = torch.ones(65536, 1, dtype=torch.bfloat16), torch.zeros(128, 1, dtype=torch.bfloat16, requires_grad=True)
    tm.fuse(lambda h, w, y: entropy(h @ w.T, y, reduction="sum"))(
        h, w, torch.zeros(65536, dtype=torch.int64)
    ).backward()
    assert (w.grad[1:] == 512).all()


def test_a_confident_token_keeps_its_small_gradient():
    h = torch.tensor([[12.0]], dtype=torch.bfloat16, requires_grad=True)
    w, labels = torch.tensor([[0.0], [1.0]], dtype=torch.bfloat16), torch.tensor([1])
    tm.fuse(lambda h, w, y: entropy(h @ w.T, y))(h, w, labels).backward()
    assert h.grad.item() == pytest.approx(-np.exp(-12), rel=0.03)
