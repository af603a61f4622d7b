"""One of two ranks of test_with_inductor.py. DDP and FSDP2 must give the gradients of the whole batch."""

import copy
import sys
from datetime import timedelta

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn import functional as F

import tilemm.torch

WIDTH = 512  # a weight fills DDP's smallest bucket, so that Dynamo splits the graph


class Layer(nn.Linear):
    """A class of our own, since `module.compile` skips torch's."""

    def forward(self, x):
        return F.silu(F.linear(x, self.weight, self.bias))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(WIDTH, WIDTH), Layer(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, 11)

    def forward(self, x, labels):
        logits = self.head(self.layers(x))
        return F.cross_entropy(logits, labels), logits


def main(store, rank):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(minutes=4), 2, rank)
    torch.manual_seed(0)
    plain, x, labels = Model(), torch.randn(2, 6, WIDTH), torch.randint(11, (2, 6))
    replicated, sharded = copy.deepcopy(plain), copy.deepcopy(plain)
    plain(x.flatten(0, 1), labels.flatten())[0].backward()
    expected, backend = [weight.grad for weight in plain.parameters()], tilemm.torch.backend(device="cpu")
    calls, direct = [], torch.ops.tilemm.fused_directly
    torch.ops.tilemm.fused_directly = lambda *args: calls.append(1) or direct(*args)

    buckets = nn.parallel.DistributedDataParallel(replicated, bucket_cap_mb=1)
    torch.compile(buckets, backend=backend)(x[rank], labels[rank])[0].backward()
    torch.testing.assert_close([weight.grad for weight in replicated.parameters()], expected)
    assert len(calls) >= 7

    calls.clear()
    for module in (*sharded.layers, sharded):
        module.compile(backend=backend)
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    sharded(x[rank], labels[rank])[0].backward()
    torch.testing.assert_close([weight.grad.full_tensor() for weight in sharded.parameters()], expected)
    assert len(calls) >= 7
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
