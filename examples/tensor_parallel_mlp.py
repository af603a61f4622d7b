"""An MLP whose weights are divided among devices: two fused kernels on each, and one all-reduce of float32 sums.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_mlp.py    # on GPUs if there are any
"""

import os

import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional as F

import tilemm as tm


def mlp(x, up, up_bias, down, down_bias):
    return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    shapes = (256, 128), (512, 128), (512,), (128, 512), (128,)
    whole = [(torch.randn(shape) / 8).to(device, torch.bfloat16) for shape in shapes]
    placements = Replicate(), Shard(0), Shard(0), Shard(1), Replicate()
    parts = [distribute_tensor(t, mesh, [p]).requires_grad_() for t, p in zip(whole, placements, strict=True)]
    wide = [tensor.double().requires_grad_() for tensor in whole]

    ours, theirs = tm.fuse(mlp)(*parts), mlp(*wide)
    found = ours, *torch.autograd.grad(ours.square().sum(), parts)
    for got, exact in zip(found, (theirs, *torch.autograd.grad(theirs.square().sum(), wide)), strict=True):
        torch.testing.assert_close(got.full_tensor().double(), exact, rtol=0.02, atol=0.03 * exact.std().item())
    if distributed.get_rank() == 0:
        print(f"On {mesh.size()} ranks, it matches one device in float64.")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
