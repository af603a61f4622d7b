"""One rank of test_dtensors.py. It compares each function and its gradients with torch on whole tensors."""

import itertools
import random
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
from crossed import features
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils._pytree import tree_map

import tilemm as tm
import tilemm.torch


def dense(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def mlp(x, w, bias):
    return (F.gelu(F.linear(x, w, bias)) @ w + x) / x.shape[0]


def loss(x, w, bias):
    z = x @ w.T
    return z.logsumexp(dim=-1) - (z * bias).mean(), z.argmax(dim=-1), z.amin(dim=0), z.max(dim=1).values


def views(x, w, bias):
    z = torch.softmax(x @ w.T, dim=-1)
    return z[1:, ::2].T * bias[::2, None] + (x @ x.T)[0, 1:] + x.square().sum() * bias[2], w[0] @ x.T


def causal(x, w, bias):
    z = x @ w.T
    return z.tril() if type(z) is torch.Tensor else tm.where(tm.col_index(z) <= tm.row_index(z), z, 0)


def heads(x, w, bias):
    """The columns are 8, so that ranks can keep their own heads."""
    z = F.linear(x, torch.cat((w[:6], 2 * w[7:]))).view(7, 4, 2).transpose(0, 1)
    turned = z * bias[:2] + torch.stack((-z[..., 1], z[..., 0]), dim=-1)
    return turned.transpose(0, 1).flatten(1) @ w[1:], torch.einsum("htd,hsd->ts", z, turned), x.reshape(2, -1) * 2


def made(x, w, bias):
    z = F.rms_norm(x, (4,), bias[:4], 1e-6) @ w.T
    z[1:, ::2] = bias[::2]
    return z.triu(1) + bias.expand(2, 7, 9), z.var(dim=0), x.repeat(2, 3), torch.zeros_like(z)


def gathers(x, w, bias):
    z, labels = x @ w.T, torch.arange(7, device=x.device) ** 2 % 9
    sums = w.index_add(0, labels, x)
    return F.cross_entropy(z, labels, label_smoothing=0.1), w[z.argmax(dim=1)] * x, z[:, labels], sums


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def check(function, mesh, whole, placements):
    parts = [
        distribute_tensor(t.detach(), mesh, p, src_data_rank=None).requires_grad_()
        for t, p in zip(whole, placements, strict=True)
    ]
    found, expected = [r.full_tensor() for r in as_tuple(tm.fuse(function)(*parts))], as_tuple(function(*whole))
    ours, theirs = (
        torch.autograd.grad(sum(r.sin().sum() for r in results if r.requires_grad), leaves, allow_unused=True)
        for results, leaves in ((found, parts), (expected, whole))
    )
    ours = [None if gradient is None else gradient.full_tensor() for gradient in ours]
    torch.testing.assert_close(
        (*found, *ours), (*expected, *theirs), msg=lambda text: f"{function.__name__} {placements}: {text}"
    )


def collectives(function, *parts):
    with CommDebugMode() as mode:
        result = tm.fuse(function)(*parts)
    return result.placements, mode.get_total_counts()


def main(store, rank, *shape):
    shape = tuple(map(int, shape))
    world = torch.Size(shape).numel()
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world, int(rank))
    mesh = init_device_mesh("cpu", shape)
    torch.manual_seed(0)
    whole = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((7, 4), (9, 4), (9,))]
    each = [list(itertools.product([Replicate(), *map(Shard, range(t.ndim))], repeat=len(shape))) for t in whole]
    combinations = list(itertools.product(*each))
    for function in (dense, mlp, loss, views, causal, heads, made, gathers):
        for placements in random.Random(0).sample(combinations, 18 if world == 2 else 6):
            check(function, mesh, whole, placements)
    check_dropout(mesh, whole[0].detach(), each[0])
    if len(shape) == 1:
        check_two_ranks(mesh, whole)
    distributed.destroy_process_group()


def check_dropout(mesh, x, all_placements):
    """The mask is that of a whole tensor, and ranks that are seeded apart agree on it."""
    drop = tm.fuse(lambda x: F.dropout(x @ x.T, 0.5))
    torch.manual_seed(1)
    expected = drop(x)
    assert 0 < expected.count_nonzero() < expected.numel()
    for placements in all_placements:
        torch.manual_seed(1)
        torch.testing.assert_close(drop(distribute_tensor(x, mesh, placements)).full_tensor(), expected)
    torch.manual_seed(distributed.get_rank())
    own = drop(distribute_tensor(x, mesh, all_placements[0])).to_local()
    distributed.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)


