"""Reductions along short rows, and the maths after them, inside the product's own kernel."""

import numpy as np
import pytest
from harness import blank, integers, normal, plan_of, wide

import tilemm as tm
from tilemm.fusion import borrowing


def head_norm(x, w, gain):
    heads = (x @ w.T).reshape(len(x), -1, len(gain))
    return heads / np.sqrt((heads * heads).mean(-1, keepdims=True) + 1e-6) * gain


def router(x, w, bias):
    scores = x @ w.T / 8 + bias
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True), scores.argmax(-1)


def normed_residual(x, w, residual):
    total = x @ w.T + residual
    return (total - total.mean(-1, keepdims=True)) / total.std(-1, keepdims=True), total


def gated_shares(x, w, scale):
    z = x @ w.T
    gated = np.maximum(z[:, ::2], 0) * z[:, 1::2]
    return gated * scale / np.abs(gated).max(-1, keepdims=True)


CASES = {head_norm: (288, (96,)), router: (37, (37,)), normed_residual: (104, (150, 104)), gated_shares: (80, ())}


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_it_is_one_launch(backend, function):
    columns, third = CASES[function]
    arrays = normal(150, 72), normal(columns, 72), normal(*third)
    assert len(plan_of(function, arrays).launches) == 1
    found, exact = backend.fuse(function)(*arrays), function(*map(wide, arrays))
    for own, theirs in zip(found, exact, strict=True) if isinstance(exact, tuple) else [(found, exact)]:
        np.testing.assert_allclose(wide(own), theirs, rtol=2e-3, atol=1e-4)


@pytest.mark.on("wgmma")
@pytest.mark.parametrize("format", ["float8", "int8"])
def test_quantize_as_an_epilogue(backend, format):
    def quantized(x, w):
        return tm.quantize(tm.relu(x @ w.T), format, block=(1, 128))

    x, w = integers(70, 64, dtype=tm.bfloat16), integers(384, 64, dtype=tm.bfloat16)
    x[3] = 0
    assert len(plan_of(quantized, [x, w]).launches) == 1
    found, exact = (
        backend.fuse(quantized)(x, w),
        tm.quantize(np.maximum(x @ w.T, 0).astype(x.dtype), format, block=(1, 128)),
    )
    for name, tensor in exact.to_checkpoint()[0].items():
        np.testing.assert_array_equal(found.to_checkpoint()[0][name], tensor)


def test_one_float8_layer_hands_the_next_its_operand():
    x, w = (tm.quantize(normal(256, 256, dtype=tm.bfloat16), "float8", block=(rows, 128)) for rows in (1, 128))
    up = tm.fuse(lambda x, w: tm.quantize(tm.relu(x @ w.T), "float8", block=(1, 128)))
    assert up.explain(x, w, arch="sm_90a").startswith("1 launch ")


@pytest.mark.on("wgmma")
def test_a_softmax(backend):
    x, w = normal(70, 72), normal(100, 72)
    weights = np.exp(wide(x) @ wide(w).T)
    found = backend.fuse(lambda x, w: tm.softmax(x @ w.T))(x, w)
    np.testing.assert_allclose(wide(found), weights / weights.sum(-1, keepdims=True), rtol=2e-3, atol=1e-7)


def test_few_rows_with_a_long_sum_keep_their_split():
    plan = plan_of(lambda x, w: tm.softmax(x @ w.T), [blank(16, 8192), blank(128, 8192)])
    assert "split-K" in str(plan)


@pytest.mark.on("wgmma")
def test_the_result_can_replace_an_operand(backend):
    def function(x, w):
        z = x @ w.T
        return x + (z - z.max(-1, keepdims=True))

    x, w = integers(2, 700, 64), integers(2, 64, 64)[0]
    exact = function(wide(x), wide(w))
    backend.fuse(function)(x, w, out=x)
    np.testing.assert_array_equal(wide(x), exact)


@pytest.mark.on("wgmma")
def test_an_operand_that_lives_in_the_result(backend, monkeypatch):
    monkeypatch.setattr(borrowing, "SMALLEST_BYTES", 1)

    def function(x, w):
        z = (np.abs(x) @ w.T).reshape(len(x), -1, 64)
        return z - z.max(-1, keepdims=True)

    x, w = integers(700, 64), integers(192, 64)
    np.testing.assert_array_equal(wide(backend.fuse(function)(x, w)), function(wide(x), wide(w)))
