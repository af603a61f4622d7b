"""Functions that were written for NumPy or torch give the same values once they are decorated."""

import numpy as np
import pytest
import torch
from differential import assert_as_plain, tensor
from harness import assert_exact, normal
from torch.nn import functional as F

import tilemm as tm
from tilemm.tracing.pytree import leaves

IN_TORCH = """
torch.relu(x @ w.t()), F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.sigmoid(x), F.tanh(x)
F.leaky_relu(x), F.leaky_relu(x, 0.3), F.softplus(x), F.softplus(x, beta=2), torch.erf(x), torch.special.expit(x)
F.linear(x, w), F.linear(x, w, bias=w[:, 0]), torch.matmul(x, w.T), x[0].mm(w.T), torch.bmm(x, x.transpose(1, 2))
torch.addmm(w[:, 0], x[0], w.T, beta=0.5, alpha=2), w[0].dot(w[1]), torch.mv(w, w[0])
x.exp(), torch.exp2(x), x.abs().log(), x.abs().log1p(), x.abs().sqrt(), x.abs().rsqrt(), x.abs().log2()
x.sin(), x.cos(), x.squeeze()
x.neg(), x.sign(), x.floor(), x.ceil(), x.round(), x.square(), x.pow(3), x.reciprocal(), torch.pow(2, x)
x.add(1), torch.sub(x, w[0]), x.mul(other=2), torch.div(x, 3), x.remainder(0.7), x.lt(0), torch.ge(x, w[0]), x.eq(x)
x.clamp(-1, 1), x.clamp(min=0), torch.clamp_min(x, 0), x.clamp_max(0), torch.clip(x, max=1), torch.max(x, w[0])
torch.where(x > 0, x, w[0]), x.where(x > 0, 2.0), x.masked_fill(x > 0, -1), torch.logical_and(x > 0, x < 1), x.isnan()
x.chunk(2, dim=-1), x.chunk(4, -1), torch.split(x, [1, 5], dim=2), x.split(4, -1)
x.swapaxes(0, 1), torch.zeros_like(x) + torch.ones_like(x)
x.unsqueeze(1), x.unsqueeze(-1), x[:, :1].squeeze(1), x.transpose(-1, 0)
x.permute(2, 0, 1), torch.permute(x, (1, 0, 2))
x.float(), x.half().double(), x.to(torch.float32), x.to(dtype=torch.int32), x.float().type_as(w), x.long().to(w.dtype)
x.contiguous(), x.clone(), x.detach(), x / x.size(-1) + x.size()[0] + x.dim()
x.sum(), x.sum(dim=1), torch.sum(x, (0, 2), keepdim=True), x.sum(-1, True)
x.mean(dim=[0, 1]), x.sum(1, dtype=torch.float32)
x.max(), x.max(dim=-1), torch.min(x, 1, keepdim=True), x.max(-1).values, x.min(0).indices
x.amax(dim=(0, 1)), torch.amin(x, 0)
x.argmax(), x.argmin(dim=1), torch.argmax(x, -1, keepdim=True), x.logsumexp(-1), torch.logsumexp(x, dim=(0, 1))
x.softmax(-1), F.softmax(x, dim=0), torch.log_softmax(x, 1), F.log_softmax(x, dim=-1, dtype=torch.float32)
"""
IN_NUMPY = """
np.matmul(x, w.T), np.dot(x, w.T), x.dot(w[0]), np.exp(x), np.tanh(x), np.sqrt(np.abs(x)), np.power(x, 2), np.rint(x)
np.maximum(x, 0), np.clip(x, -1, 1), np.clip(x, a_min=0, a_max=None), x.clip(max=1), np.where(x > 0, x, 0), np.round(x)
np.float64(1) < x, np.float64(2) * x, np.logical_not(x > 0), np.mod(x, 0.7), np.isnan(x), x.astype(np.float32)
np.transpose(x), np.transpose(x, (1, 0, 2)), x.transpose(2, 0, 1), w.transpose(), np.swapaxes(x, 0, 1), x.copy()
np.expand_dims(x, 0), np.squeeze(x[:1]), np.split(x, 2, axis=-1), np.split(x, [1, 4], -1)
np.sum(x), x.sum(axis=(0, 2)), np.mean(x, axis=1, keepdims=True), x.sum(0, np.float64), np.max(x, -1), x.min(axis=0)
x.max(-1), x.max(-1)[:, None], np.amax(x, axis=(0, 1)), np.argmax(x)
x.argmin(axis=1, keepdims=True), np.argmin(x, keepdims=True)
"""
X, W = normal(2, 3, 6, dtype=np.float64), normal(5, 6, dtype=np.float64)


