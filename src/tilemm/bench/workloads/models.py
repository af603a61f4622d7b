"""The suite `models`: unchanged models of transformers and timm, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from tilemm.bench.suites import cut_size
from tilemm.bench.workloads.workload import COMPILED, EAGER, Tensor

_HEAD_WIDTH, _CACHED_TOKENS = 64, 1024


class Built(NamedTuple):
    model: Any
    call: Callable[[Any], Tensor]  # takes the model or a compiled form of it, and gives the loss or the logits


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[Model], Built]
    batch: int
    length: int
    layers: int
    trains: bool = False
    mode: str | None = None  # torch.compile's
    size_limit: int | None = None
    format: str | None = None  # of tilemm's weights. The peers get the same values in bfloat16.
    dtype, precision, layout = "bfloat16", "ieee", "NT"
    peers = (EAGER, COMPILED)
    flops = 0  # most of a model's are not tilemm's

    @property
    def shape(self) -> str:
        return f"{self.batch}x{self.length}"

    def cut(self, size: int) -> int:
        return cut_size(size, self.size_limit) if self.size_limit else size

    def cut_down(self, limit: int) -> Model:
        return replace(self, batch=min(self.batch, 2), length=min(self.length, 16), layers=1, size_limit=limit)


def _language_model(workload: Model, task: str, kind: str, width: int, **sizes: Any) -> Any:
    import transformers

    width = max(_HEAD_WIDTH, workload.cut(width) // _HEAD_WIDTH * _HEAD_WIDTH)
    shared = {"hidden_size": width, "num_attention_heads": width // _HEAD_WIDTH, "num_hidden_layers": workload.layers}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **shared, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation="sdpa")


def _on_tokens(workload: Model, model: Any, **inputs: Any) -> Built:
    tokens = torch.randint(model.config.vocab_size, (workload.batch, workload.length))
    if workload.trains:
        return Built(model, lambda call: call(tokens, labels=tokens, **inputs).loss)
    return Built(model, lambda call: call(tokens, **inputs).logits)


def _llama_model(workload: Model) -> Any:
    sizes = {"intermediate_size": workload.cut(8192), "vocab_size": workload.cut(128256), "tie_word_embeddings": True}
    key_value_heads = 1 if workload.size_limit else 8
    return _language_model(workload, "CausalLM", "llama", 2048, num_key_value_heads=key_value_heads, **sizes)


def _llama(workload: Model) -> Built:
    return _on_tokens(workload, _llama_model(workload), use_cache=False)


def _gpt2(workload: Model) -> Built:
    model = _language_model(workload, "CausalLM", "gpt2", 768, vocab_size=workload.cut(50257))
    return _on_tokens(workload, model, use_cache=False)


def _bert(workload: Model) -> Built:
    sizes = {"intermediate_size": workload.cut(3072), "vocab_size": workload.cut(30522)}
    model = _language_model(workload, "MaskedLM", "bert", 768, **sizes)
    # Without real padding, torch.compile runs attention as float32 products.
    lengths = torch.randint(workload.length // 2, workload.length + 1, (workload.batch, 1))
    return _on_tokens(workload, model, attention_mask=(torch.arange(workload.length) < lengths).long())


def _vit(workload: Model) -> Built:
    import timm

    model = timm.create_model("vit_base_patch16_224", depth=workload.layers)
    images, labels = torch.randn(workload.batch, 3, 224, 224).bfloat16(), torch.randint(1000, (workload.batch,))
    if workload.trains:
        return Built(model, lambda call: torch.nn.functional.cross_entropy(call(images), labels))
    return Built(model, lambda call: call(images))


def decoding(workload: Model) -> Built:
    import transformers

    model = _llama_model(workload).bfloat16()
    cache = transformers.StaticCache(config=model.config, max_cache_len=workload.cut(_CACHED_TOKENS))
    tokens = torch.randint(model.config.vocab_size, (workload.batch, 1))
    with torch.no_grad():
        model(tokens, past_key_values=cache)  # which allocates it

    def call(forward: Any) -> Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(1)  # so that each call decodes the same place
        return forward(tokens, past_key_values=cache).logits

    return Built(model, call)


_WHOLE = {
    "Llama 1B": partial(Model, build=_llama, batch=4, length=2048, layers=16),
    "GPT-2": partial(Model, build=_gpt2, batch=16, length=1024, layers=12),
    "BERT": partial(Model, build=_bert, batch=32, length=512, layers=12),
    "ViT": partial(Model, build=_vit, batch=128, length=197, layers=12),
}
WORKLOADS = [
    *(
        model(f"{name}, {'training' if trains else 'inference'}", trains=trains)
        for name, model in _WHOLE.items()
        for trains in (True, False)
    ),
    *(
        Model(f"decoding {batch}{where}", decoding, batch, 1, 4, mode=mode)
        for where, mode in ((" in a CUDA graph", "reduce-overhead"), (" with no graph", None))
        for batch in (1, 16)
    ),
]
