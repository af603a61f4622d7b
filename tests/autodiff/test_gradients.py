"""Gradients, against finite differences and against torch's own autograd."""

import operator
import re

import numpy as np
import pytest
import torch
from harness import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import tilemm as tm
from tilemm.fusion import chunks
from tilemm.ir.ops import OPS
from tilemm.ir.values import apply

PLACES = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def leaf(*shape, seed=0, dtype=torch.float64, device="cpu", scale=1):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)), dtype=torch.float64)
    return (values * scale).to(device, dtype).requires_grad_()


def results_and_gradients(function, args):
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    live = [result for result in results if result.requires_grad]
    # Few bits, so that every type holds the same upstream gradient.
    upstream = [leaf(*result.shape, seed=9).detach().bfloat16().to(result) for result in live]
    wanted = [arg for arg in args if arg.requires_grad]
    return *results, *torch.autograd.grad(live, wanted, upstream, materialize_grads=True)


def check(function, *args, tolerance=1e-10, **options):
    exact = [arg.detach().cpu().double() if arg.is_floating_point() else arg.cpu() for arg in args]
    exact = [wide.requires_grad_(arg.requires_grad) for wide, arg in zip(exact, args, strict=True)]
    ours = results_and_gradients(tm.fuse(function, **options), args)
    for found, expected in zip(ours, results_and_gradients(function, exact), strict=True):
        assert_close(found.detach().cpu().double().numpy(), expected.detach().double().numpy(), tolerance)


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.rule.name not in ("COMPARE", "BITS", "SHIFT")])
def test_every_op_against_finite_differences(name):
    args = [leaf(*shape, seed=3) for shape in ((4, 3), (3,), (4, 1))[: OPS[name].arity]]
    if name in ("log", "log2", "log1p", "sqrt", "rsqrt", "power", "log10", "acosh"):
        args[0] = args[0].detach().abs().add(1.1 if name == "acosh" else 0.1).requires_grad_()
    if name in ("asin", "acos", "atanh"):
        args[0] = args[0].detach().tanh().mul(0.9).requires_grad_()
    function = (lambda x, y, z: tm.where(x > 0, y, z) + x) if name == "where" else lambda *args: apply(name, *args)
    assert torch.autograd.gradcheck(fused := tm.fuse(function), args)
    assert torch.autograd.gradgradcheck(fused, args, fast_mode=True, check_undefined_grad=False)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "logsumexp", "softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, -1, (0, 1), None], ids=str)
def test_every_reduction_against_finite_differences(name, axis):
    function = tm.fuse(lambda a, b: getattr(tm, name)(a @ b, axis))
    assert torch.autograd.gradcheck(function, (leaf(2, 3, 2), leaf(2, 4)))


SHAPES = [(4,), (3, 4), (2, 3, 4), (2, 1, 3, 4)]


@pytest.mark.parametrize("a_shape", SHAPES, ids=str)
@pytest.mark.parametrize("b_shape", [(4,), (4, 5), (2, 4, 5), (1, 4, 1)], ids=str)
def test_every_form_of_product(a_shape, b_shape):
    for function in (operator.matmul, lambda a, b: (a @ b).tanh()):
        check(function, leaf(*a_shape), leaf(*b_shape, seed=1))


def mlp(x, w, bias, v):
    return x + F.linear(F.gelu(F.linear(x, w, bias), approximate="tanh"), v.T)


def halves(x, w, bias, v):
    gate, up = F.linear(x, w, bias).chunk(2, dim=-1)
    return (F.silu(gate) * up) @ v[: up.shape[-1]]


def token_loss(x, w, bias, v):
    logits = F.linear(x, w, bias)
    return (logits.logsumexp(dim=-1) - logits.mean(dim=-1)).sum()


LAYERS = {
    "mlp": mlp,
    "gated": lambda x, w, bias, v: F.silu(x @ w.T) * (x @ v.T),
    "halves": halves,
    "interleaved": lambda x, w, bias, v: F.gelu((h := x @ w.T + bias)[..., ::2]) * h[..., 1::2],
    "loss": token_loss,
    "attention": lambda x, w, bias, v: torch.softmax(x @ w.T * 3, dim=-1) @ v,
    "largest": lambda x, w, bias, v: (x @ w.T).amax(dim=-1) + (x @ v.T + bias).min(dim=-1).values,
    "only the largest": lambda x, w, bias, v: torch.where((z := x @ w.T) == z.amax(dim=-1, keepdim=True), z, 0 * z),
    "normalised": lambda x, w, bias, v: (z := x @ w.T) * torch.rsqrt(z.square().mean(dim=-1, keepdim=True)) * bias,
    "slices": lambda x, w, bias, v: x[1, 3:] @ w[:5].T + x[0, :-3, None, 2] + (x.transpose(0, 1) @ v[2:7].T)[3:, 1],
    "several": lambda x, w, bias, v: (z := x @ w.T, z.relu(), z.argmax(dim=-1), (z * 0 + bias).sum(dim=(0, 1))),
}


