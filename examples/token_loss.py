"""A language model's loss for each token, and its gradients, in the time of three products.

python examples/token_loss.py [cpu|cuda]
"""

import sys

import torch
from torch.nn import functional as F

import tilemm as tm

IGNORED = -100


@tm.fuse
def token_loss(hidden, embedding, labels):
    return tm.cross_entropy(hidden @ embedding.T, labels, ignore_index=IGNORED, reduction="none")


def main(device="cpu"):
    torch.manual_seed(0)
    hidden = torch.randn(2, 300, 64, device=device).bfloat16().requires_grad_()
    embedding = (torch.randn(50257, 64, device=device) / 4).bfloat16().requires_grad_()
    labels = torch.randint(len(embedding), hidden.shape[:2], device=device)
    labels[:, :5] = IGNORED
    print(token_loss.explain(hidden, embedding, labels))

    wide = [tensor.detach().double().requires_grad_() for tensor in (hidden, embedding)]
    ours = token_loss(hidden, embedding, labels)
    theirs = F.cross_entropy(F.linear(*wide).mT, labels, ignore_index=IGNORED, reduction="none")
    torch.testing.assert_close(ours.double(), theirs, rtol=1e-5, atol=1e-5)
    gradients = torch.autograd.grad(ours.mean(), (hidden, embedding)), torch.autograd.grad(theirs.mean(), wide)
    for got, expected in zip(*gradients, strict=True):
        # Each row, to bfloat16's precision.
        assert ((got - expected).norm(dim=-1) <= 0.01 * expected.norm(dim=-1)).all()
    print("It matches cross_entropy.")


if __name__ == "__main__":
    main(*sys.argv[1:])
