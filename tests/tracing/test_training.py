"""Dropout, cross-entropy, variances and norms, against torch's."""

import math

import jax
import numpy as np
import pytest
import torch
from differential import compiled, outcome, tensor
from harness import assert_close, assert_exact, normal, wide
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tilemm as tm
from tilemm.tracing import training


def leaf(*shape, seed=0):
    return torch.tensor(normal(*shape, dtype=np.float64, seed=seed), requires_grad=True)


def assert_alike(ours, theirs, *args, tolerance=1e-12):
    """In results and gradients."""
    got, expected = outcome(ours, args), outcome(theirs, args)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


# ---- Variances and norms


@pytest.mark.parametrize("axis", [None, -1, (0, 2)], ids=str)
@pytest.mark.parametrize("name", ["var", "std"])
def test_variances(name, axis):
    for ddof, keepdims in ((0, False), (1, True), (1.5, False)):
        assert_alike(
            lambda x: getattr(tm, name)(x, axis, keepdims, ddof),  # noqa: B023
            lambda x: getattr(torch, name)(x, axis, keepdim=keepdims, correction=ddof),  # noqa: B023
            leaf(3, 2, 5),
        )


def test_the_deviation_of_equal_values_has_no_slope():
    assert_alike(lambda x: tm.std(x, 1), lambda x: x.std(1, correction=0), tensor([[2.0, 2.0], [1, 3]], grad=True))


def test_too_few_values_give_what_numpy_gives():
    assert_exact(tm.var(np.float32([[1, 3], [2, 2]]), 1, ddof=3), [np.inf, np.nan])


@pytest.mark.on("cpu", "naive")
def test_a_large_mean_does_not_cancel(backend):
    x = normal(3, 200, dtype=np.float32) + np.float32(1e4)
    spread, normalised = backend.fuse(lambda x: (tm.var(x, 1), tm.layer_norm(x)))(x)
    assert_close(spread, wide(x).var(1), 1e-5)
    assert_close(normalised, (wide(x) - wide(x).mean(1, keepdims=True)) / wide(x).std(1, keepdims=True), 5e-3)


def test_norms():
    x, weight, bias = leaf(2, 3, 8), leaf(8), leaf(8, seed=1)
    assert_alike(tm.rms_norm, lambda x, w: F.rms_norm(x, (8,), w, 1e-6), x, weight)
    assert_alike(lambda x: tm.rms_norm(x, eps=0.5), lambda x: F.rms_norm(x, (8,), eps=0.5), x)
    assert_alike(tm.layer_norm, lambda x, w, b: F.layer_norm(x, (8,), w, b), x, weight, bias)
    assert_alike(lambda x, b: tm.layer_norm(x, bias=b), lambda x, b: F.layer_norm(x, (8,)) + b, x, bias)


@pytest.mark.on("cpu", "naive")
def test_a_norm_keeps_the_type_and_rounds_once(backend):
    x, weight = normal(4, 64) * np.float16(3000), normal(64, dtype=np.float32)  # the squares are beyond float16
    exact = wide(x) / np.sqrt(np.mean(wide(x) ** 2, 1, keepdims=True)) * weight
    short, unrounded = backend.fuse(lambda x, w: (y := tm.rms_norm(x, w), y.astype(tm.float32)))(x, weight)
    assert short.dtype == np.float16
    assert_close(unrounded, exact, 1e-6)
    assert_exact(short, unrounded)


# ---- Cross-entropy