def layer_arguments(**where):
    return (
        leaf(2, 37, 24, **where),
        leaf(48, 24, scale=0.2, **where),
        leaf(48, **where),
        leaf(48, 24, seed=1, scale=0.2, **where),
    )


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    check(LAYERS[name], *layer_arguments())


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("place", PLACES)
def test_layers_on_the_tensor_cores(name, place):
    args = layer_arguments(dtype=torch.float16, device="cuda" if place == "cuda" else "cpu")
    check(LAYERS[name], *args, tolerance=1e-2, device=place)


@pytest.mark.parametrize("place", ["cpu", *PLACES])
@pytest.mark.parametrize("rows", [10, 40])
def test_a_loss_in_chunks_of_rows(monkeypatch, place, rows):
    monkeypatch.setattr(chunks, "LARGEST_BYTES", rows * 48 * 2)
    args = layer_arguments(dtype=torch.float16, device="cuda" if place == "cuda" else "cpu")
    plan, chunk = tm.fuse(token_loss, device=place).explain(*args), min(rows, 37)
    assert f"{chunk}x48x24" in plan or f"48x{chunk}x24" in plan  # a kernel may compute the transpose
    check(token_loss, *args, tolerance=1e-2, device=place)


def test_batched_and_sliced_products_in_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LARGEST_BYTES", 4 * 6 * 8)
    check(lambda a, b: (a @ b).amax(dim=1), leaf(3, 9, 5), leaf(3, 5, 6))
    check(lambda a, b: ((a @ b).mT - 2 * (b @ a)).amax(dim=0), leaf(3, 24, 24), leaf(3, 24, 24, seed=1))
    check(lambda a, b: (a @ b).sin().sum(), leaf(9, 5), leaf(2, 5, 6))
    check(lambda a, b: (a @ b).T[1:, 2].mean() + (a @ b)[:-1].logsumexp(dim=1), leaf(9, 5), leaf(5, 6))


STEPS = [
    lambda z, y: z * y,
    lambda z, y: torch.tanh(z) - y,
    lambda z, y: z / (2 + y.sigmoid()),
    lambda z, y: torch.maximum(z, y + 0.1),
    lambda z, y: z.masked_fill(y > 0.2, 1.5),
    lambda z, y: z @ (y + z).mT * 0.2,
    lambda z, y: z.mT + y,
    lambda z, y: z - y.mean(dim=0, keepdim=True),
    lambda z, y: z.log_softmax(dim=-1) * y.detach(),
    lambda z, y: z[..., :1] * y + z[..., 2:3, :],
    lambda z, y: z.max(dim=-2, keepdim=True).values + y @ y,
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 20)), min_size=1, max_size=7), st.integers(1, 7))
@settings(max_examples=150)
def test_random_programs(steps, wanted):
    def function(x, w, r):
        values = [r + x, x @ w]
        for step, other in steps:
            values.append(step(values[-1], values[other % len(values)]))
        return values[-1] + w * r + x, values[len(values) // 2].sum(dim=-1)

    args = leaf(2, 4, 4), leaf(4, 4), leaf(4)
    check(
        function, *(arg.requires_grad_(bool(wanted >> number & 1)) for number, arg in enumerate(args)), tolerance=1e-8
    )


def test_long_and_deep_functions():
    def long(x, w):
        z = x @ w
        for _ in range(100):
            z = z.tanh() * 0.9 + x
        return z.sum()

    def recurrent(x, w):
        for _ in range(140):
            x = x + (x @ w).tanh() * 0.01
        return x

    def many_reductions(x, w):
        return sum((x @ w * number).sin().sum(dim=0) for number in range(70)) * x

    for function in (long, recurrent, many_reductions):
        check(function, leaf(4, 4), leaf(4, 4, seed=1), tolerance=1e-8)


def test_ties():
    x = torch.tensor([[1.0, 3, 3, 0], [0, 0, 0, 0]], dtype=torch.float64, requires_grad=True)
    check(
        lambda x: (x.amax(dim=1), x.max(dim=1).values, x.clamp(0, 3), torch.maximum(x, x[:1]), x.relu(), x.abs(), x**0),
        x,
    )


def test_numbers_and_sizes_of_each_call_reach_its_backward_pass():
    function = tm.fuse(lambda x, scale: (x * scale).mean())
    x, y = leaf(4), leaf(8)
    (function(x, 2.0) + function(y, 3.0) + function(x, 5.0)).backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([1.75] * 4, [0.375] * 8)


def test_no_elements():
    check(lambda a, b, bias: torch.relu(a @ b + bias), leaf(0, 3), leaf(3, 2), leaf(2))
    check(lambda a, b, bias: torch.relu(a @ b + bias), leaf(2, 4, 0), leaf(0, 2), leaf(2))


def test_an_input_whose_leading_axes_are_permuted():
    check(lambda x, w: (x @ w).tanh(), leaf(3, 2, 4).detach().transpose(0, 1).requires_grad_(), leaf(4, 5))


def test_a_result_that_is_not_used_sends_no_zeros():
    x = torch.zeros(3, requires_grad=True)
    tm.fuse(lambda x: (x * 2, tm.log(x)))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def saved_shapes(function, *args):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tuple(tensor.shape)), lambda _: None):
        tm.fuse(function)(*args)
    return shapes