def check_two_ranks(mesh, whole):
    def parts(*placements, tensors=whole):
        return [distribute_tensor(t.detach(), mesh, [p]) for t, p in zip(tensors, placements, strict=True)]

    assert collectives(dense, *parts(Shard(0), Replicate(), Replicate())) == ((Shard(0),), 0)
    assert collectives(dense, *parts(Replicate(), Shard(0), Shard(0))) == ((Shard(1),), 0)
    assert collectives(dense, *parts(Shard(1), Shard(1), Replicate())) == ((Replicate(),), 1)
    assert collectives(mlp, *parts(Replicate(), Shard(0), Shard(0))) == ((Replicate(),), 1)
    even = whole[0], whole[1][1:]
    split_heads = collectives(lambda x, w: (x @ w.T).view(7, 4, 2).tril(), *parts(Replicate(), Shard(0), tensors=even))
    assert split_heads == ((Shard(1),), 0)

    # Each rank's partial sum is beyond float16, and the two cancel.
    x, w = torch.full((2, 512), 16.0).half(), torch.full((2, 512), 16.0).half()
    w[:, 256:] = -16
    assert not tm.fuse(lambda x, w: x @ w.T)(*parts(Shard(1), Shard(1), tensors=(x, w))).full_tensor().any()

    halves = DTensor.from_local(whole[0].detach() / 2, mesh, [Partial()])
    split = parts(Shard(1), Shard(1), Replicate())
    compiled = torch.compile(tm.fuse(dense), fullgraph=True, backend="aot_eager")
    for got in (tm.fuse(dense)(halves, *split[1:]), compiled(*split)):
        torch.testing.assert_close(got.full_tensor(), dense(*whole))
    with pytest.raises(tm.DTypeError, match="DTensors and plain tensors"):
        tm.matmul(split[0], whole[1].T)
    with pytest.raises(tm.TraceError, match="first gradients only"):
        leaf = split[0].detach().requires_grad_()
        torch.autograd.grad(tm.fuse(dense)(leaf, *split[1:]).full_tensor().sum(), leaf, create_graph=True)
    check_a_gradient_that_is_still_on_its_way(mesh, whole)
    check_experts(mesh)
    check_features(mesh)
    check_quantising(mesh)


def check_experts(mesh):
    def layer(*args):
        return tm.mixture(lambda x, up, down: F.silu(x @ up) @ down, *args)

    torch.manual_seed(0)
    ids = torch.randint(-1, 6, (7, 2))
    floats = [torch.randn(shape, dtype=torch.float64) for shape in ((7, 4), (7, 2), (5, 4, 6), (5, 6, 4))]

    def outcome(function, x, ids, *others):
        result = function(x.requires_grad_(), ids, *(one.requires_grad_() for one in others))
        return result, *torch.autograd.grad((result * result).sum(), (x, *others))

    expected = outcome(layer, floats[0], ids, *floats[1:])
    for function, tokens, experts in (
        (layer, Shard(0), Shard(0)),
        (layer, Replicate(), Shard(0)),
        (layer, Shard(0), Replicate()),
        (tm.fuse(layer), Shard(0), Shard(0)),
    ):
        given = zip((floats[0], ids, *floats[1:]), (tokens, tokens, tokens, experts, experts), strict=True)
        got = outcome(function, *(distribute_tensor(one.detach(), mesh, [placement]) for one, placement in given))
        torch.testing.assert_close([one.full_tensor() for one in got], list(expected))
        assert function is not layer or got[0].placements == (tokens,)


def check_features(mesh):
    def divided(args, axes):
        def one(tensor, axis):
            return distribute_tensor(tensor, mesh, [Replicate() if axis is None else Shard(axis)], src_data_rank=None)

        return [tree_map(partial(one, axis=axis), arg) for arg, axis in zip(args, axes, strict=False)]

    def compare(function, feature, axes):
        got = features.outcome(lambda *args: [r.full_tensor() for r in function(*args)], divided(feature.made(), axes))
        got = [one.full_tensor() if isinstance(one, DTensor) else one for one in got]
        torch.testing.assert_close(got, feature.expected(), rtol=1e-9, atol=1e-9)

    for feature in features.FEATURES.values():
        for axes in itertools.repeat(0), itertools.repeat(-1), itertools.chain([None], itertools.repeat(0)):
            compare(tm.fuse(feature.function), feature, axes)

    experts = features.FEATURES["quantised experts"]
    compare(experts.function, experts, itertools.repeat(0))
    x, ids, weights, up, down = divided(experts.made(), itertools.repeat(0))
    assert experts.function(x, ids, weights, up, down)[0].placements == (Shard(0),)
    with pytest.raises(tm.DTypeError, match="must be integers"):
        experts.function(x, ids.float(), weights, up, down)
    with pytest.raises(tm.ShapeError, match="an entry for each expert"):
        experts.function(x, ids, weights, up, *divided([torch.ones(3, 6, 32)], [0]))
    with pytest.raises(tm.TraceError, match="first gradients only"):
        torch.func.vmap(lambda row: tm.topk(row, 2))(x)


def check_quantising(mesh):
    layer = tm.fuse(lambda x, w: x @ tm.quantize(w, "int8").T)
    whole = [torch.linspace(-1, 2, 8 * rows).view(rows, 8) for rows in (4, 6)]
    x, w = (distribute_tensor(one, mesh, [Shard(1)]) for one in whole)
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_(), w).full_tensor().sum(), x)
    torch.testing.assert_close(gradient.full_tensor(), tm.quantize(whole[1], "int8").dequantize().sum(0).expand(4, 8))
    with pytest.raises(tm.TraceError, match="gradients do not pass through"):
        layer(x, w.requires_grad_())
    with pytest.raises(tm.DTypeError, match="out of the parallel plan"):
        parallelize_module(tilemm.torch.quantize(torch.nn.Linear(8, 4), "int8"), mesh, RowwiseParallel())


def check_a_gradient_that_is_still_on_its_way(mesh, whole):
    """After this layer, a plain tensor's gradient is an AsyncCollectiveTensor."""
    layer = torch.nn.Linear(9, 4, dtype=torch.float64)
    parallelize_module(layer, mesh, ColwiseParallel(input_layouts=Shard(0)))
    gradients = [torch.autograd.grad(layer(f(*whole)).square().sum(), whole) for f in (tm.fuse(dense), dense)]
    torch.testing.assert_close(*gradients)


if __name__ == "__main__":
    main(*sys.argv[1:])
