"""Reshapes, joins, gathers, norms and losses under each framework's compiler and transforms."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

import tilemm as tm
import tilemm.torch

WORDS, WIDTH, HEAD = 11, 8, 4


def in_torch(table, w, ids, cache):
    x = F.rms_norm(F.embedding(ids, table), (WIDTH,), eps=1e-6)
    q = F.linear(x, w).view(*ids.shape, -1, HEAD).transpose(1, 2)
    k = torch.cat((cache, torch.cat((-q[..., HEAD // 2 :], q[..., : HEAD // 2]), dim=-1)), dim=2)
    scores = torch.einsum("bhtd,bhsd->bhts", q, k).tril(1)
    mixed = F.layer_norm((scores @ k).transpose(1, 2).reshape(-1, WIDTH), (WIDTH,))
    return F.cross_entropy(mixed @ table.T, ids.flatten(), label_smoothing=0.1), k


def in_tilemm(table, w, ids, cache):
    """The same, in the words that every library's arrays take."""
    q = (tm.rms_norm(table[ids]) @ w.T).reshape((*ids.shape, -1, HEAD))
    q = tm.einsum("bthd->bhtd", q)
    k = tm.concatenate((cache, tm.concatenate((-q[..., HEAD // 2 :], q[..., : HEAD // 2]), -1)), 2)
    scores = tm.einsum("bhtd,bhsd->bhts", q, k)
    scores = tm.where(tm.col_index(scores) <= tm.row_index(scores) + 1, scores, 0)
    mixed = tm.layer_norm(tm.einsum("bhts,bhsd->bthd", scores, k).reshape((-1, WIDTH)))
    return tm.cross_entropy(mixed @ table.T, ids.reshape((-1,)), label_smoothing=0.1), k


def arguments(batch=2, tokens=5, past=3, seed=0):
    torch.manual_seed(seed)
    shapes = (WORDS, WIDTH), (WIDTH, WIDTH), (batch, WIDTH // HEAD, past, HEAD)
    table, w, cache = (torch.randn(shape, requires_grad=True) for shape in shapes)
    return table, w, torch.randint(WORDS, (batch, tokens)), cache


def outcome(function, args):
    """The loss, the keys, and the gradients of the floats."""
    loss, k = function(*args)
    return [loss.detach(), k.detach(), *torch.autograd.grad(loss + k.sum(), [args[0], args[1], args[3]])]


def assert_as_torch(found, args):
    found = [torch.tensor(np.asarray(one)) for one in found]
    torch.testing.assert_close(found, outcome(in_torch, args), rtol=1e-3, atol=1e-4)


def test_compiled_once_for_many_sizes():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(tm.fuse(in_torch), backend=counter, dynamic=True, fullgraph=True)
    for sizes in ((3, 5, 7), (6, 5, 12), (5, 5, 9)):
        args = arguments(*sizes)
        assert_as_torch(outcome(compiled, args), args)
    assert counter.frame_count == 1
    for sizes in ((1, 1, 4), (3, 9, 2)):
        args = arguments(*sizes)
        assert_as_torch(outcome(compiled, args), args)


def test_exported_with_a_free_batch_and_loaded(tmp_path):
    class Model(torch.nn.Module):
        forward = staticmethod(tm.fuse(in_torch))

    batch = {0: torch.export.Dim("batch", min=2, max=64)}
    exported = torch.export.export(Model(), arguments(batch=3), dynamic_shapes=(None, None, batch, batch))
    torch.export.save(exported, tmp_path / "model.pt2")
    args = arguments(batch=7)
    assert_as_torch(outcome(torch.export.load(tmp_path / "model.pt2").module(), args), args)


def test_compiled_dropout_draws_anew_and_keeps_its_mask_for_the_gradient():
    torch.compiler.reset()
    drop = torch.compile(tm.fuse(lambda x: F.dropout(x, 0.5)), backend="aot_eager", dynamic=True, fullgraph=True)
    x = torch.ones(16, 16, requires_grad=True)
    first, second = drop(x), drop(x)
    assert first.unique().tolist() == [0, 2] and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_under_jax_jit_grad_and_vmap():
    jax = pytest.importorskip("jax")
    fused = tm.fuse(in_tilemm)

    def total(*args):
        loss, k = fused(*args)
        return loss + k.sum(), (loss, k)

    def both(*args):
        gradients, results = jax.grad(total, (0, 1, 3), has_aux=True)(*args)
        return [*results, *gradients]

    table, w, *_ = arguments()
    samples = [(table, w, *arguments(seed=seed)[2:]) for seed in range(3)]
    arrays = [[jax.numpy.asarray(t.detach().numpy()) for t in args] for args in samples]
    assert_as_torch(jax.jit(both)(*arrays[0]), samples[0])
    stacked = [jax.numpy.stack(column) for column in zip(*arrays, strict=True)]
    for axes in ((None, None, 0, 0), (0, 0, 0, 0)):
        found = jax.jit(jax.vmap(both, axes))(*(s if a == 0 else s[0] for s, a in zip(stacked, axes, strict=True)))
        for number, args in enumerate(samples):
            assert_as_torch([one[number] for one in found], args)


@pytest.mark.parametrize("known_sizes", [True, False])
def test_under_tf_function(known_sizes):
    tf = pytest.importorskip("tensorflow")
    fused = tm.fuse(in_tilemm)
    shapes = (WORDS, WIDTH), (WIDTH, WIDTH), (None, None), (None, WIDTH // HEAD, 3, HEAD)
    signature = [tf.TensorSpec(shape, tf.int64 if shape == (None, None) else tf.float32) for shape in shapes]

    @tf.function(input_signature=None if known_sizes else signature)
    def both(table, w, ids, cache):
        with tf.GradientTape() as tape:
            tape.watch([table, w, cache])
            loss, k = fused(table, w, ids, cache)
            total = loss + tf.reduce_sum(k)
        return [loss, k, *tape.gradient(total, [table, w, cache])]

    for args in (arguments(2, 5), arguments(3, 6)):
        assert_as_torch(both(*(tf.constant(t.detach().numpy()) for t in args)), args)
