"""Grouped products and mixtures as torch, JAX and transformers spell them."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from harness import integers
from torch.nn import functional as F

import tilemm as tm
import tilemm.torch

SIZES = np.int32([8, 0, 16, 8])


@pytest.mark.parametrize("shapes", [((32, 16), (4, 16, 8)), ((16, 32), (32, 8)), ((4, 8, 16), (16, 32))], ids=str)
def test_torchs_grouped_mm(shapes):
    a, b = (torch.from_numpy(integers(*shape, dtype="f4")).requires_grad_() for shape in shapes)

    def outcome(function):
        result = function(a, b, torch.from_numpy(SIZES).cumsum(0, dtype=torch.int32))
        return result, *torch.autograd.grad(result, (a, b), result.detach().clone())

    def layer(a, b, ends):
        return F.grouped_mm(a, b, offs=ends).relu()

    torch.testing.assert_close(outcome(tm.fuse(layer)), outcome(layer), rtol=0, atol=0)


def test_jaxs_ragged_dot_and_its_transposes():
    def gradients(a, b, sizes):
        return jax.value_and_grad(lambda a, b: (jax.lax.ragged_dot(a, b, sizes) ** 2).sum() / 2, (0, 1))(a, b)

    args = *(jnp.asarray(integers(*shape, dtype="f4")) for shape in ((40, 6), (4, 6, 5))), jnp.asarray(SIZES)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(tm.fuse(gradients))(*args), gradients(*args))


def test_a_mixture_under_jit_grad_and_vmap():
    def expert(x, up, down):
        return jax.nn.gelu(x @ up) @ down

    def dense(x, ids, weights, *params):
        return jnp.einsum("tj,tje,eth->th", weights, jax.nn.one_hot(ids, 3), jax.vmap(expert, (None, 0, 0))(x, *params))

    def outcome(layer):
        batched = jax.vmap(layer, (0, 0, 0, None, None))
        return jax.jit(jax.value_and_grad(lambda *args: (batched(*args) ** 2).sum(), (0, 2, 3, 4)))(x, ids, *others)

    rng = np.random.default_rng(0)
    x, *others = (jnp.asarray(rng.normal(size=s), "f4") for s in ((2, 9, 4), (2, 9, 2), (3, 4, 6), (3, 6, 4)))
    ids = jnp.asarray(rng.integers(-1, 4, (2, 9, 2)))
    got = outcome(lambda *args: tm.mixture(expert, *args))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3), got, outcome(dense))


COMMON = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 16}
MODELS = {
    "qwen3_moe": {"moe_intermediate_size": 24, "num_experts": 6},
    "mixtral": {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 6},
}


def small_model(kind, implementation):
    torch.manual_seed(0)
    sizes = COMMON | MODELS[kind] | {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            torch.nn.init.normal_(parameter)
    return model


def loss_and_gradients(model, call=None):
    tokens = torch.arange(14).view(2, 7) * 3
    output = (call or model)(tokens, labels=tokens)
    return output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_matches_its_own_loop(kind):
    found = [loss_and_gradients(small_model(kind, implementation)) for implementation in ("tilemm", "eager")]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_a_block_of_experts_compiles_whole_with_the_backend():
    blocks = [small_model("qwen3_moe", way).model.layers[0].mlp for way in ("tilemm", "eager")]
    x = torch.randn(2, 7, 32, requires_grad=True)
    torch.compiler.reset()
    calls = torch.compile(blocks[0], backend=tilemm.torch.backend(device="cpu"), fullgraph=True), blocks[1]
    found = [
        torch.autograd.grad(call(x).square().sum(), [x, *own.parameters()])
        for call, own in zip(calls, blocks, strict=True)
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-2)


def test_a_changed_setting_counts_and_no_model_is_kept_alive():
    ours, theirs = (small_model("gpt_oss", way).model.layers[0].mlp for way in ("tilemm", "eager"))
    x = torch.randn(1, 7, 32)
    for ours.experts.limit in 7.0, 0.5:
        theirs.experts.limit = ours.experts.limit
        torch.testing.assert_close(ours(x)[0], theirs(x)[0], rtol=1e-4, atol=1e-4)
    weight = weakref.ref(ours.experts.down_proj)
    del ours
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_quantised_experts(format):
    def expert(x, up, down):
        gate, other = (x @ up.T).chunk(2, -1)
        return (F.silu(gate) * other) @ down.T

    torch.manual_seed(0)
    x, weights = torch.randn(9, 64, requires_grad=True), torch.rand(9, 2)
    ids, params = torch.randint(3, (9, 2)), [tm.quantize(torch.randn(3, 64, n).bfloat16(), format) for n in (64, 32)]
    results = [tm.mixture(expert, x, ids, weights, *own) for own in (params, [p.dequantize().float() for p in params])]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in results))
