"""torch's calls that go through the table of ATen ops, against eager torch."""

import math

import pytest
import torch
from differential import assert_as_plain, compiled, outcome
from torch import nn
from torch.nn import functional as F

import tilemm as tm


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def check(text):
    """`text` is statements about a matrix x, images, filters w, and indices i."""
    *steps, result = text.split("; ")
    names = {"torch": torch, "F": F, "nn": nn}
    exec(f"def function(x, images, w, i):\n    {'; '.join([*steps, f'return {result}'])}", names)
    indices = torch.tensor([3, 0, 3, 1, 2, 1])
    assert_as_plain(names["function"], normal(4, 6), normal(2, 4, 6, 7), normal(4, 4, 3, 2), indices, tolerance=1e-11)


@pytest.mark.parametrize(
    "text",
    [
        "n, m = x.shape; x + torch.ones(n, m) + torch.zeros(*x.shape) + torch.arange(m), torch.empty(n, 2).fill_(n)",
        "x.view(x.shape[:1].numel(), -1), x.view(x.size()[:-1] + (2, 3)) / (x.shape + (2,)).numel()",
        "x.conj(), torch.kron(x, x), torch.linalg.multi_dot([x, x.T, x]), torch.cov(x), torch.pdist(x)",
        "torch.gru_cell(x[:, :2], x[:, 2:4], x.T[:, :2], x.T[:, 2:])",
        "(x @ x.T)[~torch.eye(len(x), dtype=torch.bool)]",
        "y = images.clone(); y[images[..., 0] > 0] = images[0, 0, 0]; y",
        "x.masked_scatter(x[:, :1] > 0, images), x.masked_scatter(x > 9, images)",
        "F.embedding_bag(i.view(2, 3), x), F.embedding_bag(i, x, i[:3].sort().values, mode='sum', padding_idx=3)",
        "F.embedding_bag(i, x, torch.arange(3) * 3, mode='sum', per_sample_weights=x[0], include_last_offset=True)",
        "torch.distributions.Normal(x, x.exp(), validate_args=False).log_prob(x * x)",
        "y = images.flatten(); (1 + y / 99).cumprod(0), (1 + y / 99).prod(), y.repeat(4).cumsum(0)",
        "x.round().detach().cummax(1), x.cummin(0), i.cummax(0)",
        "x.topk(2), x.topk(3, 0, largest=False), x.sort(0, descending=True), x.median(1), x.kthvalue(2, keepdim=True)",
        "F.conv2d(images, w, x[:, 0], stride=(2, 1), padding=(1, 2), dilation=(1, 2))",
        "F.conv2d(images, w, stride=(3, 2)), F.conv2d(images[0], w[:, :2], groups=2, padding='valid')",
        "F.conv1d(images[0].transpose(0, 1), w[:, :1, :, 0], x[:, 0], padding=2, groups=4)",
        "F.conv3d(images[:, None], w[:, None], padding=1), F.conv2d(images, w[:, :, :, :1], padding='same')",
        "F.avg_pool2d(images, 3, 2, 1, count_include_pad=False), F.avg_pool1d(x, 2), F.local_response_norm(images, 3)",
        "F.max_pool2d(images, 3, 2, 1), F.max_pool1d(x, 2, dilation=2), F.max_pool3d(images, 2)",
        "F.conv_transpose2d(images, w, x[:, 0], (2, 3), (1, 2), (1, 0), dilation=(2, 1))",
        "F.conv_transpose1d(images[0, :, :4], w[..., 0], stride=2, groups=2)",
        "x.quantile(0.3, 1), x.quantile(torch.tensor([0, 0.5, 1], dtype=x.dtype), 0, True), x.quantile(0.9)",
        "F.max_unpool1d(*F.max_pool1d(images[0], 3, 1, return_indices=True), 3, 1)",
        "torch.native_layer_norm(x, (6,), None, None, 1e-5), torch.native_batch_norm(x, *[None] * 4, True, 0.1, 1e-5)",
        "x.median(), x.round().median()",
        "F.pad(x[:0], (1, 2))",
        "x.unfold(1, 3, 2), x.unfold(0, 2, 2)",
    ],
)
def test_values_and_gradients(text):
    check(text)


