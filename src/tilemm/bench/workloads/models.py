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


def _language_model(row: Model, task: str, kind: str, width: int, **sizes: Any) -> Any:
    import transformers

    width = max(_HEAD_WIDTH, row.cut(width) // _HEAD_WIDTH * _HEAD_WIDTH)
    shared = {"hidden_size": width, "num_attention_heads": width // _HEAD_WIDTH, "num_hidden_layers": row.layers}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **shared, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation="sdpa")


def _on_tokens(row: Model, model: Any, **inputs: Any) -> Built:
    tokens = torch.randint(model.config.vocab_size, (row.batch, row.length))
    if row.trains:
        return Built(model, lambda call: call(tokens, labels=tokens, **inputs).loss)
    return Built(model, lambda call: call(tokens, **inputs).logits)


def _llama_model(row: Model) -> Any:
    sizes = {"intermediate_size": row.cut(8192), "vocab_size": row.cut(128256), "tie_word_embeddings": True}
    return _language_model(row, "CausalLM", "llama", 2048, num_key_value_heads=1 if row.size_limit else 8, **sizes)


def _llama(row: Model) -> Built:
    return _on_tokens(row, _llama_model(row), use_cache=False)


def _gpt2(row: Model) -> Built:
    return _on_tokens(row, _language_model(row, "CausalLM", "gpt2", 768, vocab_size=row.cut(50257)), use_cache=False)


def _bert(row: Model) -> Built:
    model = _language_model(row, "MaskedLM", "bert", 768, intermediate_size=row.cut(3072), vocab_size=row.cut(30522))
    # Without real padding, torch.compile runs attention as float32 products.
    lengths = torch.randint(row.length // 2, row.length + 1, (row.batch, 1))
    return _on_tokens(row, model, attention_mask=(torch.arange(row.length) < lengths).long())


def _vit(row: Model) -> Built:
    import timm

    model = timm.create_model("vit_base_patch16_224", depth=row.layers)
    images, labels = torch.randn(row.batch, 3, 224, 224).bfloat16(), torch.randint(1000, (row.batch,))
    if row.trains:
        return Built(model, lambda call: torch.nn.functional.cross_entropy(call(images), labels))
    return Built(model, lambda call: call(images))


def decoding(row: Model) -> Built:
    import transformers

    model = _llama_model(row).bfloat16()
    cache = transformers.StaticCache(config=model.config, max_cache_len=row.cut(_CACHED_TOKENS))
    tokens = torch.randint(model.config.vocab_size, (row.batch, 1))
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
