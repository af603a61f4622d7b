"""Products that read a concatenation: where they read its parts instead, and where they must not."""

import pytest
import torch
from differential import outcome
from rehearsal import Rehearsed
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import tilemm.torch


def stacked(x, w, bias):
    q, k, v = F.linear(x, w, bias).view(*x.shape[:2], 3, 2, -1).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v)


def split(x, w, bias):
    parts = torch.addmm(bias, x.flatten(0, 1), w.T.contiguous()).view(*x.shape[:2], -1).chunk(3, -1)
    return F.scaled_dot_product_attention(*(part.view(*x.shape[:2], 2, -1).transpose(1, 2) for part in parts))


def interleaved(x, w, bias):
    return F.scaled_dot_product_attention(*F.linear(x, w, bias).view(*x.shape[:2], 2, -1).transpose(1, 2).chunk(3, -1))


def values(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def most_products(compiled, graph):
    return max(products for products, _, ops in compiled.regions[graph] if "add" in ops or products == 1)


@pytest.mark.parametrize(("attention", "products"), [(stacked, 3), (split, 3), (interleaved, 1)])
def test_the_gradients_of_q_k_and_v_are_read_where_attention_left_them(attention, products):
    compiled, args = Rehearsed(attention), values((2, 5, 16), (48, 16), (48,))
    torch.testing.assert_close(outcome(compiled, args), outcome(attention, args), rtol=1e-11, atol=1e-11)
    assert most_products(compiled, "Backward") == products


def written_between(a, b, w):
    joined = torch.cat([a, b], 1)
    a.zero_()
    return joined @ w


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda a, b, w: torch.cat([a, b], 1) @ w, 2),
        (lambda a, b, w: w.T @ torch.cat([a, b, a], -1)[:, :12].T, 1),
        (lambda a, b, w: w.T @ torch.cat([a, b], -1).T, 2),
        (lambda a, b, w: (joined := torch.cat([a, b], 1)) @ joined.T, 1),
        (lambda a, b, w: (joined := torch.cat([a, b], 1)) @ w + joined.sum(1, keepdim=True), 1),
        (lambda a, b, w: torch.cat([a.sin(), b], 1) @ w, 1),
        (lambda a, b, w: torch.cat([a.T, b.T]).reshape(6, 12) @ w, 1),
        (lambda a, b, w: torch.cat([a, b], 1) @ torch.cat([b, a], 1).T, 2),
        (written_between, None),
    ],
    ids=["parts", "sliced", "transposed", "square", "other reader", "computed", "rows", "two", "written"],
)
def test_in_a_forward_pass(function, products):
    compiled, args = Rehearsed(function), [one.detach() for one in values((6, 4), (6, 8), (12, 10))]
    expected = function(*(arg.clone() for arg in args))
    torch.testing.assert_close(compiled(*args), expected, rtol=1e-11, atol=1e-11)
    assert products in (None, most_products(compiled, "Forward"))


@pytest.mark.parametrize(("batch", "pays"), [(128, True), (1, False)])
def test_only_where_the_copy_costs_more_than_the_launches(batch, pays):
    with FakeTensorMode():
        shapes = (batch, 197, 768), (2304, 768), (2304,)
        args = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        assert (f"{batch * 197}x768x2304" not in tilemm.torch.explain(stacked, *args)) is pays
