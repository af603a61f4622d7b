"""Where regions end, and that the graphs still give eager torch's values and gradients."""

import pytest
import torch
from differential import outcome
from rehearsal import Rehearsed
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tilemm.frameworks.torch.backend import choosing


def normal(*shapes, dtype=torch.float64, grad=True):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 2).to(dtype).requires_grad_(grad) for shape in shapes]


def checked(function, args, tolerance=1e-10, **options):
    compiled = Rehearsed(function, **options)
    torch.testing.assert_close(outcome(compiled, args), outcome(function, args), rtol=tolerance, atol=tolerance)
    return compiled


X, W, BIAS = (2, 6, 8), (8, 8), (8,)


def mlp(x, up, up_bias, down, down_bias):
    return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_an_mlp_has_its_activation_its_residual_and_their_derivatives_in_epilogues(device):
    compiled = checked(mlp, normal(X, W, BIAS, W, BIAS, dtype=torch.float32), 1e-4, device=device)
    assert compiled.regions["Forward"] == [(1, 2, {"mul", "erf", "add"}), (1, 1, {"add"})]
    assert [ops for _, _, ops in compiled.regions["Backward"] if ops] == [{"mul", "sum"}, {"add"}]


def test_gate_and_up_are_one_region_and_so_are_their_gradients_of_the_input():
    compiled = checked(lambda x, g, u, d: (F.silu(x @ g.T) * (x @ u.T)) @ d.T, normal(X, W, W, W))
    assert [region[:2] for region in compiled.regions["Forward"]] == [(2, 3), (1, 1)]
    assert (2, 1, {"add"}) in compiled.regions["Backward"]


def test_a_low_rank_term_joins_its_layer():
    compiled = checked(
        lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 0.5, normal(X, W, (2, 8), (8, 2))
    )
    assert compiled.regions["Forward"] == [(1, 1, set()), (2, 1, {"mul", "add"})]


def test_a_norm_stays_whole_with_inductor_and_the_sum_before_it_is_what_is_saved():
    def block(x, w, gain, up):
        h = x + x.sin() @ w
        return h + (h * (h * h).mean(-1, keepdim=True).rsqrt() * gain) @ up

    assert checked(block, normal(X, W, BIAS, W)).regions["Forward"] == [(1, 1, {"add"})] * 2


def test_rotated_heads_keep_the_strides_that_eager_gives_them():
    def rotated(x, w, cos, sin):
        q = (x @ w).view(2, 6, 2, 4).transpose(1, 2)
        return q * cos + torch.cat([-q[..., 2:], q[..., :2]], -1) * sin

    compiled = checked(rotated, args := normal(X, W, (6, 4), (6, 4)))
    assert compiled.regions["Forward"][0][2] >= {"cat", "neg", "add"}
    assert compiled(*args).stride() == rotated(*args).stride()


def test_several_results_of_a_reduction():
    compiled = checked(lambda x, w: torch.var_mean(x @ w, -1), normal((64, 8), (8, 64), grad=False))
    assert compiled.regions["Forward"] == [(1, 1, {"var_mean"})]


def test_a_product_does_not_wait_for_one_that_needs_it():
    def tangled(x, u, v):
        first = x @ u
        return first * (first.relu() @ v), first.cumsum(-1) * (x @ v) + first

    assert {products for products, _, _ in checked(tangled, normal(X, W, W)).regions["Forward"]} == {1}


def test_a_reader_that_stood_between_two_products_moves_after_them():
    def function(x, u, v, late):
        first = x @ u
        aside = torch.lgamma(first.detach().exp() + late.sum())
        return first * (x @ v) + late.cos().cumsum(-1), aside

    checked(function, normal(X, W, W, BIAS))


def test_writes_to_arguments_keep_their_order():
    def function(x, w, state):
        y = (x @ w + state).tanh()
        state.mul_(2).add_(y.detach())
        w.detach().sub_(1)
        return y + x @ w + state

    checked(function, normal(X, W, X, grad=False))


