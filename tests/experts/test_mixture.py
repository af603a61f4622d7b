"""Mixtures of experts, against a loop over the experts, in values and gradients."""

import numpy as np
import pytest
import torch
from harness import assert_exact, blank, integers, plan_of, wide
from torch.nn import functional as F

import tilemm as tm
from tilemm.kernels.sm90.tiling import Tiling
from tilemm.plan.sm90.schedules import Schedule

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOICES = 11, 8, 6, 5, 3


def by_loop(expert, x, ids, weights, *params):
    """Each token alone, so it is also what "mixes no rows" means."""
    rows = []
    for token, own_ids, own_weights in zip(x, ids.tolist(), weights, strict=True):
        chosen = [(e, weight) for e, weight in zip(own_ids, own_weights, strict=True) if 0 <= e < len(params[0])]
        nothing = expert(token[None], *(p[0] for p in params))[0].detach() * 0
        rows.append(sum((weight * expert(token[None], *(p[e] for p in params))[0] for e, weight in chosen), nothing))
    return torch.stack(rows)


def swiglu(x, gate_up, down):
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return (F.silu(gate) * up) @ down.T


def with_biases(x, gate_up, bias, down, down_bias):
    both = x @ gate_up + bias
    gate, up = both[..., ::2].clamp(max=0.7), both[..., 1::2].clamp(-0.7, 0.7)
    return F.linear((up + 1) * gate * torch.sigmoid(1.702 * gate), down, down_bias)


def normed(x, gain, up, down, scale):
    h = F.linear(F.rms_norm(x, (WIDTH,), gain), up)
    return x + torch.einsum("ri,hi->rh", F.gelu(h).softmax(-1), down) * scale


def adapted(x, w, a, b, probe):
    merged = torch.cat([w + b @ a, w / w.norm(dim=-1, keepdim=True)]).reshape(-1, WIDTH)
    return (merged @ x.T).T * torch.tanh(x @ probe)[:, None]


EXPERT_SHAPES = {
    swiglu: [(2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)],
    with_biases: [(WIDTH, 2 * HIDDEN), (2 * HIDDEN,), (WIDTH, HIDDEN), (WIDTH,)],
    normed: [(WIDTH,), (HIDDEN, WIDTH), (WIDTH, HIDDEN), ()],
    adapted: [(HIDDEN, WIDTH), (2, WIDTH), (HIDDEN, 2), (WIDTH,)],
}