def test_what_is_saved():
    x, w, bias, v = layer_arguments()
    assert saved_shapes(mlp, x, w, bias, v) == [x.shape, w.shape, v.shape, (2, 37, 48), (2, 37, 48)]
    assert saved_shapes(token_loss, x, w, bias, v) == [x.shape, w.shape, bias.shape, (2, 37, 1)]
    assert saved_shapes(F.linear, x, w.detach(), bias) == [w.shape]


def launches(function, *args):
    """The kernels of the forward pass, and of the backward pass."""
    passes = tm.fuse(function, device="emulator").explain(*args).split("Backward")
    return [[line.split()[1][:-1] for line in text.splitlines() if line[:1].isdigit()] for text in passes]


def test_the_backward_pass_is_fused_and_does_only_what_is_needed():
    x, w, bias, v = layer_arguments(dtype=torch.float16)
    forward, backward = launches(mlp, x, w, bias, v)
    assert (forward, sorted(backward)) == (["wgmma"] * 2, ["finish", *["wgmma"] * 4])
    assert launches(mlp, x.detach(), w.detach(), bias.detach(), v) == [["wgmma"] * 2, ["wgmma"]]
    assert launches(LAYERS["interleaved"], x, w, bias, v)[0] == ["wgmma"]


def test_a_loss_on_shifted_logits_holds_few_of_them():
    x, w = (torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((4, 4096, 256), (32000, 256)))
    text = tm.fuse(lambda x, w: (x @ w.T)[:, :-1].logsumexp(dim=-1).mean(), device="emulator").explain(x, w)
    assert max(map(int, re.findall(r"(\d+) bytes of workspace", text))) < 0.15 * 4 * 4096 * 32000 * 2


def test_a_saved_input_that_changed_is_noticed():
    x, w = leaf(2, 3).detach(), leaf(3, 2)
    result = tm.matmul(x, w)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_what_is_not_supported_raises():
    x, w = leaf(2, 3), leaf(3, 2)
    with pytest.raises(tm.TraceError, match="out= records none"):
        tm.matmul(x, w, out=torch.empty(2, 2, dtype=torch.float64))
    with pytest.raises(tm.TraceError, match="out requires a gradient"):
        tm.matmul(x.detach(), w.detach(), out=leaf(2, 2))
    for dtype in (tm.int8, tm.float8_e4m3fn):
        with pytest.raises(tm.DTypeError, match="gradients do not pass"):
            tm.fuse(lambda x, w, dtype=dtype: x.astype(dtype) @ w.astype(dtype) * 0.5)(x, w)


def test_a_scale_on_an_integer_product_has_its_gradient():
    a, scale = torch.full((2, 3), 2, dtype=torch.int8), torch.ones(2, requires_grad=True)
    tm.fuse(lambda a, scale: a @ a.T * scale)(a, scale).sum().backward()
    assert scale.grad.tolist() == [24, 24]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_follows_the_plain_twin(place):
    x, labels = leaf(256, 16, dtype=torch.float32, device=place).detach(), torch.arange(256, device=place) % 8
    targets = F.one_hot(labels, 8).float()
    x = x + 2 * torch.cat([targets, targets], 1)

    def loss(x, targets, gate, up, down, bias):
        logits = F.linear(F.silu(x @ gate.T) * (x @ up.T), down, bias)
        return (logits.logsumexp(dim=-1) - (logits * targets).sum(dim=-1)).mean()

    def curve(function):
        shapes = (32, 16), (32, 16), (8, 32), (8,)
        weights = [leaf(*shape, seed=i, dtype=torch.float32, device=place, scale=0.2) for i, shape in enumerate(shapes)]
        optimiser, losses = torch.optim.SGD(weights, lr=0.1, momentum=0.9), []
        for _ in range(60):
            optimiser.zero_grad()
            (value := function(x, targets, *weights)).backward()
            optimiser.step()
            losses.append(value.item())
        return losses

    ours = curve(tm.fuse(loss))
    assert ours[-1] < 0.1 * ours[0]
    np.testing.assert_allclose(ours, curve(loss), rtol=1e-3)
