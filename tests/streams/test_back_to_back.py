"""Two products in one launch, with or without a softmax between them."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, assert_exact, blank, cut_from_nan, families, integers, normal, plan_of, wide

import tilemm as tm
from tilemm.backends.cuda import nvrtc
from tilemm.kernels.common import methods

F16, BF16 = tm.float16, tm.bfloat16
on_hopper = pytest.mark.on("wgmma")


def sample(*cases):
    """The emulator takes the first so many."""
    quick, *others = cases
    return [*((case, True) for case in others[:quick]), *((case, False) for case in others[quick:])]


def on_a_gpu_unless(is_quick, backend):
    if not is_quick and backend.place != "gpu":
        pytest.skip("the emulator takes only a sample")


def softmax(scores):
    with np.errstate(invalid="ignore"):
        shares = np.exp(scores - scores.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def clipped(x, y, v, row, column, bias):
    """It is not 0 beyond the last key."""
    result = np.clip(x @ y.mT + row[:, None] - column + 1, -4, 4) @ v + bias
    return result, result.max(-1)


# Batches, rows, keys, depth, width, the orders of the three operands, and their type.
PLAIN = sample(
    3,
    ((2,), 130, 515, 24, 40, "CCC", F16),
    ((), 72, 520, 72, 136, "FFF", BF16),
    ((), 64, 2100, 3, 9, "CCC", F16),  # the keys are split
    ((3, 2), 300, 1000, 64, 64, "CCC", BF16),
    ((), 1000, 4099, 128, 128, "CFC", F16),
    ((), 257, 777, 256, 256, "FCF", F16),
    ((5,), 128, 512, 200, 96, "CCF", BF16),
    ((), 20000, 40000, 16, 16, "CCC", F16),  # in spans
)


@on_hopper
@pytest.mark.parametrize(("case", "is_quick"), PLAIN, ids=str)
def test_a_function_between_two_products_is_exact(backend, case, is_quick):
    on_a_gpu_unless(is_quick, backend)
    batch, m, n, d, width, orders, dtype = case
    shapes = (*batch, m, d), (*batch[1:], n, d), (*batch, n, width)
    operands = [cut_from_nan(integers(*shape, dtype=dtype), order) for shape, order in zip(shapes, orders, strict=True)]
    args = *operands, *(integers(size, dtype=dtype, seed=1) for size in (m, n, width))
    assert families(clipped, *args).count("stream") == 1 and "wgmma" not in families(clipped, *args)
    got, rows = backend.fuse(clipped)(*args), slice(None, None, 1 + m // 1001)
    x, y, v, row, *others = map(wide, args)
    result, largest = clipped(x[..., rows, :], y, v, row[rows], *others)
    assert_exact(got[0][..., rows, :], result)
    assert_exact(got[1][..., rows], largest)


MASKS = {
    "none": lambda i, j: None,
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: ~((j > i + 300) | (i - j >= -100)),
    "blind rows": lambda i, j: j < i - 70,
    "no band": lambda i, j: (i + j) % 3 > 0,
}
SOFTMAX = sample(
    2,
    ("window", (), 260, 530, 16, 24, F16),
    ("blind rows", (2,), 200, 520, 8, 8, BF16),
    *((mask, (8, 4), 1000, 1000, d, d, dtype) for mask in MASKS for d, dtype in ((64, F16), (128, BF16), (256, F16))),
)


@on_hopper
@pytest.mark.parametrize(("case", "is_quick"), SOFTMAX, ids=str)
def test_a_softmax_between_them(backend, case, is_quick):
    on_a_gpu_unless(is_quick, backend)
    mask, batch, m, n, d, width, dtype = case

    def attention(q, k, v):
        scores = 5 * tm.tanh(q @ k.mT / 9)
        sees = MASKS[mask](tm.row_index(scores), tm.col_index(scores))
        return tm.softmax(scores if sees is None else tm.where(sees, scores, -np.inf)) @ v

    q, k, v = (normal(*batch, *shape, dtype=dtype) for shape in ((m, d), (n, d), (n, width)))
    (launch,) = plan_of(attention, (q, k, v)).launches
    assert ("skipped" in launch.description) == (mask not in ("none", "no band"))
    scores, sees = 5 * np.tanh(wide(q) @ wide(k).mT / 9), MASKS[mask](*np.ogrid[:m, :n])
    exact = softmax(scores if sees is None else np.where(sees, scores, -np.inf)) @ wide(v)
    assert_close(backend.fuse(attention)(q, k, v), exact, 4e-3 if dtype is F16 else 3e-2)


@on_hopper
def test_scores_that_grow_and_rows_that_are_not_finite(backend, monkeypatch):
    monkeypatch.setattr(methods, "_LONGEST_PLAIN_SUM", 256)
    monkeypatch.setattr(methods, "_SPAN", 64)

    def attention(q, k, v, rise, row):
        return tm.softmax(q @ k.T + rise * row[:, None]).astype(v.dtype) @ v

    q, k, v = integers(64, 8), integers(900, 8) / 4, integers(900, 8, seed=1)
    rise, row = np.arange(1, 901, dtype=np.float32) / 64, np.resize(np.float32([0, 1, -1, 4]), 64)
    row[4:9] = np.nan, np.inf, -np.inf, 2**28, -(2**28)
    assert plan_of(attention, (q, k, v, rise, row)).launches[0].kernel.config.span == 256
    exact = softmax(wide(q) @ wide(k).T + wide(rise) * row[:, None]) @ wide(v)
    assert_close(backend.fuse(attention)(q, k, v, rise, row), exact, 4e-3)


def masked(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torchs_attention_with_rows_that_see_nothing(device):
    shapes = (1, 4, 64, 16), (1, 2, 512, 16), (1, 2, 512, 16)
    q, k, v = (torch.tensor(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes))
    mask = torch.tensor(integers(64, 512) > 0)
    mask[:2], mask[1, -1] = False, True
    assert families(masked, q, k, v, mask) == ["stream"]
    place = "cuda" if device == "cuda" else "cpu"
    got = tm.fuse(masked, device=device)(*(one.to(place) for one in (q, k, v, mask))).cpu()
    assert not got[:, :, 0].any() and torch.equal(got[0, ::2, 1], v[0, :, -1])
    assert_close(got.numpy(), masked(q.double(), k.double(), v.double(), mask).numpy(), 4e-3)


def by_hand(q, k, v):
    scores = q @ k.mT / 8
    scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, float("-inf"))
    shares = (scores - scores.amax(-1, keepdim=True)).exp()
    return (shares / shares.sum(-1, keepdim=True)) @ v


def as_transformers_do(q, k, v):
    later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    shares = (q @ k.transpose(2, 3) * 0.1).masked_fill(later, -torch.inf).softmax(-1, dtype=torch.float32)
    return (shares.to(q.dtype) @ v).transpose(1, 2).flatten(2)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


HEADS = [torch.empty(1, 8, 2048, 128, dtype=torch.bfloat16)] * 3


@pytest.mark.parametrize("function", [by_hand, as_transformers_do, causal])
def test_causal_attention_is_one_launch_however_it_is_written(function):
    plan = plan_of(function, HEADS)
    assert len(plan.launches) == 1 and plan.workspace_bytes == 0
    assert "a running softmax, masked blocks skipped" in str(plan)


def test_what_is_not_joined():
    def kernel(x, y, v):
        return tm.exp(x @ y.T) @ v

    x, wide_values = blank(4096, 64), blank(4096, 264)
    assert families(kernel, x, x, x) == ["stream", "pointwise"]
    assert "stream" not in families(kernel, x, x, wide_values) + families(kernel, wide_values, wide_values, x)
    assert "stream" not in families(kernel, x, x, x, batch_invariant=True) + families(kernel, x, x, x, kernel="mma")
    assert families(kernel, x, x, blank(4096)) == ["wgmma", "finish"]  # a vector is never rounded with the square


@on_hopper
def test_a_split_softmax_has_its_reductions_from_an_earlier_launch(backend):
    def attention(q, k, v):
        scores = q @ k.T / 4
        return tm.softmax(tm.where(tm.col_index(scores) <= tm.row_index(scores) + 300, scores, -np.inf)) @ v

    q, k, v = normal(100, 16), normal(2100, 16), normal(2100, 16, seed=1)
    assert families(attention, q, k, v) == ["wgmma", "finish", "stream", "pointwise"]
    scores = np.where(np.tri(100, 2100, 300, bool), wide(q) @ wide(k).T / 4, -np.inf)
    assert_close(backend.fuse(attention)(q, k, v), softmax(scores) @ wide(v), 4e-3)


def test_nothing_spills_and_no_wgmma_is_serialised():
    pytest.importorskip("cuda.bindings")
    (launch,) = plan_of(causal, HEADS).launches
    log = nvrtc.compile_source(launch.kernel.source(), "sm_90a").log
    assert re.findall(r"(\d+) bytes spill|C75|warning", log) == ["0", "0"]
