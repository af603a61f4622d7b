"""torch's modes and custom derivatives, where a fused function switches or uses them."""

import pytest
import torch
from differential import assert_as_plain, compiled, tensor
from torch.utils.checkpoint import checkpoint

import tilemm as tm

Z = tensor([1.0, 2.0], grad=True)
EACH_WAY = pytest.mark.parametrize("wrap", [lambda fused: fused, compiled], ids=["eager", "compiled"])


def largest(z):
    return z.amax()


@EACH_WAY
@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.set_grad_enabled(False), torch.inference_mode])
@pytest.mark.parametrize("as_decorator", [False, True])
def test_what_is_made_without_gradients_passes_none_on(mode, as_decorator, wrap):
    def function(z):
        if as_decorator:
            return z / mode()(largest)(z)
        with mode():
            scale = z.amax()
        return z / scale

    (gradient,) = torch.autograd.grad(wrap(tm.fuse(function))(Z).sum(), Z)
    assert gradient.tolist() == [0.5, 0.5]


def switched_back_on(z):
    with torch.no_grad():
        flat = z * z
        with torch.enable_grad():
            steep = z * z * flat
    return steep + flat


def view_without_gradients(z):
    y = z * z
    with torch.no_grad():
        first = y[:1]
    return y * first.clone()


@pytest.mark.parametrize("function", [switched_back_on, view_without_gradients, torch.no_grad()(largest)])
def test_nested_modes(function):
    assert_as_plain(function, Z)


def test_a_function_can_switch_gradients_on_and_can_ask():
    with torch.no_grad():
        y = tm.fuse(torch.enable_grad()(lambda z: z * z))(Z)
    assert torch.autograd.grad(y.sum(), Z)[0].tolist() == [2, 4]
    asking = tm.fuse(lambda z: z + torch.is_grad_enabled())
    with torch.no_grad():
        assert asking(Z).tolist() == [1, 2]
    assert asking(Z).tolist() == [2, 3]


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Pair(torch.autograd.Function):
    """Its derivatives are deliberately not those of its values."""

    @staticmethod
    def forward(x, scale, y):
        return x * y * scale, x + 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output[0])
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, first, second):
        x, product = ctx.saved_tensors
        return first * product - second, None, (first * x * ctx.scale).sum(0)


class Untraceable(Round):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * gradient.sum().item()


@EACH_WAY
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: Round.apply(x * 1.3) * y,
        lambda x, y: Round.apply(Round.apply(x) @ x.T / 3),
        lambda x, y: Round.apply(x) * torch.arange(2) * y,  # the next call is one that torch decomposes
        lambda x, y: Pair.apply(x, 3, y),
        lambda x, y: Pair.apply(x.exp(), 0.5, y)[0] @ y,
        lambda x, y: checkpoint(lambda x: x.sin() * y, x, use_reentrant=False),
        lambda x, y: checkpoint(lambda x, y: x.sin() * y, x, y, use_reentrant=True),
    ],
)
def test_a_custom_function_brings_its_own_backward(function, wrap):
    x, y = tensor([[0.4, 1.7], [-2.2, 3.0]], grad=True), tensor([1.5, -2.0], grad=True)
    gradients = []
    for call in (wrap(tm.fuse(function)), function):
        results = call(x, y)
        sum(results).square().sum().backward()
        gradients.append((x.grad, y.grad))
        x.grad = y.grad = None
    torch.testing.assert_close(*gradients)


def test_a_product_that_is_saved_unrounded_can_have_readers_that_need_its_own_type():
    def function(x, w, labels):
        z = x @ w
        _ = z @ w.T
        return torch.nn.functional.cross_entropy(z, labels, reduction="none"), z.tanh() @ w.T

    torch.manual_seed(0)
    x, w = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((6, 4), (4, 5)))
    labels, fused = torch.randint(5, (6,)), tm.fuse(function)
    found = (torch.autograd.grad(call(x, w, labels)[0].sum(), (x, w)) for call in (compiled(fused), fused))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_backward_that_cannot_be_traced_is_refused_only_when_it_is_needed():
    fused = tm.fuse(lambda z: Untraceable.apply(z * 0.7))
    assert fused(Z.detach()).tolist() == [1, 1]
    with pytest.raises(tm.TraceError, match="Untraceable, whose backward cannot be traced"):
        fused(Z)


@pytest.mark.parametrize("outside", [torch.float16, None])
@pytest.mark.parametrize("inside", [torch.bfloat16, None])
def test_autocast_switched_inside(outside, inside):
    def function(a, b):
        with torch.autocast("cpu", inside, enabled=bool(inside)):
            large = a @ b
        return large, (a / 64) @ b

    with torch.autocast("cpu", outside, enabled=bool(outside)):
        assert_as_plain(function, torch.full((2, 1), 1000.0), torch.full((1, 2), 100.0))


def test_a_call_whose_results_have_no_gradient_can_be_explained():
    assert "Backward: 0 launches" in tm.fuse(lambda z: z.detach() * 2).explain(Z, arch="sm_90a")
