"""Times fused functions inside frameworks' compilers, and inside real models. Needs a GPU, torch and transformers.

python tools/measure_models.py [compilers] [gpt2] [llama]
"""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

import tilemm as tm
from tilemm.backends.cuda.graphs import take_turns
from tilemm.bench.timing import host_microseconds

sys.path.append(str(Path(__file__).parents[1] / "examples"))
WHERE = {"device": "cuda", "dtype": torch.bfloat16}
BATCH, TOKENS = 8, 1024


def report(
    title: str, calls: Mapping[str, Callable[[], object]], repeats: int, wait: Callable[[object], object]
) -> None:
    """Wall time with no CUDA graph, so the host's share counts where it is the limit."""

    def run(call: Callable[[], object]) -> None:
        for _ in range(repeats - 1):
            call()
        wait(call())

    timers = {name: partial(host_microseconds, partial(run, call), 1, 1) for name, call in calls.items()}
    times = take_turns(timers, rounds=5, rest=0.02)
    print(f"{title}: " + ", ".join(f"{name} {time / repeats:.1f} us" for name, time in times.items()), flush=True)


def wait_for_torch(_: object) -> None:
    torch.cuda.synchronize()


def compilers() -> None:
    """Bias and GELU at 8192x3072x768, for eight sets of weights in one compiled function."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    dense = tm.fuse(lambda x, w, bias: tm.gelu(x @ w.T + bias))

    def eight(layer: Callable[..., object]) -> Callable[..., object]:
        return lambda x, weights, bias: [layer(x, w, bias) for w in weights]

    weights = [torch.randn(3072, 768, **WHERE) / 28 for _ in range(8)]
    args = torch.randn(BATCH * TOKENS, 768, **WHERE), weights, torch.randn(3072, **WHERE)
    in_torch = {"directly": eight(dense), "in torch.compile": torch.compile(eight(dense), fullgraph=True)}
    report("8 layers", {name: partial(f, *args) for name, f in in_torch.items()}, 12, wait_for_torch)
    own = eight(lambda x, w, bias: jax.nn.gelu(x @ w.T + bias, approximate=False))
    in_jax, args = {"in jax.jit": eight(dense), "XLA's own": own}, jax.tree.map(jax.dlpack.from_dlpack, args)
    report("8 layers", {name: partial(jax.jit(f), *args) for name, f in in_jax.items()}, 12, jax.block_until_ready)


def race(title: str, plain: torch.nn.Module, fused: torch.nn.Module, forward: Callable[..., torch.Tensor]) -> None:
    torch.compiler.reset()
    models = {"eager": plain, "tilemm": fused}
    calls = {name: (partial(forward, model), model) for name, model in models.items()}
    calls |= {f"{name}, compiled": (torch.compile(call), model) for name, (call, model) in calls.items()}

    def step(call: Callable[[], torch.Tensor], model: torch.nn.Module) -> None:
        model.zero_grad()
        (result := call()).backward(result.detach())

    with torch.no_grad():
        report(f"{title}, inference", {name: call for name, (call, _) in calls.items()}, 3, wait_for_torch)
    report(f"{title}, forward and backward", {n: partial(step, *pair) for n, pair in calls.items()}, 2, wait_for_torch)


def gpt2() -> None:
    from gpt2_fused import fuse_model
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(activation_function="gelu_pytorch_tanh", attn_implementation="sdpa")
    plain = GPT2LMHeadModel(config).to(**WHERE).eval()
    fuse_model(fused := copy.deepcopy(plain))
    tokens = torch.randint(config.vocab_size, (BATCH, TOKENS), device=WHERE["device"])
    race("GPT-2's blocks", plain, fused, lambda model: model.transformer(tokens, use_cache=False).last_hidden_state)
    race("GPT-2", plain, fused, lambda model: model(tokens, use_cache=False).logits)


def llama() -> None:
    from llama_mlp import gated_mlp
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(num_hidden_layers=1, intermediate_size=14336, num_key_value_heads=8, vocab_size=256)
    plain = LlamaModel(config).to(**WHERE).eval()
    block, linear = (fused := copy.deepcopy(plain)).layers[0], tm.fuse(lambda x, w: F.linear(x, w))
    block.mlp.forward = lambda x: gated_mlp(x, *block.mlp.parameters())
    for layer in block.self_attn.children():
        layer.forward = lambda x, layer=layer: linear(x, layer.weight)
    tokens = torch.randint(config.vocab_size, (BATCH, TOKENS), device=WHERE["device"])
    race("A Llama block", plain, fused, lambda model: model(tokens, use_cache=False).last_hidden_state)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (compilers, gpt2, llama)}
    for name in sys.argv[1:] or parts:
        parts[name]()