@pytest.mark.parametrize(
    ("line", "convert"),
    [
        (line, convert)
        for text, convert in ((IN_TORCH, torch.tensor), (IN_NUMPY, np.array))
        for line in text.strip().splitlines()
    ],
)
def test_the_same_values_shapes_and_types(line, convert):
    function = eval(f"lambda x, w: ({line})", {"np": np, "torch": torch, "F": F})
    args = convert(X), convert(W)
    for number, (got, expected) in enumerate(
        zip(leaves(tm.fuse(function)(*args)), leaves(function(*args)), strict=True)
    ):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), number
        np.testing.assert_allclose(got, expected, rtol=1e-12 if got.itemsize == 8 else 1e-6, err_msg=str(number))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.elu(x), r"torch\.elu is supported only in a call with torch tensors\. Pass those"),
        (lambda x: torch.add(x, x, alpha=2), r"torch\.add is not supported with these arguments.*alpha"),
        (lambda x: F.relu(x, inplace=True), "inplace"),
        (lambda x: x.max(-1)[0], r"max\(axis=n\).*max\(dim=n\)"),
        (lambda x: torch.equal(x, x), "Python bool"),
    ],
)
def test_an_unsupported_call_names_itself_the_line_and_a_remedy(function, message):
    with pytest.raises(tm.TraceError, match=rf"^test_spellings\.py:{function.__code__.co_firstlineno}: .*{message}"):
        tm.fuse(function)(X)


@pytest.mark.parametrize("dtype", [tm.float32, tm.float64])
@pytest.mark.on("cpu", "naive")
def test_log2_of_every_power_of_two_is_whole(backend, dtype):
    exponents = np.arange(np.finfo(dtype).minexp - np.finfo(dtype).nmant, np.finfo(dtype).maxexp)
    for got in backend.run(lambda x: (np.floor(np.log2(x)), np.ceil(np.log2(x))), np.ldexp(dtype.type(1), exponents)):
        assert_exact(got, exponents)


@pytest.mark.parametrize("dim", [0, -1])
def test_torch_lets_a_scalar_have_an_axis(dim):
    def function(a):
        z = a @ a
        reduced = z.sum(dim), z.sum((dim,), keepdim=True), z.mean(dim), z.amax(dim), z.argmin(dim), *z.max(dim)
        return *reduced, z.logsumexp(dim), z.softmax(dim), z.log_softmax(dim), z.squeeze(dim), z.transpose(dim, 0)

    assert_as_plain(function, tensor([1.0, 2.0], grad=True))
    with pytest.raises(tm.ShapeError, match="the axis is 1"):
        tm.fuse(lambda a: (a @ a).sum(1))(tensor([1.0, 2.0]))


@pytest.mark.parametrize("dtype", [tm.float32, tm.float64])
@pytest.mark.on("cpu", "naive")
def test_other_whole_answers_are_whole(backend, dtype):
    whole = np.arange(23.0)
    arguments = (x.astype(dtype) for x in (10**whole, whole, whole**2))
    got = backend.run(lambda x, y, z: (np.log10(x), np.exp2(y), np.sqrt(z)), *arguments)
    for found, exact in zip(got, (whole, 2**whole, whole), strict=True):
        assert_exact(found, exact)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, p: (torch.amax(z, dim=()), z.sum(dim=()), z.mean(dim=[]), z.amin(())),
        lambda z, p: (z.clamp(min=p), z.clamp(max=p), torch.clip(z, p, p + 1), z.clamp_min(p), z.clamp(p + 1, p)),
        lambda z, p: (torch.maximum(z, p), (z / (z - z)).detach().sign(), F.softplus(z * 21)),
    ],
)
def test_torchs_own_meanings_at_the_edges(function):
    z = tensor([[0.0, 1.0], [2.0, 1.0]], grad=True)
    assert_as_plain(function, z, tensor([1.0, 1.0], grad=True), tolerance=1e-14)


def test_numpys_own_meanings_at_the_edges():
    assert_as_plain(lambda x: (x.sum(axis=()), x.transpose(0, 1), x.transpose(1, 0)), W)
    assert_as_plain(lambda x: np.reciprocal(x), np.array([1, 2, -1], np.int32))


@pytest.mark.parametrize(
    "function",
    [
        lambda n, b: (n.masked_fill(b, 2.7), n.masked_fill(b, n.double().mean()), b.masked_fill(n > 1, 0), b.sign()),
        lambda n, b: (*n[:0].chunk(3), *n[:0].split(0), *n.chunk(n.shape[0] - 1)),
    ],
)
def test_torchs_types_and_counts_of_results(function):
    args = torch.tensor([2**40 + 1, 0, 5, -3]), torch.tensor([False, True, True, False])
    for got, expected in zip(tm.fuse(function)(*args), function(*args), strict=True):
        assert got.dtype == expected.dtype and torch.equal(got, expected)


def test_keepdims_can_be_any_truth_value():
    got = tm.fuse(lambda w: (np.sum(w, 0, keepdims=1), w.mean(0, keepdims=0), w.sum(0, keepdims=np.True_)))(W)
    for found, expected in zip(got, (W.sum(0)[None], W.mean(0), W.sum(0)[None]), strict=True):
        np.testing.assert_allclose(found, expected, strict=True)


@pytest.mark.parametrize("split", ["x.chunk(0)", "x.split(0)", "x.split(-1)", "x.split([3, -1])", "np.split(x, 0)"])
def test_a_split_refuses_a_count_that_is_too_low(split):
    with pytest.raises(tm.ShapeError, match=r"is (0|-1)\. Give [01] or more"):
        tm.fuse(eval(f"lambda x: {split}", {"np": np}))(X)


def test_clip_keeps_its_halves():
    z, bound = tensor([1.0], grad=True), tensor([1.0], grad=True)
    assert torch.autograd.grad(tm.fuse(tm.clip)(z, bound), (z, bound)) == (0.5, 0.5)
