"""The features under torch's vmap, exporter, compiler and checkpoints."""

import io
from functools import partial

import pytest
import torch
from crossed.features import FEATURES, outcome
from differential import compiled
from harness import ROOT
from rehearsal import Rehearsed
from torch.nn import functional as F
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import tilemm as tm
import tilemm.torch

assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def saved_and_loaded(function, *args):
    program = torch.export.export(Calling(function), args)
    program.example_inputs = None
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("name", FEATURES)
def test_vmap(name):
    feature = FEATURES[name]
    numbers = range(len(feature.arguments))
    for batched in numbers, numbers[:1], numbers[-1:]:
        mapped = torch.func.vmap(tm.fuse(feature.function), tuple(0 if n in batched else None for n in numbers))
        assert_close(outcome(mapped, feature.made(batch=(2,), batched=batched)), feature.expected(2, batched))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FEATURES)
def test_on_a_gpu(name):
    feature = FEATURES[name]
    fused, numbers = tm.fuse(feature.function), range(len(feature.arguments))
    backend = torch.compile(lambda *args: fused(*args), backend="tilemm", fullgraph=True)
    torch.compiler.reset()
    for function, size in (fused, None), (backend, None), (torch.func.vmap(fused), 2):
        args = feature.made(batch=(size,), batched=numbers if size else ())
        found = outcome(function, [arg.to("cuda") for arg in args])
        assert_close([one.cpu() for one in found], feature.expected(size, numbers if size else ()))


@pytest.mark.parametrize("name", FEATURES)
def test_a_saved_export(name):
    feature = FEATURES[name]
    loaded = saved_and_loaded(tm.fuse(feature.function), *feature.made())
    assert_close(outcome(loaded, feature.made()), feature.expected())


@pytest.mark.parametrize("function", [lambda x: x.topk(2), lambda x: x.sort(), lambda x: x.max(dim=1)])
def test_a_saved_export_keeps_the_names_of_torchs_results(function):
    x = torch.randn(3, 5)
    assert torch.equal(saved_and_loaded(tm.fuse(function), x)(x).indices, function(x).indices)


def test_an_export_of_a_vmap():
    feature = FEATURES["LoRA on NF4"]
    args = feature.made(batch=(2,), batched=[0])
    loaded = saved_and_loaded(torch.func.vmap(tm.fuse(feature.function), (0, None, None, None)), *args)
    assert_close(outcome(loaded, args), feature.expected(2, [0]))


def test_an_exported_quantised_array_of_version_1_opens():
    text = (ROOT / "tests/stored/quantized_tree_v1.json").read_text()
    weight = tm.quantize(torch.randn(4, 33), "int4", group=16, zero_point=True).T
    assert _pytree.treespec_loads(text) == _pytree.tree_structure(weight)
    with pytest.raises(tm.OptionError, match="Upgrade"):
        _pytree.treespec_loads(text.replace(r"\"version\": 1", r"\"version\": 2"))


def test_quantised_experts_under_the_backend():
    feature = FEATURES["quantised experts"]
    identity = torch.eye(32, dtype=torch.float64)
    layer = Rehearsed(lambda x, *others: feature.function(x @ identity, *others))
    assert_close(outcome(layer, feature.made()), feature.expected())
    assert len(layer.regions["Forward"]) == len(layer.regions["Backward"]) == 1


@pytest.mark.parametrize("axis", [1, 2])
def test_vmap_refuses_the_axes_of_a_quantised_matrix(axis):
    weight = tm.quantize(torch.randn(4, 4, 4), "int8", group=1).mT
    with pytest.raises(tm.ShapeError, match="last two axes"):
        torch.func.vmap(tm.Quantized.dequantize, axis)(weight)


@pytest.mark.parametrize(("randomness", "masks"), [("same", 1), ("different", 3)])
@pytest.mark.parametrize("is_batched", [False, True])
def test_dropout_follows_vmaps_randomness(randomness, masks, is_batched):
    drop, ones = tm.fuse(lambda x: F.dropout(x, 0.5)), torch.ones(3, 64)
    found = torch.func.vmap(lambda x: drop(x if is_batched else ones[0]) * x, randomness=randomness)(ones)
    assert (len(found.unique(dim=0)), found.unique().tolist()) == (masks, [0, 2])


def dropping(x, up, down):
    return F.dropout(x @ up, 0.5) @ down


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("wrap", [lambda layer: layer, compiled], ids=["eager", "compiled"])
def test_a_checkpoint_repeats_the_mask_of_a_mixture(is_reentrant, wrap):
    """The layer is linear in each of these, so under one mask each one's gradient times itself is the loss."""
    torch.manual_seed(0)
    x, weights, up, down = leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((6, 4), (6, 2), (3, 4, 8), (3, 8, 4))
    ]
    args = x, torch.randint(3, (6, 2)), weights, up, down
    layer = wrap(lambda *args: checkpoint(lambda *a: tm.mixture(dropping, *a), *args, use_reentrant=is_reentrant))
    (total := layer(*args).sum()).backward()
    assert_close([(leaf * leaf.grad).sum() for leaf in leaves], [total] * 4)
    assert layer(*args).sum() != total
