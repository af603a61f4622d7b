"""Swaps GPT-2's linear layers and MLPs for fused functions, and shows that it writes the same text.

python examples/gpt2_fused.py [cpu|cuda]    # downloads openai-community/gpt2
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilemm as tm

MODEL = "openai-community/gpt2"


@tm.fuse
def linear(x, weight, bias):
    return x @ weight + bias


@tm.fuse
def mlp(x, up, up_bias, down, down_bias):
    return linear(tm.gelu(linear(x, up, up_bias), approximate="tanh"), down, down_bias)


def fuse_blocks(blocks):
    for block in blocks:
        weights, dropout = [*block.mlp.c_fc.parameters(), *block.mlp.c_proj.parameters()], block.mlp.dropout
        block.mlp.forward = lambda x, weights=weights, dropout=dropout: dropout(mlp(x, *weights))
        for layer in (block.attn.c_attn, block.attn.c_proj):
            layer.forward = lambda x, weight=layer.weight, bias=layer.bias: linear(x, weight, bias)


def fuse_model(model):
    fuse_blocks(model.transformer.h)
    model.lm_head.forward = lambda x: tm.matmul(x, model.lm_head.weight.T)


def main(device="cpu"):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).eval()
    prompt = tokenizer("The lighthouse keeper counted the ships each night, and", return_tensors="pt").to(device)

    def write():
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(tokens[0])

    original = write()
    fuse_model(model)
    print(text := write())
    if text != original:
        sys.exit(f"The original wrote: {original}")
    print("It matches transformers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
