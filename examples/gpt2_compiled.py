"""Compiles transformers' GPT-2 as it is, and shows what is fused and that it writes the same text.

python examples/gpt2_compiled.py [cpu|cuda]    # downloads distilbert/distilgpt2
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilemm.torch

MODEL = "distilbert/distilgpt2"


def main(device="cpu"):
    torch.set_float32_matmul_precision("high")  # on a GPU, exact float32 is left to cuBLAS
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).eval()
    prompt = tokenizer("The lighthouse keeper counted the ships each night, and", return_tensors="pt").to(device)

    def write():
        settings = {"max_new_tokens": 12, "do_sample": False, "use_cache": False}
        return tokenizer.decode(model.generate(**prompt, **settings, pad_token_id=tokenizer.eos_token_id)[0])

    with torch.no_grad():
        print(tilemm.torch.explain(model.transformer.h[0].mlp, torch.ones(8, 1024, 768, device=device)))
    original = write()
    # `model.compile(backend="tilemm")` works too. Identical blocks share one compile, so this is ready sooner.
    for block in model.transformer.h:
        block.compile(backend=tilemm.torch.backend(device=device), dynamic=True)
    print(text := write())
    if text != original:
        sys.exit(f"The original wrote: {original}")
    print("It matches transformers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