def arguments(expert, tokens=TOKENS, choices=CHOICES, dtype=torch.float64):
    """Expert 2 gets no token, and some ids are invalid."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.tensor([-1, 0, 0, 1, 3, 4, 4, 5])[torch.randint(8, (tokens, choices), generator=generator)]
    shapes = (tokens, WIDTH), (tokens, choices), *((EXPERTS, *shape) for shape in EXPERT_SHAPES[expert])
    x, *others = ((torch.randn(shape, generator=generator) / 2).to(dtype).requires_grad_() for shape in shapes)
    return x, ids, *others


def with_gradients(function, args):
    result = function(*args)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    return result, *torch.autograd.grad(result, [x for x in args if x.requires_grad], upstream, materialize_grads=True)


def check(expert, args, call=None, tolerance=1e-11):
    got = with_gradients(call or (lambda *args: tm.mixture(expert, *args)), args)
    exact = with_gradients(lambda *args: by_loop(expert, *args), args)
    torch.testing.assert_close(got, exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("expert", EXPERT_SHAPES, ids=lambda expert: expert.__name__)
def test_values_and_gradients(expert):
    check(expert, arguments(expert))


def test_one_trace_serves_any_number_of_tokens_and_of_choices():
    fused = tm.fuse(lambda *args: tm.mixture(swiglu, *args))
    for tokens, choices in (1, 1), (1, 4), (7, 1), (9, 20), (2, 3):
        x, ids, *others = arguments(swiglu, tokens, choices)
        check(swiglu, (x, ids.clamp(0, 4) if tokens == 1 else ids, *others), fused)
    assert fused(*arguments(swiglu, 0)).shape == (0, WIDTH)
    assert_exact(fused(*arguments(swiglu, 3, 0)).detach().numpy(), np.zeros((3, WIDTH)))


def test_an_invalid_id_adds_nothing_even_with_a_weight_of_nan():
    x, ids, weights, *params = arguments(with_biases)
    weights = weights.detach().where((ids >= 0) & (ids < EXPERTS), torch.nan).requires_grad_()
    check(with_biases, (x, ids, weights, *params))


def test_a_whole_layer_with_its_router_and_a_shared_weight():
    def layer(mixture):
        def function(x, router, shared, gate_up, down):
            weights, ids = (x @ router).softmax(-1).topk(2, dim=-1)
            return x + mixture(
                lambda rows, *own: swiglu(rows, *own) @ shared + down[0].sum(), x, ids, weights, gate_up, down
            )

        return function

    x, _, _, *params = arguments(swiglu)
    args = x, *(torch.randn(WIDTH, n, dtype=x.dtype, requires_grad=True) for n in (EXPERTS, WIDTH)), *params
    torch.testing.assert_close(with_gradients(tm.fuse(layer(tm.mixture)), args), with_gradients(layer(by_loop), args))


def test_leading_axes():
    x, ids, weights, *params = arguments(swiglu, 12)
    exact = by_loop(swiglu, x, ids, weights, *params).view(3, 4, WIDTH)
    batches = [one.view(3, 4, -1) for one in (x, ids, weights)]
    torch.testing.assert_close(tm.mixture(swiglu, *batches, *params), exact)


@pytest.mark.parametrize("compiler", ["aot_eager", "tilemm"])
def test_under_torch_compile(compiler):
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: tm.mixture(swiglu, *args), backend=compiler, fullgraph=True, dynamic=True)
    check(swiglu, arguments(swiglu), compiled)


def test_under_autocast_each_expert_keeps_its_own_weights():
    args = arguments(swiglu, dtype=torch.float32)
    check(swiglu, args, torch.autocast("cpu")(lambda *args: tm.mixture(swiglu, *args).float()), tolerance=0.05)


@pytest.mark.parametrize(
    "expert",
    [
        lambda x, w: (x - x.mean(0)) @ w,
        lambda x, w: (x @ w).softmax(0),
        lambda x, w: x @ x.T @ x @ w,
        lambda x, w: x.flip(0) @ w,
        lambda x, w: x.cumsum(0) @ w,
        lambda x, w: (x @ w).reshape(WIDTH, -1).T,
        lambda x, w: x @ w + x[0],
    ],
)
def test_an_expert_that_mixes_rows_is_refused(expert):
    x, ids, weights, *_ = arguments(swiglu)
    with pytest.raises(tm.TraceError, match="mixes its rows"):
        tm.mixture(expert, x, ids, weights, torch.ones(EXPERTS, WIDTH, WIDTH, dtype=x.dtype))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda f, x, i, w, a, b: (x, x, i, w, a, b), tm.TraceError, "takes a function first"),
        (lambda f, x, i, w, a, b: (f, x, w, w, a, b), tm.DTypeError, "must be integers"),
        (lambda f, x, i, w, a, b: (f, x, i[1:], w, a, b), tm.ShapeError, r"ids and weights \(T, k\)"),
        (lambda f, x, i, w, a, b: (f, x, i, w, a, b[1:]), tm.ShapeError, "an entry for each expert"),
        (lambda f, x, i, w, a, b: (f, x, i, w), tm.ShapeError, "there is none"),
        (lambda f, x, i, w, a, b: (f, x, i, w, a.mT, b), tm.ShapeError, "equal inner sizes"),
        (lambda f, x, i, w, a, b: (lambda x, a: (x, x), x, i, w, a), tm.TraceError, "must return one array"),
        (lambda f, x, i, w, a, b: (lambda x, a: x.sum(-1), x, i, w, a), tm.TraceError, "must return a matrix"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        tm.mixture(*change(swiglu, *arguments(swiglu)))


# ---- The kernels


def bilinear(x, gate_up, down):
    both = x @ gate_up.T
    return (both[:, :16] * (both[:, 16:] > 0)) @ down.T


def exact_arguments(tokens, experts, choices, width=72):
    ids = np.random.default_rng(tokens).integers(-1, experts + 1, (choices, tokens)).T
    params = (np.sign(integers(experts, *shape)) for shape in ((32, width), (width, 16)))
    return np.sign(integers(tokens, width)), ids, np.sign(integers(tokens, choices)), *params


def as_torch(args):
    return [torch.from_numpy(x if x.dtype.kind == "i" else wide(x)) for x in args]


def test_the_kernels_give_exact_results(backend):
    args = exact_arguments(50, 5, 3)
    got = backend.run(lambda *args: tm.mixture(bilinear, *args), *args)
    assert_exact(got, by_loop(bilinear, *as_torch(args)).numpy())


@pytest.mark.on("cpu", "naive")
@pytest.mark.parametrize(("tokens", "experts", "choices"), [(1, 1, 1), (300, 3, 1), (500, 300, 3)])
def test_the_sort_at_its_edges(backend, tokens, experts, choices):
    ids = np.random.default_rng(0).integers(-1, experts + 1, (tokens, choices)).astype(np.int16)
    x, weights, scales = integers(tokens, 4), integers(tokens, choices), integers(experts, 4)
    got = backend.run(lambda *args: tm.mixture(lambda x, scale: x * scale, *args), x, ids, weights, scales)
    chosen = np.where((ids >= 0) & (ids < experts), wide(weights), 0)
    assert_exact(got, wide(x) * np.einsum("tj,tjh->th", chosen, wide(scales)[ids % experts]))


@pytest.mark.parametrize("device", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "schedule", [None, Schedule(Tiling(128, 128, 2, ping_pong=True))], ids=["planned", "ping-pong"]
)
def test_gradients_through_the_gathering_loader(device, schedule, monkeypatch):
    if schedule:
        monkeypatch.setattr("tilemm.plan.sm90.ranking.ranked", lambda *args: [schedule])
    exact = [x.requires_grad_(x.is_floating_point()) for x in as_torch(exact_arguments(90, 3, 2))]
    given = [x.detach().half().requires_grad_() if x.requires_grad else x for x in exact]
    upstream = torch.from_numpy(np.sign(integers(90, 72, seed=1)))
    got = torch.autograd.grad(tm.fuse(tm_mixture, device=device)(*given), [given[0], *given[2:]], upstream)
    for found, right in zip(
        got, torch.autograd.grad(by_loop(bilinear, *exact), [exact[0], *exact[2:]], upstream), strict=True
    ):
        assert_exact(found.numpy(), right.numpy())


def tm_mixture(*args):
    return tm.mixture(bilinear, *args)


def test_routed_tokens_are_never_copied():
    x, ids, weights = blank(8192, 2048), blank(8192, 8, dtype="i8"), blank(8192, 8)
    plan = plan_of(tm_mixture, (x, ids, weights, blank(128, 32, 2048), blank(128, 2048, 16)))
    assert "with A gathered" in str(plan)
    assert plan.workspace_bytes < 1.05 * 8 * x.nbytes  # the experts' results