def test_a_region_that_cannot_be_lowered_is_left_whole():
    compiled = checked(lambda x, w: (x @ w).exp().lgamma(), normal(X, W, grad=False))
    assert compiled.reasons == ["its region cannot be lowered, since tilemm has no kernel for lgamma"]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: x.long() @ w.long(), "only floats"),
        (lambda x, w: (x[:, :0] @ w).exp().sum() + x @ w[:, :0] @ w[:0], None),
        (lambda x, w: (x @ w).amax(-1), "by value"),
        (lambda x, w: (x.cfloat() @ w.cfloat()).real.double().sum() * 0, "only floats"),
    ],
)
def test_other_products_are_left(function, reason):
    compiled = checked(function, normal(X, W))
    assert reason is None or reason in compiled.reasons[0]


def test_a_size_that_depends_on_values_is_left():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = checked(lambda x, w: (x[x[:, 0] > 0] @ w).relu().sum(0), normal((9, 8), W, grad=False))
    assert compiled.reasons == ["a size depends on a tensor's values"]


def test_by_default_host_tensors_are_inductors():
    assert (
        checked(mlp, normal(X, W, BIAS, W, BIAS, grad=False), device=None).reasons
        == ["the backend does not run on cpu"] * 2
    )


def test_what_follows_a_stored_value_sees_it_rounded():
    def function(x, w):
        z = x @ w
        return z, z.float().amax(-1)

    compiled = Rehearsed(function)
    z, largest = compiled(*normal((64, 64), (64, 64), dtype=torch.bfloat16, grad=False))
    assert compiled.regions["Forward"] == [(1, 2, {"amax"})]
    assert torch.equal(z.float().amax(-1), largest)


def test_new_sizes_need_no_new_graph():
    def attention_input(x, w, bias):
        q = F.silu(F.linear(x, w, bias)).view(*x.shape[:2], 2, 4).transpose(1, 2)
        return q.contiguous() / x.shape[1]

    compiled = Rehearsed(attention_input, dynamic=True)
    for shape in [(3, 5, 8), (6, 7, 8), (2, 19, 8)]:
        args = normal(shape, W, BIAS)
        torch.testing.assert_close(outcome(compiled, args), outcome(attention_input, args))
    assert (compiled.graphs["Forward"], compiled.reasons) == (1, [])


def test_identical_layers_are_lowered_once(monkeypatch):
    programs, lower = [], choosing.lowering.program_of
    monkeypatch.setattr(choosing.lowering, "program_of", lambda *args: programs.append(1) or lower(*args))

    def layers(x, *weights):
        for w in weights:
            x = (x @ w).tanh()
        return x

    assert len(checked(layers, normal((6, 8), *[W] * 6, grad=False)).regions["Forward"]) == 6
    assert len(programs) == 1


# ---- Dropout


def dropped(x, w, residual):
    return F.dropout(x @ w, 0.25) + residual


def test_a_mask_is_drawn_in_the_epilogue_and_the_gradient_has_the_same():
    x, zeros = torch.ones(4, 50, 64, requires_grad=True), torch.zeros(4, 50, 64)
    compiled = Rehearsed(dropped)
    first, second = (compiled(x, torch.eye(64), zeros) for _ in range(2))
    assert "inductor_random" in compiled.regions["Forward"][0][2]
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert abs(((first == 0) & (second == 0)).float().mean() - 0.25**2) < 0.02


def test_a_mask_that_a_checkpoint_draws_again_is_inductors():
    compiled = Rehearsed(lambda *args: checkpoint(dropped, *args, use_reentrant=False))
    compiled(*normal(X, W, X)).sum().backward()
    assert not any("inductor_random" in ops for regions in compiled.regions.values() for _, _, ops in regions)


def test_products_of_one_operand_are_one_region():
    def projections(x, q, k, v, bias):
        return F.linear(x, q, bias).sin(), x @ k.T, (x @ v.T).view(2, 6, 2, 2).transpose(1, 2)

    compiled = checked(projections, normal(X, W, (4, 8), (4, 8), BIAS))
    assert [products for products, _, _ in compiled.regions["Forward"]] == [3]
