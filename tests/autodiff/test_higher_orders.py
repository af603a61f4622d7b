"""Derivatives of derivatives, forward mode and torch.func, against the same function undecorated."""

import pytest
import torch
import torch.nn.functional as F
from differential import compiled
from harness import normal
from torch import func
from torch.autograd import forward_ad, functional

import tilemm as tm
from tilemm.autodiff import saved_softmax


def values(*shape, seed=0):
    return torch.tensor(normal(*shape, dtype="float64", seed=seed))


ARGS = values(4, 3), values(5, 3), values(5)


def layer(x, w, b):
    return torch.tanh(x @ w.T + b)


def loss(x, w, b):
    return F.cross_entropy(x @ w.T + b, torch.arange(4) % 3, label_smoothing=0.1)


def two_layers(x, w, b):
    hidden = F.gelu(x @ w.T + b)
    gate, up = (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) @ w @ w[:4].T).chunk(2, -1)
    return F.silu(gate) * up


def reductions(x, w, b):
    z = x @ w.T
    return z.softmax(-1) * z.amax(-1, keepdim=True) ** 2 + z.logsumexp(0) * z.std(0) + z.max(1).values[:, None] * b


def places(x, w, b):
    rows = torch.cat([x, w[[4, 0, 0]]]).index_add(0, torch.tensor([1, 1]), x[2:] ** 3)
    return torch.einsum("bij,kj->bik", rows[1:].view(2, 3, 3).sin(), w) * b


def complex_values(x, w, b):
    z = torch.complex(x, x.flip(0)) @ (w * (1 + 1j)).mH
    return (torch.exp(1j * b) * z * z.abs()).real


FUNCTIONS = [layer, loss, two_layers, reductions, places, complex_values]


def scalar(function):
    return lambda *args: function(*args).sin().sum()


def third_order(function, *args):
    args = [arg.clone().requires_grad_() for arg in args]
    found, total = [], scalar(function)(*args)
    for order in range(3):
        found.append(torch.autograd.grad(total, args, create_graph=order < 2))
        total = sum((gradient * gradient).sum() for gradient in found[-1])
    return found


def assert_as_plain(derive, function, *args):
    torch.testing.assert_close(derive(tm.fuse(function), *args), derive(function, *args))


@pytest.mark.parametrize("function", [two_layers, reductions, places])
def test_create_graph_to_the_third_order(function):
    assert_as_plain(third_order, function, *ARGS)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_tangents_and_a_hessian(function):
    assert_as_plain(lambda f, *args: func.jvp(f, args, args), function, *ARGS)
    if function in (layer, loss):
        assert_as_plain(lambda f, *args: func.hessian(scalar(f), 1)(*args), function, *ARGS)


def dual(f, x, w, b):
    """Forward over reverse, with torch's plain interface."""
    w = w.clone().requires_grad_()
    with forward_ad.dual_level():
        y = f(forward_ad.make_dual(x, x.cos()), w, b)
        return [tuple(forward_ad.unpack_dual(one)) for one in (y, *torch.autograd.grad(y.sum(), w))]


def batch(x):
    return torch.stack([x, x * 2, -x], 1)


