"""Swaps GPT-2's linear layers and MLPs for fused functions, and shows that it writes the same text.

python examples/gpt2_fused.py [cpu|cuda]    # downloads openai-community/gpt2
"""

import sys

import torch
from patching import FusedLinear, are_bare, swap_classes
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.pytorch_utils import Conv1D

import tilemm as tm

MODEL = "openai-community/gpt2"


@tm.fuse
def linear(x, weight, bias):
    return x @ weight + bias


@tm.fuse
def mlp(x, up, up_bias, down, down_bias):
    return linear(tm.gelu(linear(x, up, up_bias), approximate="tanh"), down, down_bias)


class FusedConv1D(Conv1D):
    def forward(self, x):
        return linear(x, self.weight, self.bias)


class FusedMLP(GPT2MLP):
    def forward(self, x):
        up, down = self.c_fc, self.c_proj
        if not are_bare(FusedConv1D, up, down):
            return super().forward(x)
        return self.dropout(mlp(x, up.weight, up.bias, down.weight, down.bias))


def fuse_model(model):
    swap_classes(model, (FusedConv1D, FusedMLP, FusedLinear))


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
