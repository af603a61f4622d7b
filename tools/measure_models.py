"""Times fused functions inside frameworks' compilers, and inside real models. Needs a GPU, torch, JAX and transformers.

python tools/measure_models.py docs/results/models.json
"""

from __future__ import annotations

import copy
import json
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import tilemm as tm
from tilemm.backends.cuda import driver
from tilemm.backends.cuda.graphs import take_turns
from tilemm.bench.machine import describe_machine
from tilemm.bench.timing import host_microseconds

sys.path.append(str(Path(__file__).parents[1] / "examples"))
WHERE = {"device": "cuda", "dtype": torch.bfloat16}
BATCH, TOKENS = 8, 1024


class Race(NamedTuple):
    calls: Mapping[str, Callable[[], object]]
    repeats: int
    units: int = 1  # in one call
    wait: Callable[[object], object] = lambda _: torch.cuda.synchronize()

    def run(self) -> dict[str, float]:
        """Microseconds of wall time with no CUDA graph, so the host's share counts where it is the limit."""

        def repeat(call: Callable[[], object]) -> None:
            for _ in range(self.repeats - 1):
                call()
            self.wait(call())

        timers = {name: partial(host_microseconds, partial(repeat, call), 1, 1) for name, call in self.calls.items()}
        return {name: time / self.repeats / self.units for name, time in take_turns(timers, 9, 0.05).items()}


def layer_in_compilers(layers: int) -> Race:
    """Bias and GELU at 8192x3072x768, for several sets of weights in one compiled function."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    def several(layer: Callable[..., object]) -> Callable[..., object]:
        return lambda x, weights, bias: [layer(x, w, bias) for w in weights]

    dense = several(tm.fuse(lambda x, w, bias: tm.gelu(x @ w.T + bias)))
    own = several(lambda x, w, bias: jax.nn.gelu(x @ w.T + bias, approximate=False))
    weights = [torch.randn(3072, 768, **WHERE) / 28 for _ in range(layers)]
    args = torch.randn(BATCH * TOKENS, 768, **WHERE), weights, torch.randn(3072, **WHERE)
    in_jax = jax.tree.map(jax.dlpack.from_dlpack, args)
    calls = {
        "directly": partial(dense, *args),
        "in torch.compile": partial(torch.compile(dense, fullgraph=True), *args),
        "in jax.jit": partial(jax.jit(dense), *in_jax),
        "XLA's own": partial(jax.jit(own), *in_jax),
    }
    return Race(
        calls, 192 // layers, layers, lambda results: (jax.block_until_ready(results), torch.cuda.synchronize())
    )


def model_race(plain: torch.nn.Module, fused: torch.nn.Module, forward: Callable[..., object], trains: bool) -> Race:
    def step(call: Callable[[], torch.Tensor], model: torch.nn.Module) -> None:
        with torch.set_grad_enabled(trains):
            result = call()
        if trains:
            result.backward(result.detach())
            model.zero_grad()

    torch.compiler.reset()
    calls = {}
    for name, model in (("eager", plain), ("tilemm", fused)):
        calls[name] = partial(step, partial(forward, model), model)
        calls[f"{name}, compiled"] = partial(step, torch.compile(partial(forward, model)), model)
    return Race(calls, 2 if trains else 4)


def gpt2(whole: bool, trains: bool) -> Race:
    from gpt2_fused import fuse_model
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(activation_function="gelu_pytorch_tanh", attn_implementation="sdpa")
    with torch.device(WHERE["device"]):
        plain = GPT2LMHeadModel(config).to(**WHERE).eval()
    fuse_model(fused := copy.deepcopy(plain))
    tokens = torch.randint(config.vocab_size, (BATCH, TOKENS), device=WHERE["device"])
    if whole:
        return model_race(plain, fused, lambda model: model(tokens, use_cache=False).logits, trains)
    embedded = plain.transformer.wte(tokens).detach()

    def blocks(model: torch.nn.Module) -> torch.Tensor:
        hidden = embedded
        for block in model.transformer.h:
            hidden = block(hidden)
        return hidden

    return model_race(plain, fused, blocks, trains)


def in_graphs(race: Race) -> Race:
    """With the host's time taken out."""
    graphs = {name: torch.cuda.CUDAGraph() for name in race.calls}
    for name, call in race.calls.items():
        call()
        with torch.cuda.graph(graphs[name]):
            call()
    # Each replay holds its call, since a graph does not keep the weights alive.
    replays = {name: partial(lambda graph, _: graph.replay(), graphs[name], call) for name, call in race.calls.items()}
    return race._replace(calls=replays)


def llama(trains: bool) -> Race:
    from llama_mlp import gated_mlp
    from patching import FusedLinear, are_bare, swap_classes
    from transformers import LlamaConfig, LlamaModel
    from transformers.models.llama.modeling_llama import LlamaMLP

    class FusedMLP(LlamaMLP):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            layers = self.gate_proj, self.up_proj, self.down_proj
            if not are_bare(FusedLinear, *layers):
                return super().forward(x)
            return gated_mlp(x, *(layer.weight for layer in layers))

    config = LlamaConfig(num_hidden_layers=1, intermediate_size=14336, num_key_value_heads=8, vocab_size=256)
    with torch.device(WHERE["device"]):
        plain = LlamaModel(config).to(**WHERE).eval()
    swap_classes(fused := copy.deepcopy(plain), (FusedLinear, FusedMLP))
    tokens = torch.randint(config.vocab_size, (BATCH, TOKENS), device=WHERE["device"])
    return model_race(plain, fused, lambda model: model(tokens, use_cache=False).last_hidden_state, trains)


MODELS = {"GPT-2's blocks": partial(gpt2, False), "GPT-2": partial(gpt2, True), "a Llama block": llama}
PARTS = {
    **{f"a layer, of {count} in a call": partial(layer_in_compilers, count) for count in (8, 32)},
    "GPT-2's blocks, inference in a CUDA graph": lambda: in_graphs(gpt2(False, False)),
} | {
    f"{name}, {'training' if trains else 'inference'}": partial(make, trains)
    for name, make in MODELS.items()
    for trains in (False, True)
}

if __name__ == "__main__":
    found = {name: make().run() for name, make in PARTS.items()}
    text = json.dumps({"machine": describe_machine(driver.device(0)), "microseconds": found}, indent=1)
    Path(sys.argv[1]).write_text(f"{text}\n")