TRANSFORMS = {
    "grad": lambda f, *args: func.grad(scalar(f), (0, 2))(*args),
    "vmap": lambda f, x, w, b: func.vmap(func.vmap(f, (1, None, None)), (None, 1, 1))(batch(x), batch(w), batch(b)),
    "per example": lambda f, x, w, b: func.vmap(func.grad(scalar(f), 1), (0, None, None))(x, w, b),
    "grad of vmap": lambda f, x, w, b: func.grad(scalar(func.vmap(f, (0, None, None))), (0, 1))(x, w, b),
    "backward of vmap": lambda f, *args: third_order(func.vmap(f, (0, None, None)), *args),
    "forward of forward": lambda f, *args: func.jacfwd(func.jacfwd(scalar(f), 2), 0)(*args),
    "reverse of forward": lambda f, *args: func.jacrev(func.jacfwd(scalar(f), 2), 0)(*args),
    "dual": dual,
    "double backward trick": lambda f, *args: functional.jvp(f, args, args),
    "batched gradients": lambda f, *args: functional.hessian(scalar(f), args, vectorize=True),
    "batched tangents": lambda f, *args: functional.jacobian(f, args, vectorize=True, strategy="forward-mode"),
    "compiled": lambda f, x, w, b: compiled(func.vmap(func.grad(scalar(f), 1), (0, None, None)))(x, w, b),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_as_plain(TRANSFORMS[name], layer, *ARGS)


def test_results_with_no_derivative_and_numbers():
    def function(x, w, scale):
        z = x @ w.T * scale
        return z * z, z.argmax(-1), w.detach() * 2

    def derive(f, x, w):
        return func.jvp(lambda x: f(x, w, 0.5), (x,), (x,)), func.vmap(lambda x: f(x, w, 3.0))(x)

    assert_as_plain(derive, function, *ARGS[:2])


def test_complex_arguments_and_results():
    z, w = (torch.complex(x[:2], x[2:4]).requires_grad_() for x in ARGS[:2])
    function = tm.fuse(lambda z, w: (z @ w.mH) ** 2 * z.real.sum())
    assert torch.autograd.gradcheck(function, (z, w), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (z, w), check_undefined_grad=False, fast_mode=True)


def test_through_a_saved_softmax(monkeypatch):
    monkeypatch.setattr(saved_softmax, "SMALLEST_BYTES", 0)
    x, w, b = ARGS
    assert "Backward" in tm.fuse(loss).explain(x, w.clone().requires_grad_(), b)
    assert_as_plain(third_order, loss, *ARGS)
    assert_as_plain(lambda f, w: third_order(lambda w: f(x, w, b), w), loss, w)


def test_a_first_derivative_keeps_no_more_than_it_needs():
    x, w, residual = values(4, 3), values(5, 3).requires_grad_(), values(4, 5).requires_grad_() * 1
    y = tm.fuse(lambda x, w, residual: F.gelu(x @ w.T + residual))(x, w, residual)
    assert [tuple(saved.shape) for saved in y.grad_fn.saved_tensors] == [(4, 3), (4, 5)]
    assert not any(saved is residual for saved in y.grad_fn.saved_tensors)


def test_a_second_derivative_through_a_saved_value_that_gets_no_first():
    def signs(x, v, w, scale):
        z = -x @ w.T
        return ((z[:, ::2] * (z[:, 1::2] > 0)).T.sign() * scale).T @ v

    def second(function, x, v, *trained):
        trained = [one.clone().requires_grad_() for one in trained]
        first = torch.autograd.grad(function(x, v, *trained).sin().sum(), trained, create_graph=True)
        return torch.autograd.grad(sum((one * one).sum() for one in first), trained, materialize_grads=True)

    assert_as_plain(second, signs, values(4, 3), values(3), values(6, 3), values(3, 4))


def test_short_floats_and_dropouts_one_mask():
    x = torch.ones(16, 8, dtype=torch.bfloat16, requires_grad=True)
    function = tm.fuse(lambda x, w: F.dropout(x @ w, 0.5) ** 2)
    y = function(x, torch.eye(8, dtype=torch.bfloat16))
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert 0 < y.count_nonzero() < y.numel()
    assert torch.equal(first, 2 * y) and torch.equal(torch.autograd.grad(first.sum(), x)[0], 2 * y)


def test_tangents_pass_through_no_grad_around_a_call_and_refuse_it_inside():
    def in_place(x):
        z = x @ x.T
        z *= z.sin()
        return z

    def paused_by_torch(x):
        return F.cosine_similarity(x @ x.T, x @ x.T + 1)

    def paused_write(x):
        z = x @ x.T
        with torch.no_grad():
            z.mul_(2)
        return z

    def paused(x):
        with torch.no_grad():
            scale = x.abs().max()
        return x @ x.T / scale

    with torch.no_grad():
        assert_as_plain(lambda f, x: func.jvp(f, (x,), (x,)), in_place, ARGS[0])
    assert_as_plain(lambda f, x: func.grad(scalar(f))(x), paused, ARGS[0])
    assert_as_plain(lambda f, x: func.jvp(f, (x,), (x.cos(),)), paused_by_torch, ARGS[0])
    for function in (paused, paused_write):
        with pytest.raises(tm.TraceError, match=r"no_grad.*\.detach"):
            func.jvp(tm.fuse(function), ARGS[:1], ARGS[:1])


@pytest.mark.parametrize("changed", [lambda g: g.clamp(-1, 1), torch.sign], ids=["clipped", "sign"])
def test_forward_mode_refuses_a_backward_that_is_not_linear(changed):
    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return changed(gradient)

    with pytest.raises(tm.TraceError, match="not linear"):
        func.jvp(tm.fuse(lambda x: Changed.apply(x @ x.T)), ARGS[:1], ARGS[:1])


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_the_kernels(device):
    args = [arg.to("cuda" if device == "cuda" else "cpu") for arg in ARGS]

    def derive(f):
        return func.vmap(lambda x: func.jvp(lambda w: f(x, w, args[2]), (args[1],), (args[1],)))(args[0])

    torch.testing.assert_close(derive(tm.fuse(layer, device=device)), derive(layer))
