"""Llama's gated MLP as two kernels, beside transformers' own module: the result and every gradient.

python examples/llama_mlp.py [cpu|cuda]
"""

import sys

import torch
from torch.nn import functional as F

import tilemm as tm


@tm.fuse
def gated_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def main(device="cpu"):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaMLP

    torch.manual_seed(0)
    module = LlamaMLP(LlamaConfig(hidden_size=256, intermediate_size=688)).to(device, torch.bfloat16).double()
    x, upstream = torch.randn(2, 4, 50, 256, device=device).bfloat16().double()
    wide = [x.requires_grad_(), module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight]
    short = [tensor.detach().bfloat16().requires_grad_() for tensor in wide]
    print(gated_mlp.explain(*short))

    ours, theirs = gated_mlp(*short), module(x)
    found = ours, *torch.autograd.grad(ours, short, upstream.bfloat16())
    exact = theirs, *torch.autograd.grad(theirs, wide, upstream)
    for got, expected in zip(found, exact, strict=True):
        torch.testing.assert_close(got.double(), expected, rtol=0.01, atol=0.03 * expected.std().item())
    print("In bfloat16, it matches LlamaMLP in float64.")


if __name__ == "__main__":
    main(*sys.argv[1:])