def test_sizes_of_a_made_tensor_follow_the_arguments():
    fused = tm.fuse(lambda x: torch.ones(x.shape[0], x.shape[1]).tril() * x)
    for shape in ((2, 3), (5, 4)):
        assert torch.equal(fused(torch.ones(shape)), torch.ones(shape).tril())


@pytest.mark.parametrize("descending", [False, True])
def test_nan_is_the_largest_and_ties_keep_their_order(descending):
    x = torch.tensor([[1, math.nan, math.inf, 1, -math.inf, math.nan, 0.0, -0.0]])
    assert_as_plain(lambda x: (x.sort(descending=descending, stable=True), x.median(1).values), x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.inv(x @ x.T), "no kernel for linalg_inv"),
        (lambda x: x + torch.randn(x.shape[0], 6), "random numbers"),
        (lambda x: x[x > 0], "shape depends on values. Use tm.where"),
        (lambda x: x if x.is_contiguous() else -x, r"Call \.contiguous\(\)"),
        (lambda x: x.repeat(1, 1000).sort(), "4096 elements"),
        (lambda x: torch.distributions.Normal(x, 1.0, validate_args=True).log_prob(x), "validate_args=False"),
    ],
)
def test_a_refusal_names_its_cause(function, message):
    with pytest.raises(tm.TraceError, match=message):
        tm.fuse(function)(normal(4, 6))


def test_modules_and_captured_parameters_are_sent_to_the_compile_backend():
    layer, x = nn.Linear(4, 4), torch.ones(4, 4)
    for function, args in (
        (layer, (x,)),
        (nn.LayerNorm(4), (x,)),
        (lambda x: x @ layer.weight, (x,)),
        (lambda x: layer.weight.to(x) * x, (x,)),
        (lambda layer, x: layer(x), (layer, x)),
    ):
        with pytest.raises(tm.TraceError, match=r'torch\.compile\(model, backend="tilemm"\)'):
            tm.fuse(function)(*args)


def test_dropout_and_cross_entropy_are_tilemms_own():
    x, labels = normal(8, 16), torch.arange(8)
    outcomes = []
    for dropout, loss in ((F.dropout, F.cross_entropy), (tm.dropout, tm.cross_entropy)):
        torch.manual_seed(0)
        outcomes.append(outcome(tm.fuse(lambda x, y: loss(dropout(x, 0.5), y)), (x, labels)))  # noqa: B023
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize(
    "operand",
    [
        lambda x: x / x.norm(dim=-1, keepdim=True),
        lambda x: F.normalize(x),
        lambda x: F.rms_norm(x, x.shape[-1:]),
        lambda x: x.float() - x.mean(0),
        lambda x: x - x.mean(0) + torch.ones(x.shape),
    ],
)
def test_operands_have_the_type_that_they_have_in_eager_torch(operand):
    def similarities(x, y):
        return operand(x) @ operand(y).T

    x, y = normal(4, 8).bfloat16(), normal(4, 8, seed=1).bfloat16()
    torch.testing.assert_close(tm.fuse(similarities)(x, y), similarities(x, y), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("operand", [lambda x: x / x.square().sum(-1, keepdim=True).sqrt(), lambda x: x - x.mean(0)])
def test_two_operands_that_sums_have_widened_stay_float32(operand):
    def similarities(x, y):
        return operand(x) @ operand(y).T

    x, y = normal(4, 8).bfloat16(), normal(4, 8, seed=1).bfloat16()
    torch.testing.assert_close(tm.fuse(similarities)(x, y), similarities(x.float(), y.float()))


def attend(x, w):
    batch, length, width = x.shape
    q, k, v = F.linear(F.rms_norm(x, (width,)), w).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
    mask = torch.ones(length, length, dtype=torch.bool, device=x.device).tril()
    return F.glu(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


def test_under_torch_compile():
    assert_as_plain(attend, normal(2, 3, 8), normal(24, 8), wrap=compiled)


def test_under_torch_export():
    fused = tm.fuse(attend)

    class Layer(nn.Module):
        def forward(self, x, w):
            return fused(x, w)

    args = normal(2, 3, 8).detach(), normal(24, 8).detach()
    torch.testing.assert_close(torch.export.export(Layer(), args).module()(*args), attend(*args))