LABELS = torch.tensor([[1, -100, 4], [0, 0, 3]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"label_smoothing": 1.0}], ids=str)
@pytest.mark.parametrize("labels", [LABELS, LABELS * 0 - 100], ids=["some", "all ignored"])
def test_cross_entropy(labels, reduction, options):
    options = {"reduction": reduction, **options}
    assert_alike(
        tm.fuse(lambda h, w, labels: tm.cross_entropy(h @ w.T, labels, **options)),
        lambda h, w, labels: F.cross_entropy((h @ w.T).movedim(-1, 1), labels, **options),
        *(leaf(2, 3, 4), leaf(5, 4), labels),
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_weights_for_the_classes_and_another_ignored_label(smoothing):
    options = {"ignore_index": 0, "label_smoothing": smoothing}
    assert_alike(
        tm.fuse(lambda z, labels, weight: training.cross_entropy(z, labels, weight=weight, **options)),
        lambda z, labels, weight: F.cross_entropy(z, labels, weight, **options),
        *(leaf(4, 5), torch.tensor([1, 0, 4, 4]), leaf(5).detach().abs()),
    )


def test_an_ignored_row_may_hold_anything():
    z = tensor([[1.0, 2.0], [math.nan, -math.inf]])
    assert tm.cross_entropy(z, torch.tensor([0, -100])) == F.cross_entropy(z[:1], torch.tensor([0]))


@pytest.mark.on("cpu", "naive")
def test_large_logits_masked_logits_and_labels_out_of_range(backend):
    z = np.float32([[3e8] * 4, [0, 0, -np.inf, -np.inf], [0] * 4, [0, 0, -np.inf, 0], [0] * 4])
    got = backend.fuse(lambda z, labels: tm.cross_entropy(z, labels, reduction="none"))(z, np.array([1, 0, 4, 2, -5]))
    np.testing.assert_allclose(got, [math.log(4), math.log(2), np.nan, np.inf, np.nan], rtol=1e-6)


def test_narrow_labels_are_not_mistaken_for_the_ignored_one():
    z = np.zeros((2, 200))
    assert_close(tm.cross_entropy(z, np.uint8([156, 0]), reduction="none"), np.log([200, 200]), 1e-12)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_each_token_has_its_own_upstream_gradient(device):
    """Under a loss scale that float16 cannot hold, and whose gradients it would lose without."""
    h, w, labels = leaf(4, 16).detach() / 1024, leaf(40, 16).detach() / 1024, torch.tensor([3, 0, 39, 7])
    ours = tm.fuse(lambda h, w, labels: tm.cross_entropy(h @ w.T, labels, reduction="none"), device=device)
    for upstream in (tensor([0, 3, 0.5, -1024]), tensor([65536 / 4] * 4)):
        short = [x.half().requires_grad_() for x in (h, w)]
        exact = [x.detach().double().requires_grad_() for x in short]
        got = torch.autograd.grad(ours(*short, labels), short, upstream.float())
        expected = torch.autograd.grad(
            F.cross_entropy(exact[0] @ exact[1].T, labels, reduction="none"), exact, upstream
        )
        for found, wanted in zip(got, expected, strict=True):
            assert_close(found.numpy(), wanted.numpy(), 4e-3)


def test_a_weights_gradient_over_many_chunks():
    h, w = torch.ones(65536, 1, dtype=torch.bfloat16), torch.zeros(2048, 1, dtype=torch.bfloat16, requires_grad=True)
    loss = tm.fuse(lambda h, w, labels: tm.cross_entropy(h @ w.T, labels, reduction="sum"))
    loss(h, w, torch.zeros(65536, dtype=torch.int64)).backward()
    assert (w.grad[1:] == 32).all()


@pytest.mark.parametrize(
    ("labels", "options", "error", "message"),
    [
        (np.zeros(3, int), {}, tm.ShapeError, "one label for each row"),
        (np.zeros((2, 3)), {}, tm.DTypeError, "must be integers.*log_softmax"),
        (np.zeros(2, int), {"reduction": "all"}, tm.OptionError, "'mean', 'sum' or 'none'"),
        (np.zeros(2, int), {"label_smoothing": 2}, tm.OptionError, "from 0 to 1"),
        (np.zeros(2, int), {"weight": 2}, tm.OptionError, "no option 'weight'"),
    ],
)
def test_cross_entropy_refuses(labels, options, error, message):
    with pytest.raises(error, match=message):
        tm.cross_entropy(np.zeros((2, 3)), labels, **options)


# ---- Dropout

ONES = np.ones((300, 400), np.float32)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_the_mask_is_fair_and_has_no_pattern(p):
    kept = [tm.dropout(ONES, p, key) for key in (0, 1)]
    assert set(np.unique(kept[0])) == {0, np.float32(1 / (1 - p))}
    first, second = (((one > 0) - (1 - p)) / math.sqrt(p * (1 - p)) for one in kept)
    pairs = (
        first,
        first * second,
        first[1:] * first[:-1],
        first[:, 1:] * first[:, :-1],
        first[1:, :-1] * second[:-1, 1:],
    )
    assert max(abs(one.mean()) for one in pairs) < 4 / math.sqrt(ONES.size)


def test_no_distance_correlates_the_mask():
    mask = tm.dropout(np.ones(1 << 20, np.float32), 0.5, key=3) - 1
    correlations = np.fft.irfft(abs(np.fft.rfft(mask)) ** 2)[1:] / mask.size
    assert abs(correlations).max() < 6 / math.sqrt(mask.size)


@pytest.mark.on("naive", "mma80", "wgmma")
def test_the_mask_depends_on_the_key_and_the_position_alone(backend):
    x, identity = np.ones((70, 48), np.float16), np.eye(48, dtype=np.float16)
    got = backend.fuse(lambda x, w, key: tm.dropout(x @ w, 0.5, key))(x, identity, 7)
    assert_exact(got.ravel(), tm.dropout(x.ravel(), 0.5, np.array([7])))


def test_the_ends_of_p():
    x = np.float32([1, np.nan])
    assert_exact(tm.dropout(x, 0, key=1), x)
    assert_exact(tm.dropout(x, 1.0, key=1), [0, np.nan])


def dropped(x, identity):
    return tm.dropout(x @ identity, 0.5)


@pytest.mark.parametrize("way", ["plain", "checkpointed", "checkpointed inside", "compiled"])
def test_torch_draws_anew_and_the_backward_pass_sees_the_same_mask(way):
    fused = tm.fuse(dropped)
    call = {
        "plain": lambda: fused,
        "checkpointed": lambda: lambda *args: checkpoint(fused, *args, use_reentrant=False),
        "checkpointed inside": lambda: tm.fuse(lambda *args: checkpoint(dropped, *args, use_reentrant=False)),
        "compiled": lambda: compiled(fused),
    }[way]()
    results = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        x = torch.ones(16, 16, requires_grad=True)
        results.append(call(x, torch.eye(16)))
        assert torch.equal(torch.autograd.grad(results[-1].sum(), x)[0], results[-1])
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_two_dropouts_in_one_function_differ():
    first, second = tm.fuse(lambda x: (tm.dropout(x, 0.5), tm.dropout(x, 0.5)))(torch.ones(200))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_jaxs_keys(make_key):
    x, call = jax.numpy.ones(200), jax.jit(lambda x, key: tm.dropout(x, 0.5, key))
    first, second = (call(x, key) for key in jax.random.split(make_key(0)))
    assert (first != second).any()
    assert (jax.grad(lambda x: call(x, make_key(3)).sum())(x) == tm.dropout(x, 0.5, make_key(3))).all()


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((ONES, 0.5), tm.TraceError, "Pass key="),
        ((ONES, 1.5, 0), tm.OptionError, "from 0 to 1"),
        ((ONES, 0.5, 0.5), tm.DTypeError, "Give an int"),
        ((ONES, 0.5, np.zeros(9, int)), tm.DTypeError, "1 to 4"),
        ((ONES.astype(int), 0.5, 0), tm.DTypeError, "needs floats"),
    ],
)
def test_dropout_refuses(args, error, message):
    with pytest.raises(error, match=message):
        tm.dropout(*args)
